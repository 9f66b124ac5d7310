"""The mean gradient, exchanged as float16."""

from collections.abc import Sequence
from numbers import Real

from singa import dist
from singa.errors import ArgumentError


class Half(dist.Dense):
    """With `clip`, each rank first limits the magnitudes of its gradients to that."""

    def __init__(self, clip: float | None = None) -> None:
        if clip is not None and not (isinstance(clip, Real) and clip > 0):
            raise ArgumentError(f"clip must be a positive number or None, not {clip!r}")
        self.clip = clip

    def describe(self, buckets: Sequence[dist.Bucket]) -> str:
        return "backward_and_update_half"

    def send(self, bucket: dist.Bucket, step: dist.Step) -> None:
        dist.all_reduce_half(bucket.gradient, self.clip)
