"""The parameters that every rank holds a copy of."""

import hashlib
import warnings
from collections.abc import Iterable

from singa.dist.collectives import Collectives
from singa.tensor import Tensor, to_numpy


class Replicas:
    def __init__(self, collectives: Collectives, sync: bool) -> None:
        self._collectives = collectives
        self._sync = sync and collectives.group.size > 1
        self._numbers: dict[Tensor, int] = {}
        self._adopted: set[Tensor] = set()
        self._warned = False

    def number(self, parameter: Tensor) -> int:
        """What the ranks know a parameter by: the order in which they first met it."""
        return self._numbers.setdefault(parameter, len(self._numbers))

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """Give rank 0's value to those of these parameters that have not had it yet."""
        new = [each for each in parameters if each not in self._adopted] if self._sync else []
        if not new:
            return
        digest = hashlib.sha256()
        for each in new:
            digest.update(to_numpy(each).data)
        digests = self._collectives.group.gather("comparing new parameters", digest.hexdigest())
        if len(set(digests)) > 1:  # Usually they are equal, and a slow link is spared the copy.
            self._copy_from_first_rank(new)
        self._adopted.update(new)

    def _copy_from_first_rank(self, parameters: list[Tensor]) -> None:
        first = self._collectives.group.rank == 0
        values = [each.data.Clone() for each in parameters]
        if not first:
            for value in values:
                value.SetFloatValue(-0.0)  # Adding it changes no number, so a sum broadcasts.
        self._collectives.sum(values, "the first copy")
        for own, value in zip(parameters, values, strict=True):
            own.data.CopyData(value)
        if first and not self._warned:
            self._warned = True
            warnings.warn(
                "the ranks began with different parameters; all have adopted rank 0's",
                RuntimeWarning,
                stacklevel=1,
            )
