"""The parameters that every rank holds a copy of."""

import hashlib
import warnings
from collections.abc import Iterable

from singa import _births
from singa.dist.collectives import Collectives, fingerprint
from singa.dist.history import naming
from singa.tensor import Tensor, to_numpy


class Replicas:
    def __init__(self, collectives: Collectives, sync: bool) -> None:
        self._collectives, self._sync = collectives, sync
        self._numbers: dict[Tensor, int] = {}
        self._trusted: set[Tensor] = set()
        self._adopted: dict[Tensor, None] = {}
        self._births_before = _births.count
        self._warned = False

    def number(self, parameter: Tensor) -> int:
        """What the ranks know a parameter by: the order in which they first met it."""
        return self._numbers.setdefault(parameter, len(self._numbers))

    def trained(self) -> list[Tensor]:
        """In an order that all ranks share."""
        return list(self._adopted)

    def trust(self, parameters: Iterable[Tensor]) -> None:
        """These keep their own values."""
        self._trusted.update(parameters)

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """Before their first update, check that all ranks mean these, and take rank 0's values."""
        group = self._collectives.group
        new = [each for each in parameters if each not in self._adopted] if group.size > 1 else []
        if not new:
            return
        to_sync = [each for each in new if self._sync and each not in self._trusted]
        digest = hashlib.sha256()
        for each in to_sync:
            digest.update(to_numpy(each).data)
        said = group.gather("meeting new parameters", [digest.hexdigest(), *self._identities(new)])
        digests, *identities = zip(*said, strict=True)
        if all(len(set(each)) > 1 for each in identities):
            others = [rank for rank, each in enumerate(identities[0]) if each != identities[0][0]]
            group.fail(
                f"{naming(others)} and rank 0 are about to train different parameters of equal"
                " shapes. In each step all ranks must use the same layers, created in one order."
            )
        if len(set(digests)) > 1:  # Usually they are equal, and a slow link is spared the copy.
            self._collectives.broadcast([each.data for each in to_sync], 0, "the first copy")
            self._warn_once()
        self._adopted |= dict.fromkeys(new)

    def _warn_once(self) -> None:
        if self._collectives.group.rank == 0 and not self._warned:
            self._warned = True
            warnings.warn(
                "the ranks began with different parameters; all have adopted rank 0's",
                RuntimeWarning,
                stacklevel=1,
            )

    def _identities(self, parameters: list[Tensor]) -> list[str]:
        """Their births, counted from the start, from this object's creation, and from now.

        Any may agree, since one rank may have built models of its own in between.
        """
        births = [each.birth for each in parameters]
        return [
            fingerprint([birth and (birth[0] - origin, birth[1]) for birth in births])
            for origin in (0, self._births_before, _births.count)
        ]
