"""The optimizers' updates on a GPU: one launch for many tensors. The structs are updates.cu's."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

from singa._core.driver import BLOCK_THREADS
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, flat, kBFloat16, kFloat32
from singa.backend.updates import Rule, Update, Updates

if TYPE_CHECKING:
    from singa.backend.cuda import CudaBackend

_UPDATE, _MOST_UPDATES, _UPDATE_SPAN = struct.Struct("5Q2q"), 64, 4 * BLOCK_THREADS
_VECTOR, _MOST_VECTORS, _VECTOR_SPAN = struct.Struct("Q2q"), 160, 32 * BLOCK_THREADS


class CudaUpdates(Updates):
    backend: CudaBackend

    def step_floats(
        self, updates: list[Update], rule: Rule, norm: Raw | None, live: Raw | None
    ) -> None:
        kernels, numbers = self.backend.kernels, rule.packed()
        for start in range(0, len(updates), _MOST_UPDATES):
            table, blocks = [], 0
            for value, gradient, first, second in updates[start : start + _MOST_UPDATES]:
                address, narrow = _addresses_in_both_precisions(value)
                entry = _UPDATE.pack(
                    address,
                    gradient.read_address(),
                    0 if first is None else first.write_address(),
                    0 if second is None else second.write_address(),
                    narrow,
                    value.size,
                    blocks,
                )
                table.append(entry)
                blocks += -(-value.size // _UPDATE_SPAN)
            kernel = kernels.sgd if second is None else kernels.adaptive
            kernel(blocks * BLOCK_THREADS, numbers + b"".join(table), len(table), live, norm)

    def norm_of_floats(self, tensors: list[Raw], result: Raw) -> None:
        kernels, done = self.backend.kernels, 0
        spans = sum(-(-each.size // _VECTOR_SPAN) for each in tensors)
        sums = empty(self.backend, (2 * spans + 2,), kFloat32)  # As room for float64.
        for start in range(0, len(tensors), _MOST_VECTORS):
            table, blocks = [], 0
            for each in tensors[start : start + _MOST_VECTORS]:
                table.append(_VECTOR.pack(each.read_address(), each.size, blocks))
                blocks += -(-each.size // _VECTOR_SPAN)
            own, threads = sums.window(2 * done, (2 * blocks,)), blocks * BLOCK_THREADS
            kernels.sum_squares(threads, b"".join(table), len(table), _VECTOR_SPAN, own)
            done += blocks
        kernels.root_of_sum(BLOCK_THREADS, sums, spans, result)


def _addresses_in_both_precisions(value: Raw) -> tuple[int, int]:
    """For writing. A bfloat16 copy is kept, since the kernel writes that too; without one, 0."""
    storage = value.storage
    storage.settle()
    narrow, address = storage.narrow, value.write_address()
    if narrow is None or not value.is_whole():
        return address, 0
    storage.narrow = narrow
    return address, flat(narrow, kBFloat16).write_address()
