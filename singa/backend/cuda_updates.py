"""The optimizers' updates on a GPU: one launch for many tensors."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

from singa._core import driver
from singa.backend.array import tunable
from singa.backend.updates import SgdSettings, SgdUpdate, Updates

if TYPE_CHECKING:
    from singa.backend.cuda import CudaBackend

_SGD_TENSORS = 64  # The length of the table in sgd.cu.
_SGD_SPAN = 4 * driver.BLOCK_THREADS


class CudaUpdates(Updates):
    backend: CudaBackend

    def sgd(self, updates: list[SgdUpdate], settings: SgdSettings) -> None:
        tuned = [each for each in updates if tunable(each.value)]
        for start in range(0, len(tuned), _SGD_TENSORS):
            table, blocks = [], 0
            for value, gradient, velocity in tuned[start : start + _SGD_TENSORS]:
                history = 0 if velocity is None else velocity.write_address()
                addresses = value.write_address(), gradient.read_address(), history
                table.append(struct.pack("3Q2q", *addresses, value.size, blocks))
                blocks += -(-value.size // _SGD_SPAN)
            threads = blocks * driver.BLOCK_THREADS
            self.backend.kernels.sgd(threads, b"".join(table), len(table), _SGD_SPAN, *settings)
        if len(tuned) < len(updates):
            super().sgd([each for each in updates if not tunable(each.value)], settings)
