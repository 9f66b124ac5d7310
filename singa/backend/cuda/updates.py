"""The optimizers' updates on a GPU: one launch for many tensors. The structs are updates.cu's."""

import struct

from singa._core import multi_tensor
from singa._core.driver import BLOCK_THREADS
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kFloat32
from singa.backend.cuda.memory import CupyBackend
from singa.backend.updates import Rule, Update, Updates

_VECTOR, _MOST_VECTORS, _VECTOR_SPAN = struct.Struct("Q2q"), 160, 32 * BLOCK_THREADS


class CudaUpdates(Updates):
    backend: CupyBackend

    def step_floats(
        self, updates: list[Update], rule: Rule, norm: Raw | None, live: Raw | None
    ) -> None:
        multi_tensor.step(self.backend.kernels, updates, rule.packed(), norm, live)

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
