"""A small job in which rank 1 may go wrong: scenario.py START [MISHAP WHEN]."""

import multiprocessing
import os
import signal
import sys
import time

import numpy as np

from singa import autograd, device, opt, singa_wrap, tensor

RANKS = 3


def fail():
    raise ZeroDivisionError("the mishap")


MISHAPS = {
    "raise": fail,
    "exit0": lambda: sys.exit(0),
    "exit1": lambda: sys.exit(1),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stall": lambda: time.sleep(1000),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "dawdle": lambda: time.sleep(1),
}


def main(rank, holder, sgd, mishap=None, when=None):
    def reach(moment):
        if rank == 1 and moment == when:
            os.write(1, f"mishap at {time.time()}\n".encode())
            MISHAPS[mishap]()

    class Midway(autograd.Operator):
        def forward(self, x):
            return x

        def backward(self, dy):
            reach("backward")
            return dy

    reach("start")
    sgd = opt.DistOpt(sgd, holder, rank, RANKS) if holder else opt.DistOpt(sgd)
    os.write(1, f"pid {os.getpid()}\n".encode())
    if when == "exchange":  # The ranks have agreed, and the others are inside the transport.
        wire = sgd.communicator.job.transport(device.create_cpu_device()).wire
        wire.sum = lambda *arguments, run=wire.sum: (reach("exchange"), run(*arguments))
    if when == "busy":  # The others are far from any collective.
        reach("busy")
        time.sleep(1000)
    first, second = autograd.Linear(2, 2), autograd.Linear(2, 2)
    x, y = tensor.from_numpy(np.full((1, 2), rank, "f")), tensor.from_numpy(np.int32([1]))
    autograd.training = True
    for _ in range(2):
        logits = second(Midway()(first(x))[0])
        sgd.backward_and_update(autograd.softmax_cross_entropy(logits, y), 0)
        reach("between")
    os.write(1, f"rank {sgd.global_rank} has {tensor.to_numpy(second.b)}\n".encode())
    reach("end")


if __name__ == "__main__":
    _, start, *trouble = sys.argv
    if start == "mpiexec":
        rank = os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
        main(int(rank), None, opt.SGD(), *trouble)
    else:
        autograd.Conv2d(8, 8, 3)(tensor.Tensor((8, 8, 32, 32)))  # Threads must survive a fork.
        context, holder = multiprocessing.get_context(start), singa_wrap.NcclIdHolder()
        for rank in range(RANKS):
            context.Process(target=main, args=(rank, holder, opt.SGD(), *trouble)).start()
        if trouble[1:] == ["busy"]:  # A parent that waits for them in turn is no help.
            for child in sorted(multiprocessing.active_children(), key=lambda each: each.name):
                child.join()
