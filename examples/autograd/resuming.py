"""--checkpoint: going on from where an earlier run stopped."""

import os
import signal
import sys

import numpy as np
from cli import fail
from ranks import Rank

from singa import checkpoint


class StopSignal:
    """SIGTERM, which from now on ends nothing by itself."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._received = rank, False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_received", True))

    def agreed(self) -> bool:
        """The signal reaches the ranks at different moments, so they ask each other."""
        return self._rank.total(self._received) != [0]


class Progress:
    """The epoch and step to go on from. Without --checkpoint it saves nothing."""

    def __init__(self, model: object, rank: Rank) -> None:
        self._model, self._rank, self._path = model, rank, rank.args.checkpoint
        self.epoch = self.step = 0
        if self._path is None:
            return
        self._stop = StopSignal(rank)
        if not os.path.isdir(os.path.dirname(os.path.abspath(self._path))):
            fail(f"the folder of {self._path} does not exist")
        if rank.total(os.path.exists(self._path)) != [0]:
            saved = checkpoint.load(self._path, model, rank.sgd)
            self.epoch = saved.get("epoch", 0)
            if saved.get("batches") == self._batches():  # Or else the epoch starts again.
                self.step = saved["step"]
            rank.print(f"Resuming from {self._path} at epoch {self.epoch}, step {self.step}")

    def begin_epoch(self) -> None:
        """Its shuffle and augmentation do not depend on the epochs before it."""
        rank = self._rank
        fresh = np.random.default_rng([rank.args.seed, rank.index, self.epoch])
        rank.random.bit_generator.state = fresh.bit_generator.state

    def before_step(self) -> None:
        if self._path is not None and self._stop.agreed():
            self.save()
            self._rank.print(f"Saved {self._path} at epoch {self.epoch}, step {self.step}")
            sys.exit()

    def end_epoch(self, save: bool = True) -> None:
        self.epoch, self.step = self.epoch + 1, 0
        if save:
            self.save()

    def save(self) -> None:
        if self._path is not None:
            place = {"epoch": self.epoch, "step": self.step, "batches": self._batches()}
            try:
                checkpoint.save(self._path, self._model, self._rank.sgd, **place)
            except OSError as error:
                fail(f"cannot save {self._path}: {error}")

    def _batches(self) -> list[int]:
        return [self._rank.count, self._rank.args.batch_size, self._rank.args.seed]
