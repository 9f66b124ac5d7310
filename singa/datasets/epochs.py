"""What the loaders share: which samples each rank gets in each step, and the place in an epoch."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from singa import state
from singa.errors import ArgumentError, DataError
from singa.layer.arguments import at_least

Batch = TypeVar("Batch")


class Epochs(ABC, Generic[Batch]):
    """In training, the seed and `epoch` give all ranks one order, which the steps deal out.

    `position` counts the samples dealt so far, so it means the same on any number of ranks.
    """

    _noun = "samples"

    def __init__(
        self,
        count: int,
        batch_size: int,
        train: bool,
        seed: int,
        rank: int,
        world_size: int,
        drop_last: bool,
    ) -> None:
        what = type(self).__name__
        self._count, self._train, self._drop_last = count, train, drop_last
        self._batch_size = at_least(1, f"{what}: batch_size", batch_size)
        self._seed = at_least(0, f"{what}: seed", seed)
        self._rank = at_least(0, f"{what}: rank", rank)
        self._ranks = at_least(
            self._rank + 1, f"{what}: the world_size for rank {rank}", world_size
        )
        if drop_last and self._batch_size * self._ranks > count:
            raise ArgumentError(
                f"{what}: a step takes {self._ranks} x {self._batch_size} {self._noun}, and there"
                f" are only {count}; use a smaller batch"
            )
        if train and not count:
            raise ArgumentError(f"{what}: there are no {self._noun} to train on")
        self.epoch = self.position = 0
        self._spender: object = None
        """The loop that has taken the epoch's last batch, and has not asked for another."""
        self._loads = 0

    @abstractmethod
    def _plan(self, random: np.random.Generator | None) -> NDArray[Any]:
        """An epoch's samples along the last axis. Without a generator they are in order."""

    @abstractmethod
    def _batches(self, parts: list[NDArray[Any]]) -> Generator[Batch, None, None]:
        """A batch for each of these parts of the plan."""

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return len(self._steps(0))

    def __iter__(self) -> Iterator[Batch]:
        if self._train:
            return self._training()
        plan = self._plan(None)
        return self._batches([plan[..., start:stop] for start, stop, _ in self._steps(0)])

    def _training(self) -> Iterator[Batch]:
        if self._spender:
            self.set_epoch(self.epoch + 1)
        loop = object()
        try:
            while (yield from self._rest_of_epoch(loop)):
                pass
        except GeneratorExit:
            if self._spender is loop:  # As `zip` and `islice` leave it.
                self.set_epoch(self.epoch + 1)
            raise
        self.set_epoch(self.epoch + 1)

    def _rest_of_epoch(self, loop: object) -> Generator[Batch, None, bool]:
        """It returns True at once if the program has loaded another place meanwhile."""
        plan, loads = self._plan(np.random.default_rng([self._seed, self.epoch])), self._loads
        steps = self._steps(self.position)
        with closing(self._batches([plan[..., start:stop] for start, stop, _ in steps])) as batches:
            for batch, end in zip(batches, steps[:, 2].tolist(), strict=True):
                self.position, self._spender = end, loop if end == steps[-1, 2] else None
                yield batch
                if self._loads != loads:
                    return True
        return False

    def _steps(self, position: int) -> NDArray[Any]:
        """For each step from there: the start and stop of this rank's batch, and the step's end.

        What fills no step is shared out evenly, with the step before if a rank would get none.
        """
        ranks, left = self._ranks, max(self._count - position, 0)
        whole, rest = divmod(left, self._batch_size * ranks)
        short = 0 if self._drop_last or not rest else 2 if whole and rest < ranks else 1
        sizes = np.full((whole + bool(short)) * ranks, self._batch_size)
        if short:
            last = sizes[-short * ranks :]
            least, larger = divmod(rest + (short - 1) * self._batch_size * ranks, len(last))
            last[:] = least + (np.arange(len(last)) < larger)
        ends = position + np.cumsum(sizes).reshape(-1, ranks)
        stops, own = ends[:, self._rank], sizes[self._rank :: ranks]
        steps = np.stack([stops - own, stops, ends[:, -1]], axis=1)
        if not self._train:
            return steps[own > 0]
        repeated = self._rank % self._count  # The others would wait for a rank without a batch.
        steps[own == 0, :2] = repeated, repeated + 1
        return steps

    def set_epoch(self, epoch: int) -> None:
        """The next loop begins this epoch."""
        self.epoch = at_least(0, f"{type(self).__name__}: epoch", epoch)
        self.position, self._spender = 0, None

    def get_states(self) -> dict[str, int]:
        """Its place, which is the same on every rank."""
        place = {"epoch": self.epoch, "position": self.position}
        return place | {"seed": self._seed, self._noun: self._count}

    def set_states(self, states: Mapping[str, int]) -> None:
        """Go on with the first sample not yet dealt, even with other ranks or batch size."""
        self.check_state({"place": states})
        self.set_epoch(states["epoch"])
        self._seed, self._loads = int(states["seed"]), self._loads + 1
        if states[self._noun] == self._count:
            self.position = int(states["position"])

    place = property(get_states, set_states)

    def declare_state(self) -> dict[str, state.Kind]:
        return {"place": state.Shared()}

    def check_state(self, values: Mapping[str, Any]) -> list[str]:
        try:
            for name in self.get_states():
                at_least(0, name, values["place"][name])
        except (ArgumentError, LookupError, TypeError):
            given = f"{values.get('place')!r:.200}"
            raise DataError(f"{type(self).__name__}: get_states did not give {given}") from None
        saved = values["place"][self._noun]
        if saved != self._count and values["place"]["position"]:
            return [f"the epoch begins again, with {self._count} {self._noun} in place of {saved}"]
        return []
