"""The recipe that every row of cifar10.py follows: the same weights, batches and rates."""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from singa import datasets, device
from singa.tensor import Tensor

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "autograd"))
from resnet import ResNet, resnet18
from resnet_cifar10 import MEAN, STD

RANKS, MOMENTUM, WEIGHT_DECAY = 2, 0.9, 1e-5
WARM_UP = 0.15  # The share of the steps over which the rate rises. It then falls to zero.


class Trainer(Protocol):
    """One rank of one row."""

    def step(self, images: Tensor, labels: Tensor) -> None: ...
    def end_epoch(self) -> None: ...
    def predict(self, images: Tensor) -> NDArray[np.float32]: ...
    def bytes_sent(self) -> int: ...
    def close(self) -> None: ...


class Work:
    """One rank's share."""

    def __init__(self, rank: int, args: argparse.Namespace) -> None:
        self.rank, self.args = rank, args
        images, labels, test_images, test_labels = (
            each[rank * (len(each) // RANKS) :][: len(each) // RANKS]
            for each in datasets.load_cifar10(args.data)[:4]
        )
        random = np.random.default_rng([args.seed, rank])
        self.train = datasets.Batches(
            images, labels, args.batch_size, random=random, mean=MEAN, std=STD
        )
        self.test = datasets.Batches(test_images, test_labels, args.batch_size, mean=MEAN, std=STD)
        self.steps = min(len(self.train), args.steps or len(self.train))

    def epoch(self, batches: datasets.Batches) -> Iterator[tuple[Tensor, Tensor]]:
        return islice(batches, self.args.steps)

    def network(self) -> ResNet:
        device.get_default_device().SetRandSeed(self.args.seed)
        return resnet18(num_classes=10)

    def rate(self, step: int) -> float:
        done = (step + 0.5) / (self.steps * self.args.epochs)
        return float(self.args.lr * max(0, min(done / WARM_UP, (1 - done) / (1 - WARM_UP))))
