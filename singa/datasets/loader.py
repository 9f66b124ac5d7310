"""One rank's batches of images that all ranks hold."""

from typing import Any

from singa.datasets.batches import Array, Batches
from singa.datasets.epochs import Epochs
from singa.datasets.folder import ImageFolder
from singa.device import Device
from singa.errors import ArgumentError
from singa.tensor import Tensor


class Loader(Batches, Epochs[tuple[Tensor, Tensor]]):
    """Batches of an `ImageFolder`, or of a pair of images and labels, shared among the ranks.

    With `train`, the seed and `epoch` give all ranks one shuffle and augmentation. Each step deals
    out the next `batch_size * world_size` images of it, until too few are left. A loop goes on from
    `position`, the number of images dealt so far, and its end begins the next epoch.

    Without `train`, each loop gives every image to exactly one rank.

    The other keywords are those of `Batches`.
    """

    _noun = "images"
    __len__, __iter__ = Epochs.__len__, Epochs.__iter__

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
        Batches.__init__(self, pair[0], pair[1], batch_size, device, random=None, **preparation)
        count = len(self._labels)
        Epochs.__init__(self, count, batch_size, train, seed, rank, world_size, drop_last=train)
