"""Each rank updates a shard of each large parameter, as in stage 1 of ZeRO (arXiv 1910.02054)."""

from collections.abc import Sequence
from numbers import Integral

from singa import dist, tensor
from singa.errors import ArgumentError
from singa.tensor import Tensor


class Sharded(dist.Dense):
    """Dense training, in which a rank keeps the optimizer's state only for its own shards.

    Parameters of more than `threshold` elements are sharded. Each is a bucket by itself, so its
    shards do not depend on what else a step trains, and it is gathered into its own memory.
    """

    capturable = joinable = False
    shards_state = True
    threshold: int

    def __init__(self, threshold: int = 65536) -> None:
        if isinstance(threshold, bool) or not (isinstance(threshold, Integral) and threshold >= 0):
            raise ArgumentError(f"Sharded: threshold is a number of elements, not {threshold!r}")
        self.threshold = int(threshold)

    def describe(self, buckets: Sequence[dist.Bucket]) -> str:
        return f"a step of Sharded({self.threshold})"

    def send(self, bucket: dist.Bucket, step: dist.Step) -> None:
        if self._is_sharded(bucket):
            dist.reduce_scatter(bucket.gradient, out=_own_part(bucket.gradient))
        else:
            super().send(bucket, step)

    def finish(self, step: dist.Step) -> None:
        sharded = list(filter(self._is_sharded, step.buckets))
        step.update(step.buckets, sharded=sharded)
        copies = []
        for bucket in reversed(sharded):  # The next forward pass begins while these travel.
            ((parameter, room),) = bucket.pairs
            whole = bucket.gradient
            if (parameter.dtype, parameter.size()) == (tensor.float32, whole.size()):
                whole = dist.view(parameter, 0, whole.shape)
            else:  # The bucket is padded, and its gradient is spent.
                room.copy_data(parameter)
                copies.append((parameter, room))
            dist.all_gather(_own_part(whole), out=whole)
        for parameter, room in copies:
            parameter.copy_data(room)

    def _is_sharded(self, bucket: dist.Bucket) -> bool:
        return bucket.size > self.threshold and len(bucket.parameters) == 1


def _own_part(vector: Tensor) -> Tensor:
    length = vector.size() // dist.world_size()
    return dist.view(vector, dist.rank() * length, (length,))
