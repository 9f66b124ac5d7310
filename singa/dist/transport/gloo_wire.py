"""The wire between the hosts of a job that torchrun started."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np

from singa._core import codec
from singa._core.tensor import kFloat16
from singa.dist.control.group import Group
from singa.dist.launch.torchrun import FOREVER, GlooChannel, keep_forever
from singa.dist.transport.base import poll
from singa.dist.transport.host import CODEC, Array, Check, Wire


class Gloo(Wire):
    name = "gloo"

    def __init__(self, group: Group, channel: GlooChannel, takes_part: bool = True) -> None:
        self._group, self._tensor = group, channel.torch.from_numpy
        taking_part = group.gather("opening the gloo transport", takes_part)
        members = [rank for rank in range(group.size) if taking_part[rank]]
        with self._reporting(), group.blocking("opening the gloo transport"):
            self._ranks = channel.new_group(members)
        if takes_part:
            self._ranks.set_timeout(FOREVER)
        self._latest: Sequence[Any] = ()

    def sum(self, values: Array, check: Check) -> None:
        if values.dtype != np.float16:
            self._finish([self._ranks.allreduce([self._tensor(values)])], check)
            return
        # Gloo would round after each addition, so each rank collects one part and sums it.
        ranks = self._ranks.size()
        parts = np.array_split(values, ranks)
        own = parts[self._ranks.rank()]
        terms = CODEC.new(ranks * own.size, kFloat16)
        sizes = [own.size] * ranks, [part.size for part in parts]
        collecting = self._ranks.alltoall_base(self._tensor(terms), self._tensor(values), *sizes)
        self._finish([collecting], check)
        codec.sum_halves(terms.view(np.uint16).reshape(ranks, own.size), own.view(np.uint16))
        self._share(parts, check)

    def gather(self, own: Array, rows: Array, check: Check) -> None:
        rows[self._ranks.rank()] = own
        self.share_rows(rows, [1] * len(rows), check)

    def share_rows(self, rows: Array, counts: Sequence[int], check: Check) -> None:
        """Each rank has filled its own `count` rows, and gets the others'."""
        self._share(np.split(rows, list(accumulate(counts[:-1]))), check)

    def _share(self, parts: Sequence[Array], check: Check) -> None:
        """Gloo's all-gather takes only parts of one size."""
        filled = [(self._tensor(part), root) for root, part in enumerate(parts) if part.size]
        self._finish([self._ranks.broadcast(*each) for each in filled], check)

    def _finish(self, works: Sequence[Any], check: Check) -> None:
        self._latest = works
        for work in works:
            poll(work.is_completed, check, longest_nap=1e-4)
            with self._reporting():
                work.wait()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._group.require_no_failure()  # The control group can name the rank.
            self._group.fail(f"rank {self._group.rank} has lost its connection to a host: {error}")

    def close(self) -> None:
        keep_forever(self._latest)  # Or a thread of gloo's might free arrays while Python exits.
