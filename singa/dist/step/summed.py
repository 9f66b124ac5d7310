"""Whether the program has summed a gradient over the ranks, or `DistOpt.update` has yet to.

Every answer follows from the calls that the program has made, and never from timing, so all
ranks give the same one.
"""

import weakref
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from singa._core.storage import Storage
from singa._core.tensor import Tensor as Raw
from singa._runtime.weak import WeakIdDict
from singa.dist.control.group import Group
from singa.tensor import Tensor


class Pass:
    """A backward pass, and the time until the next."""

    def __init__(self, serial: int, parameters: Sequence[Tensor], elements_before: int) -> None:
        self.serial = serial
        self._parameters = list(map(weakref.ref, parameters))
        self.elements_before = elements_before
        self.other_sums: WeakIdDict[Storage, None] | None = None
        """What the program has summed beside gradients. It may fill those anew after a pass."""

    def parameters_with(self, parameter: Tensor) -> list[Tensor]:
        """Its parameters, or just this one if the program got its gradient by other means."""
        alive = [each for reference in self._parameters if (each := reference()) is not None]
        return alive if id(parameter) in map(id, alive) else [parameter]


@dataclass
class _Gradient:
    made_in: int | None
    last_write: int | None
    elements_before: int
    """How many elements the program had summed when the gradient was last known to be unsummed."""
    summed: bool = False
    applied_in: int | None = None


class Sums:
    def __init__(self) -> None:
        self.current = Pass(0, [], 0)
        self._elements = 0
        self._gradients: WeakIdDict[Storage, _Gradient] = WeakIdDict()
        self._latest: WeakIdDict[Tensor, _Gradient] = WeakIdDict()

    def begin_pass(self, parameters: Sequence[Tensor]) -> None:
        self.current = Pass(self.current.serial + 1, parameters, self._elements)

    def note_gradient(self, parameter: Tensor, gradient: Raw) -> None:
        facts = _Gradient(self.current.serial, gradient.storage.last_write, self._elements)
        self._latest[parameter] = self._gradients[gradient.storage] = facts

    def note_sum(self, tensors: Iterable[Raw]) -> None:
        for each in tensors:
            facts = self._gradients.get(each.storage)
            if facts is None or facts.made_in != self.current.serial:  # It may hold any gradient.
                self._elements += each.size
            if facts:
                facts.summed = True
            else:
                self.current.other_sums = self.current.other_sums or WeakIdDict()
                self.current.other_sums[each.storage] = None

    def is_summed(self, parameter: Tensor, gradient: Raw, group: Group) -> bool:
        """Of what is about to be applied: the gradient itself, or a tensor computed from it."""
        storage, current = gradient.storage, self.current
        own, latest = self._gradients.get(storage), self._latest.get(parameter)
        if latest is None or latest.applied_in not in (None, current.serial):
            latest = self._latest[parameter] = _Gradient(None, None, current.elements_before)
        latest.applied_in = current.serial
        facts = own or latest
        if facts.summed or storage in (current.other_sums or ()):
            return True
        if own and own.last_write == storage.last_write and not storage.exported:
            return False
        # It may have come out of a buffer that the program summed, if there was one large enough.
        if self._elements - facts.elements_before >= gradient.size and _is_alike(gradient, group):
            return True
        facts.elements_before = self._elements
        return False


def _is_alike(gradient: Raw, group: Group) -> bool:
    """A sum has the same bits on all ranks."""
    digest = zlib.crc32(gradient.to_array().data) if group.size > 1 else 0
    said = group.propose("update, with a gradient that may be summed", digest, optional=True)
    return set(said.values()) <= {digest, None}


sums = Sums()
