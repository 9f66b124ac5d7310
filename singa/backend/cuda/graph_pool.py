"""The private memory of one CUDA graph."""

from bisect import bisect_right
from typing import Any


class GraphPool:
    """It reuses memory within a capture, and gives none back while the graph has its addresses.

    CuPy's pool does the splitting and merging, but it only borrows the blocks. It would free idle
    ones when it runs short, and never frees one that is still split when the pool itself goes.
    So a block lasts exactly as long as this object, or an allocation from that block.
    """

    def __init__(self, cuda: Any, gpu: int) -> None:
        """`cuda` is CuPy's module."""
        self._blocks = _Blocks(cuda, gpu)
        self._pool = cuda.MemoryPool(self._blocks.add)

    def allocate(self, nbytes: int) -> Any:
        piece = self._pool.malloc(nbytes)
        if not nbytes:
            return piece
        return self._blocks.view(piece.ptr, nbytes, owner=(self._blocks.holding(piece.ptr), piece))


class _Blocks:
    """Apart from `GraphPool`, so that no cycle delays the release of memory until a collection."""

    def __init__(self, cuda: Any, gpu: int) -> None:
        self._cuda, self._gpu = cuda, gpu
        self._by_address: list[Any] = []

    def add(self, nbytes: int) -> Any:
        try:
            block = self._cuda.Memory(nbytes)
        except self._cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(f"no room for {nbytes:,} bytes of a CUDA graph: {error}") from None
        self._by_address.insert(self._place_after(block.ptr), block)
        return self.view(block.ptr, nbytes, owner=None)

    def holding(self, address: int) -> Any:
        return self._by_address[self._place_after(address) - 1]

    def view(self, address: int, nbytes: int, owner: object) -> Any:
        memory = self._cuda.UnownedMemory(address, nbytes, owner, self._gpu)
        return self._cuda.MemoryPointer(memory, 0)

    def _place_after(self, address: int) -> int:
        return bisect_right(self._by_address, address, key=lambda block: block.ptr)
