"""Tensors on their way through an exchange: packed as vectors, and shut behind their gates."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from singa._core.storage import recording
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty
from singa.dist.transport.base import Work


def lay_out(tensors: Sequence[Raw], dtype: int, alignment: int) -> tuple[Raw, list[int]]:
    """A vector with room for the tensors, and where each starts. The gaps are zeros."""
    padded = (-(-each.size // alignment) * alignment for each in tensors[:-1])
    starts = list(accumulate(padded, initial=0))
    vector = empty(tensors[0].backend, (starts[-1] + tensors[-1].size,), dtype)
    if alignment > 1:
        vector.SetFloatValue(0)
    return vector, starts


class Packed:
    """Tensors as one vector, in logical order: the tensor itself where it can be, else a copy."""

    def __init__(self, tensors: Sequence[Raw], dtype: int, alignment: int = 1) -> None:
        self.vector = self.own = Raw(tensors[0])
        self.copies: list[tuple[Raw, Raw]] = []
        if len(tensors) > 1 or self.vector.dtype != dtype or not self.vector.is_row_major():
            self.vector, starts = lay_out(tensors, dtype, alignment)
            for each, start in zip(tensors, starts, strict=True):
                if each.size:
                    copy = self.vector.window(start, each.dims)
                    copy.CopyData(each)
                    self.copies.append((Raw(each), copy))

    def unpack(self) -> None:
        for original, copy in self.copies:
            original.CopyData(copy)


def is_same(tensor: Raw, other: Raw) -> bool:
    """Whether a tensor is the very elements of another, which is row-major and of its size."""
    same = tensor.storage is other.storage and tensor.offset == other.offset
    return bool(same and tensor.is_row_major())


def copy_unless_same(target: Raw, source: Raw) -> None:
    if target.size and not is_same(source, target):
        target.CopyData(source)


def gate(
    work: Work, tensors: Sequence[Raw], sources: Sequence[Raw] = (), after: Work | None = None
) -> Work:
    writes = {each.storage: False for each in sources} | {each.storage: True for each in tensors}
    for storage, written in writes.items():
        storage.defer(work, written, after)
    if any(storage.exported for storage in writes):  # Another library passes no gate.
        work.wait()
    return work


def then(work: Work, finish: Callable[[], object], tensors: Sequence[Raw]) -> Work:
    """Have `finish` complete these tensors when one of them is first used."""
    finishing = gate(_Finishing(work, finish), tensors, after=work)
    if recording():
        finishing.wait()  # A graph has only the work that was queued while it was captured.
    return finishing


class _Finishing:
    def __init__(self, work: Work, finish: Callable[[], object]) -> None:
        self._work = work
        self._finish: Callable[[], object] | None = finish

    def wait(self) -> None:
        self._work.wait()
        finish, self._finish = self._finish, None  # Its writes come back here, by their gates.
        if finish:
            finish()
