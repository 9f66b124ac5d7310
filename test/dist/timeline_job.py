"""Three steps, for test_timeline.py. The arguments are how to start, and what else to do."""

import multiprocessing
import os
import signal
import socket
import sys
import time

import numpy as np
from support.exchange import loss_with

from singa import autograd, opt, singa_wrap, tensor
from singa.profiling import timeline

START, *EXTRAS = sys.argv[1:]


def train(**place):
    if START == "hosts":
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank:  # Another host, with another clock and no variable.
            socket.gethostname = lambda: "far"
            timeline.now = lambda: time.perf_counter() + 1000
            del os.environ["SINGA_TIMELINE"]
    sgd = opt.DistOpt(opt.SGD(), **place)
    parameters = [tensor.Tensor((size,), stores_grad=True) for size in (4, 5)]
    autograd.training = True

    def last_gradient():
        """It outlasts the first exchange, unless that is held back until backward has ended."""
        transport = sgd.communicator.job.transport(parameters[0].device)
        while transport.tasks.undone:
            time.sleep(0.001)
        return np.ones(5, np.float32)

    for _ in range(3):
        time.sleep(0.05 * sgd.global_rank)
        sgd.backward_and_update(loss_with(parameters, [np.ones(4, np.float32), last_gradient]), 0)
    if "killed" in EXTRAS:
        time.sleep(1)
        if sgd.global_rank:
            os.kill(os.getpid(), signal.SIGKILL)
        sgd.average(parameters)


if __name__ == "__main__":
    if START in ("mpi", "hosts"):
        train()
    else:
        autograd.relu(tensor.ones((1,)))  # The parent's trace must not replace its children's.
        holder = singa_wrap.NcclIdHolder()
        for rank in range(2):
            place = {"nccl_id": holder, "local_rank": rank, "world_size": 2}
            multiprocessing.get_context(START).Process(target=train, kwargs=place).start()
