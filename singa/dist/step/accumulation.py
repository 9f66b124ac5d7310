"""Gradients of several batches, which then travel in one exchange."""

from collections.abc import Iterator, Mapping, Sequence

from singa._core.tensor import Tensor as Raw
from singa._runtime.weak import WeakIdDict
from singa.dist.step.scheduler import Differentiate
from singa.errors import ArgumentError
from singa.tensor import Tensor, float32
from singa.tensor.creation import laid_out_like


class Accumulation:
    """One rank's. A batch that did not reach a parameter counts as zeros for it."""

    def __init__(self) -> None:
        self.deferring = False
        """Whether a training call only adds its gradients here."""
        self.weight: float | None = None
        """That of the next batch, if the program gives weights."""
        self.batches = 0
        self._total_weight: float | None = None
        self._sums: WeakIdDict[Tensor, Raw] = WeakIdDict()

    def weight_with_next(self) -> float | None:
        """The sum of the weights of the kept batches and the next, if they have weights."""
        if self.batches and (self.weight is None) != (self._total_weight is None):
            raise ArgumentError(
                "some batches of this step have a weight and others have none. Train on the last"
                " within accumulate(False, weight=...) too."
            )
        return None if self.weight is None else (self._total_weight or 0) + self.weight

    def add(self, parameters: Sequence[Tensor], differentiate: Differentiate) -> None:
        """A backward pass that raises adds nothing."""
        total_weight = self.weight_with_next()
        slots = {each: laid_out_like(each.data, float32) for each in parameters}
        for parameter, gradient in list(differentiate(slots)):
            _weigh(gradient, self.weight)
            if parameter in self._sums:
                self._sums[parameter] += gradient
            else:
                self._sums[parameter] = gradient
        self.batches += 1
        self._total_weight = total_weight

    def ending_with(
        self, parameters: Sequence[Tensor], differentiate: Differentiate, share: float
    ) -> tuple[Sequence[Tensor], Differentiate]:
        """A last batch's pass, made to give `share` times the weighted sum of all the batches."""
        reached = set(parameters)
        others = [each for each in self._sums if each not in reached]

        def means(slots: Mapping[Tensor, Raw]) -> Iterator[tuple[Tensor, Raw]]:
            sums = dict(self._sums)
            self.clear()
            for parameter, slot in differentiate(slots):
                _weigh(slot, self.weight)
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
        self._sums, self.batches, self._total_weight = WeakIdDict(), 0, None

    def require_none(self, what: str) -> None:
        if self.batches:
            raise ArgumentError(
                f"{what}: {self.batches} accumulated batch{'es are' if self.batches > 1 else ' is'}"
                " not yet applied. First train on a batch outside accumulate()."
            )


def _weigh(gradient: Raw, weight: float | None) -> None:
    if weight == 0:  # The mean over no samples may be NaN.
        gradient.SetFloatValue(0)
    elif weight is not None:
        gradient *= weight
