"""How long a background save pauses training, against copies of the state in memory."""

import argparse
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np

from singa import autograd, checkpoint, layer, opt, tensor

WIDTH = 2000


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(parameters: float) -> None:
    layers = [layer.Linear(WIDTH, WIDTH) for _ in range(math.ceil(parameters / WIDTH**2))]
    model, adam, x = layer.Sequential(*layers), opt.AdamW(), tensor.random((8, WIDTH))

    def step() -> None:
        with autograd.record():
            adam(autograd.mse_loss(model(x), x))

    step()
    usual = statistics.median(seconds(step) for _ in range(5))
    tensors = [*model.get_params().values(), *adam.m.values(), *adam.v.values()]
    arrays = [np.asarray(each) for each in tensors]
    copy = statistics.median(seconds(lambda: [np.array(a) for a in arrays]) for _ in range(3))
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "job")
        with checkpoint.Checkpointer(path, model, adam, keep=1) as saver:
            pause, steps = seconds(lambda: saver.save(wait=False)), []
            while not os.path.exists(path):
                steps.append(seconds(step))
                pause += seconds(saver.step)
            blocking = seconds(saver.save)
    print(f"State: {sum(each.nbytes for each in arrays) / 1e9:.2f} GB. One copy: {copy:.3f} s")
    print(f"A background save pauses training for {pause:.3f} s, or {pause / copy:.2f} copies")
    print(f"Its {len(steps)} steps take {statistics.mean(steps):.3f} s each, against {usual:.3f} s")
    print(f"A save that waits takes {blocking:.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=float, default=1e8)
    main(parser.parse_args().parameters)
