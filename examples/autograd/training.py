"""What the examples share: their flags, their choice of device and their training loop."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from singa import autograd, device, opt, tensor
from singa.errors import ArgumentError, DataError, DeviceError
from singa.tensor import Tensor

Array = NDArray[Any]
Optimizer = opt.SGD | opt.DistOpt


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


def seed(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"{text} is negative")
    return int(text)


def flags(
    description: str | None, lr: float, epochs: int = 10, batch_size: int = 64, data: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto: GPUs, if enough")
    add("--epochs", type=positive(int), default=epochs, help="passes over the data")
    add("--batch-size", type=positive(int), default=batch_size, help="samples per rank and step")
    add("--lr", type=positive(float), default=lr, help="learning rate")
    add("--seed", type=seed, default=0, help="of the parameters, shuffling and augmentation")
    if data:
        add("--data", metavar="DIR", help="None: the download in /tmp, or else a packaged sample")
    return parser


@contextmanager
def brief_errors() -> Iterator[None]:
    """A bad file, flag or device needs one line, not a traceback."""
    try:
        yield
    except (ArgumentError, DataError, DeviceError) as error:
        sys.exit(f"error: {error}")


class Rank:
    """This process's part in the job. With a plain optimizer it is the only one."""

    def __init__(self, sgd: Optimizer, args: argparse.Namespace) -> None:
        self.sgd = sgd
        self.dist = sgd if isinstance(sgd, opt.DistOpt) else None
        self.index, self.count = (
            (self.dist.global_rank, self.dist.world_size) if self.dist else (0, 1)
        )
        gpu = self.dist.local_rank if self.dist else 0
        use_gpu = args.device == "cuda"
        if args.device == "auto":  # GPUs only if every rank has its own.
            use_gpu = self.total(device.get_num_gpus() <= gpu) == [0]
        self.device = device.create_cuda_gpu_on(gpu) if use_gpu else device.create_cpu_device()
        # The same parameters on every rank, but not the same shuffles.
        device.get_default_device().SetRandSeed(args.seed)
        self.random = np.random.default_rng([args.seed, self.index])

    def total(self, *values: float) -> list[float]:
        """Each value summed over the ranks."""
        sums = tensor.from_numpy(np.array(values, np.float32))
        if self.dist:
            self.dist.all_reduce(sums.data)
            self.dist.wait()
        return [float(each) for each in tensor.to_numpy(sums)]

    def print(self, *values: object) -> None:
        if self.index == 0:
            print(*values, flush=True)

    def announce(self, data: str) -> None:
        transport = self.dist.communicator.transport_name(self.device) if self.dist else "none"
        self.print(
            f"Device: {self.device}, ranks: {self.count}, transport: {transport}, data: {data}"
        )


class Split(NamedTuple):
    images: Array
    labels: Array


def correct(logits: Tensor, labels: Array) -> int:
    return int((tensor.to_numpy(logits).argmax(axis=1) == labels).sum())


def augmentation(images: Array, random: np.random.Generator) -> Array:
    """Pad by 4 with the mirror image, crop at a random offset, and flip half of them."""
    padded = np.pad(images, ((0, 0), (0, 0), (4, 4), (4, 4)), "symmetric")
    crops = np.lib.stride_tricks.sliding_window_view(padded, images.shape[2:], axis=(2, 3))
    top, left = random.integers(8, size=(2, len(images)))
    cropped: Array = crops[np.arange(len(images)), :, top, left]
    flipped = random.random(len(images)) < 0.5
    cropped[flipped] = cropped[flipped, :, :, ::-1]
    return cropped


def fit(
    model: Callable[[Tensor], Tensor],
    rank: Rank,
    train: Split,
    test: Split,
    args: argparse.Namespace,
) -> None:
    batch_size, share = args.batch_size, len(train.labels) // rank.count
    steps = share // batch_size
    if not steps:
        raise ArgumentError(f"--batch-size {batch_size} is more than a rank's {share} images")
    x = Tensor((batch_size, *train.images.shape[1:]), rank.device)
    y = Tensor((batch_size,), rank.device, tensor.int32)

    for epoch in range(args.epochs):
        rank.print(f"Starting Epoch {epoch}:")
        start = time.perf_counter()
        order = rank.index * share + rank.random.permutation(share)
        batches = order[: steps * batch_size].reshape(steps, batch_size)
        autograd.training = True
        loss_sum, hits = 0.0, 0
        for rows in tqdm(batches, leave=False, disable=rank.index > 0 or not sys.stderr.isatty()):
            x.copy_from_numpy(augmentation(train.images[rows], rank.random))
            y.copy_from_numpy(train.labels[rows])
            logits = model(x)
            loss = autograd.softmax_cross_entropy(logits, y)
            rank.sgd.backward_and_update(loss)
            hits += correct(logits, train.labels[rows])
            loss_sum += tensor.to_numpy(loss).item()
        loss_sum, all_hits, seen = rank.total(loss_sum, hits, batches.size)
        rank.print(f"Training loss = {loss_sum:f}, training accuracy = {all_hits / seen:f}")

        accuracy = evaluate(model, rank, test, batch_size)
        elapsed = time.perf_counter() - start
        rank.print(f"Evaluation accuracy = {accuracy:f}, Elapsed Time = {elapsed:f}s")


def evaluate(model: Callable[[Tensor], Tensor], rank: Rank, test: Split, batch_size: int) -> float:
    """Over every test image, each counted once."""
    autograd.training = False
    images, labels = (np.array_split(each, rank.count)[rank.index] for each in test)
    hits = 0
    for start in range(0, len(labels), batch_size):
        rows = slice(start, start + batch_size)
        hits += correct(model(tensor.from_numpy(images[rows], rank.device)), labels[rows])
    return rank.total(hits)[0] / len(test.labels)
