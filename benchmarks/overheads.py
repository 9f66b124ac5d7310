"""Time what singa costs before any arithmetic: its import."""

import subprocess
import sys

import numpy as np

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


if __name__ == "__main__":
    time_imports()
