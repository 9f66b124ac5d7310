"""Every rank applies the mean of all ranks' gradients."""

from collections.abc import Sequence

from singa import dist, tensor


class Dense(dist.Strategy):
    """The gradients of float16 parameters travel as float16."""

    capturable = joinable = spreads_nonfinite = True
    alignment: int = 128  # The float16 sum then rounds a tensor as it would alone.

    def describe(self, buckets: Sequence[dist.Bucket]) -> str:
        return "backward_and_update"

    def send(self, bucket: dist.Bucket, step: dist.Step) -> None:
        if tensor.float32 in bucket.dtypes:
            dist.all_reduce(bucket.gradient)
        else:
            dist.all_reduce_half(bucket.gradient)
