"""Timing a network's training steps on one random batch."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable

from cli import brief_errors
from ranks import Optimizer, Rank
from training import progress

from singa import autograd, layer, tensor
from singa.device import Device
from singa.tensor import Tensor

CLASSES = 1000


class Stopwatch:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.seconds: dict[str, float] = defaultdict(float)
        device.Sync()
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        self.device.Sync()
        before, self._last = self._last, time.perf_counter()
        self.seconds[phase] += self._last - before


def random_batch(rank: Rank) -> tuple[Tensor, Tensor]:
    shape = rank.args.batch_size, 3, rank.args.image_size, rank.args.image_size
    rank.announce(f"one random batch of shape {shape}")
    x = tensor.from_numpy(rank.random.standard_normal(shape, "f"), rank.device)
    return x, tensor.from_numpy(rank.random.integers(CLASSES, size=shape[0]), rank.device)


def step(model: layer.Layer, x: Tensor, y: Tensor, rank: Rank, watch: Stopwatch) -> None:
    logits = model(x)
    watch.lap("forward")
    loss = autograd.softmax_cross_entropy(logits, y)
    watch.lap("softmax")
    if rank.dist:  # Exchanges and updates overlap backward, so they have no time of their own.
        rank.backward_and_update(loss)
        watch.lap("backward")
    else:
        gradients = list(autograd.backward(loss))
        watch.lap("backward")
        for parameter, gradient in gradients:
            rank.sgd.update(parameter, gradient)
        watch.lap("sgd")


@brief_errors()
def measure(network: Callable[[], layer.Layer], sgd: Optimizer, args: argparse.Namespace) -> None:
    rank = Rank(sgd, args)
    x, y = random_batch(rank)
    rank.print("Start intialization............")  # SINGA's spelling.
    model = network()
    autograd.training = True
    step(model, x, y, rank, Stopwatch(rank.device))  # The first one also chooses the kernels.

    watch = Stopwatch(rank.device)
    for _ in progress(range(args.steps), args.steps, rank):
        step(model, x, y, rank, watch)
    phases = {phase: seconds / args.steps for phase, seconds in watch.seconds.items()}
    total = sum(phases.values())
    rank.print(f"Throughput = {rank.count * args.batch_size / total} per second")
    rank.print(f"Total={total},", ", ".join(f"{phase}={mean}" for phase, mean in phases.items()))
    rank.report_traffic()
