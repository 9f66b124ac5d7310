"""The parameters that every rank holds a copy of."""

import warnings
from collections.abc import Iterable

from singa.dist.collectives import start_sum
from singa.dist.job import Job
from singa.tensor import Tensor


class Replicas:
    def __init__(self, job: Job, sync: bool) -> None:
        self._job = job
        self._sync = sync and job.group.size > 1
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
        group = self._job.group
        values = [each.data.Clone() for each in new]
        if group.rank != 0:
            for value in values:
                value.SetFloatValue(-0.0)  # Adding it changes no number, so a sum broadcasts.
        start_sum(self._job, values, "the first copy")
        pairs = list(zip(new, values, strict=True))
        differed = any((own.data.read() != value.read()).any() for own, value in pairs)
        if any(group.gather("comparing the first parameters", differed)) and not self._warned:
            self._warned = True
            if group.rank == 0:
                warnings.warn(
                    "the ranks began with different parameters; all have adopted rank 0's",
                    RuntimeWarning,
                    stacklevel=1,
                )
        for own, value in pairs:
            own.data.CopyData(value)
        self._adopted.update(new)
