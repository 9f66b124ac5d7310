"""Each rank sends only its large entries, and keeps the rest for later steps."""

import math
from collections.abc import Sequence
from numbers import Real

from singa import dist, state
from singa.errors import ArgumentError


class Sparse(dist.Strategy):
    """Sends magnitudes of at least `spars`, or with `topK` the largest `spars` of each bucket.

    With `corr`, what is not sent is added to the next step's gradient.
    """

    joinable, alignment = True, dist.Dense.alignment
    spars: float
    topK: bool
    corr: bool
    residuals: state.PerParameter

    def __init__(self, spars: float = 0.05, topK: bool = False, corr: bool = True) -> None:
        if topK and not (isinstance(spars, Real) and 0 < spars <= 1):
            raise ArgumentError(
                f"with topK, spars is the share to send: above 0 and at most 1, not {spars!r}"
            )
        if not (isinstance(spars, Real) and spars >= 0):
            raise ArgumentError(
                f"without topK, spars is the least magnitude to send: 0 or more, not {spars!r}"
            )
        self.spars, self.topK, self.corr = float(spars), bool(topK), bool(corr)
        self.capturable = self.topK  # Otherwise the host reads each message's size.
        self.residuals = state.PerParameter()

    def declare_state(self) -> dict[str, state.Kind]:
        return {"residuals": state.PerRank()}

    def describe(self, buckets: Sequence[dist.Bucket]) -> str:
        """The ranks' least magnitudes may differ."""
        counts = (f"top {self.count(b.size)}" if self.topK else "by threshold" for b in buckets)
        return f"backward_and_sparse_update ({', '.join(dict.fromkeys(counts))})"

    def send(self, bucket: dist.Bucket, step: dist.Step) -> None:
        residual = bucket.flat(self.residuals) if self.corr else None
        if self.topK:
            dist.all_reduce_sparse(bucket.gradient, top=self.count(bucket.size), residual=residual)
        else:
            dist.all_reduce_sparse(bucket.gradient, threshold=self.spars, residual=residual)

    def count(self, size: int) -> int:
        """How many of these entries `topK` sends."""
        return min(math.ceil(self.spars * size), size)
