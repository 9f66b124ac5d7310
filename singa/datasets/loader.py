"""One rank's batches of a data set that all ranks hold, and its place among them."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from singa.datasets.batches import Array, Batches
from singa.datasets.folder import ImageFolder
from singa.device import Device
from singa.errors import ArgumentError, DataError
from singa.layer.arguments import at_least
from singa.tensor import Tensor


class Loader(Batches):
    """Batches of an `ImageFolder`, or of a pair of images and labels, shared among the ranks.

    With `train`, the seed and `epoch` give all ranks one shuffle and augmentation. Each step deals
    out the next `batch_size * world_size` images of it, until too few are left. A loop goes on from
    `position`, the number of images dealt so far, and its end begins the next epoch.

    Without `train`, each loop gives every image to exactly one rank.

    The other keywords are those of `Batches`.
    """

    def __init__(
        self,
        data: ImageFolder | tuple[Array, Array],
        batch_size: int,
        device: Device | None = None,
        *,
        train: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        **preparation: Any,
    ) -> None:
        pair = (data, data.labels) if isinstance(data, ImageFolder) else data
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ArgumentError(
                f"Loader: data must be an ImageFolder or (images, labels), not {data!r:.80}"
            )
        super().__init__(pair[0], pair[1], batch_size, device, random=None, **preparation)
        self._train, self._seed = train, at_least(0, "Loader: seed", seed)
        self._rank = at_least(0, "Loader: rank", rank)
        self._ranks = at_least(
            self._rank + 1, f"Loader: the world_size for rank {rank}", world_size
        )
        self._stride = self._batch_size * self._ranks
        if train and self._stride > len(self._labels):
            raise ArgumentError(
                f"Loader: a step takes {self._ranks} x {self._batch_size} images, and there are"
                f" only {len(self._labels)}; use a smaller batch"
            )
        self.epoch = self.position = 0
        self._spent = False

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return len(self._labels) // self._stride if self._train else len(self._evaluation_parts())

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self._training() if self._train else self._batches(self._evaluation_parts())

    def _training(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self._spent:  # The last loop took every batch and did not ask for another.
            self.set_epoch(self.epoch + 1)
        plan = self._plan(np.random.default_rng([self._seed, self.epoch]))
        last = len(self._labels) - self._stride
        starts = np.arange(self.position, last + 1, self._stride) + self._rank * self._batch_size
        parts = [plan[:, start : start + self._batch_size] for start in starts]
        with closing(self._batches(parts)) as batches:
            for batch in batches:
                self.position += self._stride
                self._spent = self.position > last
                yield batch
        self.set_epoch(self.epoch + 1)

    def _evaluation_parts(self) -> list[Array]:
        """The last steps are shared out evenly, so that the ranks have as many if they can."""
        plan = self._plan(None)
        whole, rest = divmod(len(self._labels), self._stride)
        borrows = whole > 0 and 0 < rest < self._ranks
        end = (whole - borrows) * self._stride
        parts = [plan[:, at : at + self._batch_size] for at in range(0, end, self._batch_size)]
        parts += np.array_split(plan[:, end:], (1 + borrows) * self._ranks, axis=1)
        return [part for part in parts[self._rank :: self._ranks] if part.size]

    def set_epoch(self, epoch: int) -> None:
        """The next loop begins this epoch."""
        self.epoch, self.position, self._spent = at_least(0, "Loader: epoch", epoch), 0, False

    def get_states(self) -> dict[str, int]:
        """For the `extra` of a checkpoint. They are the same on every rank."""
        place = {"epoch": self.epoch, "position": self.position}
        return place | {"seed": self._seed, "images": len(self._labels)}

    def set_states(self, states: Mapping[str, int]) -> None:
        """Go on with the first image not yet dealt, even with other ranks or another batch size.

        If the number of images has changed, the epoch begins again.
        """
        try:
            epoch, position, seed, images = (at_least(0, k, states[k]) for k in self.get_states())
        except (ArgumentError, LookupError, TypeError):
            raise DataError(f"Loader: get_states did not give {states!r:.200}") from None
        self.set_epoch(epoch)
        self._seed, self.position = seed, position if images == len(self._labels) else 0
