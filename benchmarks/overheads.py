"""Time what singa costs before any arithmetic: its import, and the ranks' agreement in a step.

Agreement is all that a ResNet-50 step does to make sure that two ranks exchange the same things:
numbering the parameters, finding their plan, and one round of messages.
"""

import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from singa import autograd, opt, singa_wrap, tensor

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "autograd"))
from resnet import resnet50

IMPORTS = """
import time
start = time.perf_counter()
import numpy
middle = time.perf_counter()
from singa import autograd, device, initializer, layer, model, opt, singa_wrap, tensor
end = time.perf_counter()
opt.DistOpt
print(middle - start, end - middle, time.perf_counter() - end)
"""


def time_imports() -> None:
    runs = [subprocess.check_output([sys.executable, "-c", IMPORTS]).split() for _ in range(11)]
    numpy, singa, dist = np.median(np.array(runs, float), axis=0) * 1e3
    print(f"import: numpy {numpy:.0f} ms, then singa {singa:.0f} ms, then DistOpt {dist:.0f} ms")


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


def time_agreement(holder: singa_wrap.NcclIdHolder, rank: int) -> None:
    sgd, network = opt.DistOpt(opt.SGD(1e-3, 0.9), holder, rank, 2), resnet50()
    x, y = tensor.random((2, 3, 224, 224)), tensor.zeros((2,))
    parameters, group = list(network.get_params().values()), sgd.communicator.job.group
    autograd.training = True
    step = median_seconds(lambda: sgd(autograd.softmax_cross_entropy(network(x), y)), 5)
    plan = sgd.scheduler._plan
    agree = median_seconds(lambda: group.gather(plan(parameters, None).description), 500)
    if rank == 0:
        print(f"agreement: {agree * 1e3:.2f} ms, {agree / step:.3%} of a step at batch 2")


if __name__ == "__main__":
    time_imports()
    nccl_id = singa_wrap.NcclIdHolder()
    for index in range(2):
        multiprocessing.Process(target=time_agreement, args=(nccl_id, index)).start()
