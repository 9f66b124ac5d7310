"""Time the GPU's hot kernels on ResNet-50's shapes, against the floor that memory sets.

The floor is the bytes that an operation's launches must move, at the rate of a large copy in the
same run. Calls are queued behind such copies, so the host's speed plays no part, and they take
turns among inputs that together exceed the cache. The stem is bound by arithmetic as well.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from singa import device, tensor
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine, widened
from singa.backend.settings import Shape, Window

Call = Callable[[], object]
EPSILON = 1e-5
STEM, POOL = Window((7, 7), (2, 2), (3, 3, 3, 3)), Window((3, 3), (2, 2), (1, 1, 1, 1))
# Channels, and how many times the image has been halved.
INNER = (64, 1), (64, 2), (128, 3), (256, 4), (512, 5)
OUTER = (256, 2), (512, 3), (1024, 4), (2048, 5)


class Case(NamedTuple):
    name: str
    dims: Shape
    nbytes: float
    prepare: Callable[[], Call]
    """Makes inputs, and returns the call that uses them."""


class Stopwatch:
    def __init__(self, dev: device.Device, args: argparse.Namespace) -> None:
        self.device, self.calls, self.rounds = dev, int(args.calls), int(args.rounds)
        size = max(1, int(args.copy_mib * 2**18))
        source, target = tensor.Tensor((size,), dev), tensor.Tensor((size,), dev)
        source.gaussian(0, 1)
        self.copy = partial(dev.backend.copy, target.data, source.data)
        self.copy_bytes = 8 * size
        self.copy()
        self.backlog: float = self._seconds([])
        self.bytes_per_second = self.copy_bytes / self.seconds([self.copy])

    def seconds(self, calls: list[Call]) -> float:
        """Of one call. The first ones compile the kernels, and are not timed."""
        for call in calls:
            call()
        queue = [calls[i % len(calls)] for i in range(self.calls)]
        return (self._seconds(queue) - self.backlog) / self.calls

    def _seconds(self, calls: list[Call]) -> float:
        times = []
        for _ in range(self.rounds):
            self.device.Sync()
            start = time.perf_counter()
            for call in [self.copy] * self.calls + calls:
                call()
            self.device.Sync()
            times.append(time.perf_counter() - start)
        return statistics.median(times)


class Cases:
    def __init__(self, dev: device.Device, args: argparse.Namespace) -> None:
        self.device, self.backend, self.args = dev, dev.backend, args
        self.bf16 = args.precision == "bf16"
        self.noise: dict[Shape, Raw] = {}

    def __iter__(self) -> Iterator[Case]:
        item = 2 if self.bf16 else 4
        for shape in INNER + OUTER:
            dims, residual = self.dims(*shape), shape in OUTER
            size, name = item * math.prod(dims), "norm, add, ReLU" if residual else "norm, ReLU"
            mask = size / 16
            forward, backward = (3, 7) if residual else (2, 5)
            yield Case("statistics", dims, size, partial(self.statistics, dims))
            yield Case(name, dims, forward * size + mask, partial(self.forward, dims, residual))
            masks = mask if residual else 2 * mask
            prepare = partial(self.backward, dims, residual)
            yield Case(f"{name}, backward", dims, backward * size + masks, prepare)
        images, stem, last = self.dims(3, 0), self.dims(64, 1), self.dims(*OUTER[-1])
        pooled = math.prod(POOL.output_shape(stem, stem[1]))
        for back, suffix in (False, ""), (True, ", backward"):
            nbytes = item * math.prod(stem) + (item + 1) * pooled
            yield Case(f"max pool{suffix}", stem, nbytes, partial(self.max_pool, stem, back))
            nbytes = item * (math.prod(last) + math.prod(last[:2]))
            yield Case(f"average pool{suffix}", last, nbytes, partial(self.avg_pool, last, back))
            nbytes = 4 * math.prod(images) + item * math.prod(stem)
            yield Case(f"stem{suffix}", images, nbytes, partial(self.stem, images, stem, back))

    def dims(self, channels: int, halvings: int) -> Shape:
        side = math.ceil(self.args.size / 2**halvings)
        return self.args.batch, channels // self.args.thin if halvings else channels, side, side

    def floats(self, dims: Shape) -> Raw:
        """Positive, so that they can be variances."""
        if dims not in self.noise:
            array = np.random.default_rng(0).random(dims, np.float32) + 0.5
            self.noise[dims] = tensor.from_numpy(array, self.device).data.as_channels_last()
        return self.noise[dims].Clone()

    def activation(self, dims: Shape) -> Raw:
        x = combine("subtract", self.floats(dims), 1)
        return widened(x.as_bf16()) if self.bf16 else x

    def statistics(self, dims: Shape) -> Call:
        running_mean, running_var = self.floats(dims[1:2]), self.floats(dims[1:2])
        x = self.activation(dims)
        return partial(self.backend.tracked_moments, x, running_mean, running_var, 0.1)

    def forward(self, dims: Shape, residual: bool) -> Callable[[], Raw]:
        x, skip = self.activation(dims), self.activation(dims) if residual else None
        mean, variance, scale, bias = (self.floats(dims[1:2]) for _ in range(4))

        def call() -> Raw:
            y = self.backend.batch_norm(x, mean, variance, scale, bias, EPSILON)
            return self.backend.relu(combine("add", y, skip) if skip else y)

        return call

    def backward(self, dims: Shape, residual: bool) -> Call:
        x, y, backend = self.activation(dims), self.forward(dims, residual)(), self.backend
        first, second = self.activation(dims), self.activation(dims) if residual else None
        mean, variance, scale = (self.floats(dims[1:2]) for _ in range(3))

        def call() -> object:
            dy = backend.relu_grad(backend.add_gradients(first, second) if second else first, y)
            return backend.batch_norm_grad(dy, x, mean, variance, scale, EPSILON)

        return call

    def max_pool(self, dims: Shape, backward: bool) -> Call:
        forward = partial(self.backend.max_pool, self.activation(dims), POOL)
        return partial(self.backend.max_pool_grad, *forward(), dims, POOL) if backward else forward

    def avg_pool(self, dims: Shape, backward: bool) -> Call:
        window = Window((dims[2], dims[3]))
        forward = partial(self.backend.avg_pool, self.activation(dims), window)
        return partial(self.backend.avg_pool_grad, forward(), dims, window) if backward else forward

    def stem(self, x_dims: Shape, y_dims: Shape, backward: bool) -> Call:
        x, w = self.floats(x_dims), self.floats((y_dims[1], 3, *STEM.kernel))
        if not backward:
            return partial(self.backend.conv2d, x, w, None, STEM)
        return partial(self.backend.conv2d_weight_grad, self.activation(y_dims), x, w.dims, STEM)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=("tf32", "fp32", "bf16"), default="tf32")
    parser.add_argument("--batch", type=positive, default=32)
    parser.add_argument("--size", type=positive, default=224, help="the images' side")
    parser.add_argument(
        "--thin", type=int, choices=(1, 2, 4, 8), default=1, help="divide the channels by this"
    )
    parser.add_argument("--calls", type=positive, default=40, help="in each round")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--copy-mib", type=float, default=512, help="far more than the cache")
    args = parser.parse_args()
    device.set_precision(args.precision)
    dev = device.create_cuda_gpu()
    stopwatch = Stopwatch(dev, args)
    print(f"{dev}, {args.precision}: a copy moves {stopwatch.bytes_per_second / 1e9:,.1f} GB/s\n")
    print("| Operation | Shape | µs | Floor, µs | Ratio |\n|---|---|---|---|---|")
    for name, dims, nbytes, prepare in Cases(dev, args):
        turns = min(args.calls, math.ceil(stopwatch.copy_bytes / 2 / nbytes))
        taken = 1e6 * stopwatch.seconds([prepare() for _ in range(turns)])
        floor = 1e6 * nbytes / stopwatch.bytes_per_second
        shape = "x".join(map(str, dims))
        print(f"| {name} | {shape} | {taken:.1f} | {floor:.1f} | {taken / floor:.2f} |", flush=True)


if __name__ == "__main__":
    main()
