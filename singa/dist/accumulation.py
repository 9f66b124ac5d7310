"""Gradients of several batches, which then travel in one exchange."""

from collections.abc import Iterator, Mapping, Sequence

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kFloat32
from singa.dist.scheduler import Differentiate
from singa.errors import ArgumentError
from singa.tensor import Tensor


class Accumulation:
    """One rank's. A batch that did not reach a parameter counts as zeros for it."""

    def __init__(self) -> None:
        self.deferring = False
        """Whether a training call only adds its gradients here."""
        self.batches = 0
        self._sums: dict[Tensor, Raw] = {}

    def add(self, parameters: Sequence[Tensor], differentiate: Differentiate) -> None:
        """A backward pass that raises adds nothing."""
        slots = {each: _float32_like(each.data) for each in parameters}
        for parameter, gradient in list(differentiate(slots)):
            if parameter in self._sums:
                self._sums[parameter] += gradient
            else:
                self._sums[parameter] = gradient
        self.batches += 1

    def ending_with(
        self, parameters: Sequence[Tensor], differentiate: Differentiate
    ) -> tuple[Sequence[Tensor], Differentiate]:
        """A last batch's pass, made to give the mean of all the batches."""
        reached = set(parameters)
        others = [each for each in self._sums if each not in reached]

        def means(slots: Mapping[Tensor, Raw]) -> Iterator[tuple[Tensor, Raw]]:
            sums, share = self._sums, 1 / (self.batches + 1)
            self.clear()
            for parameter, slot in differentiate(slots):
                if parameter in sums:
                    slot += sums.pop(parameter)
                slot *= share
                yield parameter, slot
            for parameter in others:
                slot = slots[parameter]
                slot.CopyData(sums.pop(parameter))
                slot *= share
                yield parameter, slot

        return [*parameters, *others], means

    def clear(self) -> None:
        self._sums, self.batches = {}, 0

    def require_none(self, what: str) -> None:
        if self.batches:
            raise ArgumentError(
                f"{what}: {self.batches} accumulated batch{'es are' if self.batches > 1 else ' is'}"
                " not yet applied. First train on a batch outside accumulate()."
            )


def _float32_like(value: Raw) -> Raw:
    return empty(value.backend, value.dims, kFloat32, value.strides)
