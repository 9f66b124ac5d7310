"""What an eager training step on a GPU costs the host. It needs no GPU.

The steps run over the null driver of test/gpu/null_driver: CuPy is real, and the CUDA driver,
cuBLAS and cuDNN drop their work. So the times leave out what those libraries cost the host.
"""

import argparse
import cProfile
import json
import os
import pstats
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from singa import autograd, device, layer, opt, tensor, zoo
from singa.tensor import Tensor

ROOT = Path(__file__).resolve().parents[1]
BATCHES = {"resnet50": (32, 3, 224, 224), "mnist": (64, 1, 28, 28)}
STEPS = {"resnet50": 20, "mnist": 300}
LAUNCHES = "kernels", "convolutions", "products", "copies"


class MnistCnn(layer.Layer):
    """Not that of `workloads`, which may import what an older checkout lacks."""

    def __init__(self) -> None:
        self.conv1, self.conv2 = layer.Conv2d(1, 20, 5), layer.Conv2d(20, 50, 5)
        self.linear1, self.linear2 = layer.Linear(800, 500), layer.Linear(500, 10)
        self.pool = layer.MaxPool2d(2, 2)

    def forward(self, x: Tensor) -> Tensor:
        y = self.pool(autograd.relu(self.conv1(x)))
        y = self.pool(autograd.relu(self.conv2(y)))
        logits: Tensor = self.linear2(autograd.relu(self.linear1(autograd.flatten(y))))
        return logits


def warm_step(name: str) -> Callable[[], object]:
    """A training step whose batch is on the GPU already, and whose caches are full."""
    gpu, shape = device.create_cuda_gpu(), BATCHES[name]
    x = tensor.from_numpy(np.zeros(shape, np.float32), gpu)
    y = tensor.from_numpy(np.zeros(shape[0], np.int32), gpu)
    network = MnistCnn() if name == "mnist" else zoo.resnet50()
    model = zoo.Classifier(network, opt.SGD(0.005, 0.9, weight_decay=1e-5))
    model.compile([x], is_train=True, use_graph=False)
    for _ in range(5):
        model(x, y)
    return partial(model, x, y)


def count(step: Callable[[], object]) -> dict[str, int]:
    """What one step does. Unlike its time, this is the same in every run."""
    import cupy
    import null_gpu

    sizes = []

    class Allocations(cupy.cuda.MemoryHook):  # type: ignore[misc]
        def malloc_preprocess(self, size: int, **_: int) -> None:
            sizes.append(size)

    before = null_gpu.counts()
    with Allocations():
        step()
    done = {key: total - before[key] for key, total in null_gpu.counts().items()}
    profile = cProfile.Profile()
    profile.runcall(step)
    return {
        "calls": sum(entry.callcount for entry in profile.getstats()),
        "allocations": len(sizes),
        "launches": sum(done[key] for key in LAUNCHES),
        "waits": done["waits"] + done["mallocs"],
    }


def milliseconds(step: Callable[[], object], steps: int) -> float:
    """The mean, so that garbage collection counts. Thread time stops while other programs run."""
    step()  # The other process has had the processor's caches.
    start = time.thread_time()
    for _ in range(steps):
        step()
    return 1000 * (time.thread_time() - start) / steps


def costliest(step: Callable[[], object], most: int) -> list[str]:
    """By each function's least own time in 30 steps. Compiled code counts as its caller's."""
    runs: list[dict[Any, Any]] = []
    for _ in range(30):
        profile = cProfile.Profile()
        profile.runcall(step)
        runs.append(pstats.Stats(profile).strip_dirs().stats)  # type: ignore[attr-defined]
    own = {key: min(run[key][2] for run in runs if key in run) for key in runs[-1]}
    return [
        f"{own[key] / sum(own.values()):6.1%} {runs[-1][key][1]:5} calls  {key[0]}: {key[2]}"
        for key in sorted(own, key=own.__getitem__, reverse=True)[:most]
    ]


def serve(name: str) -> None:
    """Answer each line of a `Checkout`'s with one."""
    step = warm_step(name)
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        answer: Any = {each.__name__: each for each in (count, milliseconds, costliest)}[function]
        print(json.dumps(answer(step, *arguments)), flush=True)


class Checkout:
    """A process that takes a network's steps with the singa in a folder."""

    def __init__(self, folder: Path, name: str, stack: ExitStack) -> None:
        null_driver = sys.executable, str(ROOT / "test/gpu/null_driver/run.py")
        self._folder = folder
        self._process = stack.enter_context(
            subprocess.Popen(
                [*null_driver, sys.executable, __file__, name, "--serve"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"PYTHONPATH": str(folder.resolve())},
            )
        )

    def ask(self, function: Callable[..., object], *arguments: int) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        print(json.dumps([function.__name__, *arguments]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        return json.loads(answer) if answer else sys.exit(f"the step failed in {self._folder}")


def report(name: str, args: argparse.Namespace) -> None:
    folders = [ROOT, args.against] if args.against else [ROOT]
    with ExitStack() as stack:
        checkouts = [Checkout(folder, name, stack) for folder in folders]
        counts = [each.ask(count) for each in checkouts]
        steps = args.steps or STEPS[name]
        rounds = [[each.ask(milliseconds, steps) for each in checkouts] for _ in range(args.rounds)]
        profile = checkouts[0].ask(costliest, args.profile) if args.profile else []
    print(f"{name}, batch {BATCHES[name][0]}")
    for folder, figures, times in zip(folders, counts, zip(*rounds, strict=True), strict=True):
        listed = ", ".join(f"{value:,} {key}" for key, value in figures.items())
        print(f"  {statistics.median(times):6.3f} ms, {listed}: {folder}")
    if args.against:
        ratios = sorted(ours / theirs for ours, theirs in rounds)
        print(f"  ratio {statistics.median(ratios):.2f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}")
    for line in profile:
        print(f"  {line}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("network", nargs="?", choices=BATCHES, help="by default, each in turn")
    add("--against", type=Path, metavar="FOLDER", help="another checkout, built in place")
    add("--rounds", type=int, default=25, help="in which the checkouts take turns")
    add("--steps", type=int, help=f"in each round; by default {STEPS}")
    add("--profile", type=int, metavar="N", help="list the N costliest functions")
    add("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.against and not any(args.against.glob("singa/_core/tensor.*.so")):
        parser.error(f"{args.against} is not a checkout of singa that has been built in place")
    if args.rounds < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--rounds and --steps must be at least 1")
    if args.serve:
        return serve(args.network)
    for name in [args.network] if args.network else BATCHES:
        report(name, args)


if __name__ == "__main__":
    main()
