"""Epochs of training and evaluation on labelled images."""

import sys
import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np
from ranks import Rank
from resuming import Progress
from tqdm import tqdm

from singa import autograd, datasets, layer, tensor
from singa.errors import ArgumentError
from singa.tensor import Tensor

Step = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor]]
"""From images, labels and whether to train, to logits and the loss."""


class Score:
    """Reading a result makes the host wait for a GPU, so they are read many steps at a time."""

    def __init__(self) -> None:
        self._loss, self._images_loss, self._hits, self._seen = 0.0, 0.0, 0, 0
        self._unread: list[list[Tensor]] = []

    def add(self, logits: Tensor, labels: Tensor, loss: Tensor) -> None:
        self._unread.append([each.copy() for each in (logits, labels, loss)])  # Without the graph.
        if len(self._unread) == 32:
            self._read()

    def over_all(self, rank: Rank) -> tuple[float, float]:
        """The sum of all ranks' batch losses, and their accuracy."""
        self._read()
        loss, hits, seen = rank.total(self._loss, self._hits, self._seen)
        return loss, hits / max(seen, 1)

    def totals(self, rank: Rank) -> list[float]:
        """Over all ranks' images: their losses, how many were right, and how many there were."""
        self._read()
        return rank.total(self._images_loss, self._hits, self._seen)

    def _read(self) -> None:
        for results in self._unread:
            logits, labels, loss = map(tensor.to_numpy, results)
            self._loss += loss.item()
            self._images_loss += loss.item() * len(labels)
            self._hits += int((logits.argmax(axis=1) == labels).sum())
            self._seen += len(labels)
        self._unread.clear()


def batches_of(
    data: datasets.Mnist | datasets.Cifar, rank: Rank, **preparation: Any
) -> tuple[datasets.Batches, datasets.Batches]:
    """This rank's share: as many training batches as the others, and each test image once."""
    batch_size, share = rank.args.batch_size, len(data.train_labels) // rank.count
    if batch_size > share:
        raise ArgumentError(f"--batch-size {batch_size} is more than a rank's {share} images")
    mine = slice(rank.index * share, (rank.index + 1) * share)
    train = data.train_images[mine], data.train_labels[mine]
    test_images, test_labels = data.test_images, data.test_labels
    test = [np.array_split(each, rank.count)[rank.index] for each in (test_images, test_labels)]
    return (
        datasets.Batches(*train, batch_size, rank.device, random=rank.random, **preparation),
        datasets.Batches(test[0], test[1], batch_size, rank.device, **preparation),
    )


def progress(steps: Iterable[Any], total: int, rank: Rank) -> Iterable[Any]:
    hidden = rank.index > 0 or not sys.stderr.isatty()
    bar: Iterable[Any] = tqdm(islice(steps, total), total=total, leave=False, disable=hidden)
    return bar


def plain_step(
    model: layer.Layer, rank: Rank, images: Tensor, labels: Tensor, training: bool
) -> tuple[Tensor, Tensor]:
    autograd.training = training
    logits = model(images)
    loss = autograd.softmax_cross_entropy(logits, labels)
    if training:
        rank.backward_and_update(loss)
    return logits, loss


def graphed_step(model: layer.Layer, rank: Rank) -> Step:
    """`plain_step`, of which a GPU replays the training steps."""
    train = rank.graphed(lambda images, labels: plain_step(model, rank, images, labels, True))

    def step(images: Tensor, labels: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        autograd.training = training
        return train(images, labels) if training else plain_step(model, rank, images, labels, False)

    return step


def run_epoch(
    step: Step, rank: Rank, batches: datasets.Batches, training: Progress | None
) -> tuple[float, float]:
    """It evaluates unless it is given the progress of a training run."""
    score, steps = Score(), min(len(batches), rank.args.steps or len(batches))
    done = training.step if training else 0
    for images, labels in islice(progress(batches, steps, rank), done, None):
        if training:
            training.before_step()
            training.step += 1
        logits, loss = step(images, labels, training is not None)
        score.add(logits, labels, loss)
    return score.over_all(rank)


def fit(
    model: layer.Layer,
    rank: Rank,
    train: datasets.Batches,
    test: datasets.Batches,
    step: Step | None = None,
) -> None:
    step = step or graphed_step(model, rank)
    place = Progress(model, rank)
    while place.epoch < rank.args.epochs:
        rank.print(f"Starting Epoch {place.epoch}:")
        place.begin_epoch()
        start = time.perf_counter()
        loss, accuracy = run_epoch(step, rank, train, training=place)
        rank.print(f"Training loss = {loss:f}, training accuracy = {accuracy:f}")
        rank.reunite(model)
        _, accuracy = run_epoch(step, rank, test, training=None)
        elapsed = time.perf_counter() - start
        rank.print(f"Evaluation accuracy = {accuracy:f}, Elapsed Time = {elapsed:f}s")
        place.end_epoch()
    rank.report_traffic()
