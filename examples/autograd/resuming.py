"""--checkpoint: going on from where an earlier run stopped."""

import sys

import numpy as np
from cli import fail
from ranks import Rank

from singa import checkpoint


class Progress:
    """The epoch and step to go on from. Without --checkpoint it saves nothing."""

    def __init__(self, model: object, rank: Rank) -> None:
        self._rank, self._path = rank, rank.args.checkpoint
        batches = [rank.count, rank.args.batch_size, rank.args.seed]
        self._saver = checkpoint.Checkpointer(
            self._path, model, rank.sgd, keep=1,
            epoch=lambda: self.epoch, step=lambda: self.step, batches=batches,
        )  # fmt: skip
        saved = self._saver.resumed or {}
        self.epoch: int = saved.get("epoch", 0)
        # With other batches the epoch starts again.
        self.step: int = saved["step"] if saved.get("batches") == batches else 0
        if saved:
            rank.print(f"Resuming from {self._path} at epoch {self.epoch}, step {self.step}")

    def begin_epoch(self) -> None:
        """Its shuffle and augmentation do not depend on the epochs before it."""
        rank = self._rank
        fresh = np.random.default_rng([rank.args.seed, rank.index, self.epoch])
        rank.random.bit_generator.state = fresh.bit_generator.state

    def before_step(self) -> None:
        try:
            self._saver.step()
        except checkpoint.Stopped:
            self._rank.print(f"Saved {self._path} at epoch {self.epoch}, step {self.step}")
            sys.exit()

    def end_epoch(self, save: bool = True) -> None:
        self.epoch, self.step = self.epoch + 1, 0
        try:
            if save:
                self._saver.save()
        except OSError as error:
            fail(f"cannot save {self._path}: {error}")
