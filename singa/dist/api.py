"""The public collectives. Every rank makes the same calls, in the same order.

Those of tensors return at once, and any later use of a tensor waits for its result.
"""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kInt
from singa.dist import objects
from singa.dist.collectives import Collectives, check_floats, raw_of
from singa.dist.step.summed import sums
from singa.dist.transport.exchanges import SparseSum
from singa.errors import ArgumentError
from singa.tensor import Tensor, from_raw_tensor


def rank() -> int:
    """This process's number in the job, from 0."""
    return Collectives.current().group.rank


def world_size() -> int:
    """The number of ranks in the job."""
    return Collectives.current().group.size


def local_rank() -> int:
    """This process's number among the ranks of its host."""
    return Collectives.current().job.local_rank


def local_world_size() -> int:
    """The number of ranks on this host."""
    return len(Collectives.current().job.local_ranks)


def contributors() -> int:
    """How many ranks took part in the latest collective: all, except within `join()`."""
    return Collectives.current().contributors


def barrier() -> None:
    """Wait until every rank has called this. It does not wait for a GPU."""
    Collectives.current().propose("barrier")


def broadcast(t: Tensor, root: int = 0) -> None:
    """Overwrite `t` with that of the rank `root`."""
    with Collectives.current().checking("broadcast") as collectives:
        collectives.broadcast([raw_of(t)], _checked_root(root), "broadcast")


def all_reduce(t: Tensor, op: str = "sum") -> None:
    """Replace `t` by the "sum", "mean", "max" or "min" of the ranks' tensors."""
    with Collectives.current().checking("all_reduce") as collectives:
        raw = raw_of(t)
        _check_op(op, ("sum", "mean", "max", "min"), raw)
        if op == "sum":
            collectives.sum([raw], "all_reduce")
            _note_sum(raw)
        elif op == "mean":
            collectives.mean(raw, "all_reduce (mean)")
        else:
            collectives.extreme(raw, f"{op}imum", f"all_reduce ({op})")


def all_reduce_local(t: Tensor) -> None:
    """Sum `t` in place among the ranks of each host. All ranks call it; no data leaves a host."""
    with Collectives.current().checking("all_reduce_local") as collectives:
        check_floats([raw := raw_of(t)])
        collectives.sum_local(raw, "all_reduce_local")


def all_reduce_half(t: Tensor, clip: float | None = None) -> None:
    """Sum `t` in place, sending float16. Each rank's magnitudes are first limited to `clip`."""
    with Collectives.current().checking("all_reduce_half") as collectives:
        check_floats([raw := raw_of(t)])
        if clip is not None and not (isinstance(clip, Real) and clip > 0):
            raise ArgumentError(f"clip must be a positive number, not {clip!r}")
        collectives.sum([raw], "all_reduce_half", True, math.inf if clip is None else float(clip))
        _note_sum(raw)


def all_reduce_sparse(
    t: Tensor,
    *,
    top: int | None = None,
    threshold: float | None = None,
    residual: Tensor | None = None,
) -> None:
    """Sum, in place, each rank's `top` largest magnitudes, or those of at least `threshold`.

    `residual` is added to `t` first, and then gets what was not sent.
    """
    with Collectives.current().checking("all_reduce_sparse") as collectives:
        raw, rest = raw_of(t), None if residual is None else raw_of(residual)
        check_floats([raw], rest, "residual")
        if (top is None) == (threshold is None):
            raise ArgumentError("it needs either top or threshold")
        if top is not None and not (isinstance(top, Integral) and top >= min(1, raw.size)):
            raise ArgumentError(f"top is a number of entries, 1 or more, not {top!r}")
        if threshold is not None and not (isinstance(threshold, Real) and threshold >= 0):
            raise ArgumentError(f"threshold is a magnitude, 0 or more, not {threshold!r}")
        count = None if top is None else min(int(top), raw.size)
        exchange = SparseSum(count, float(threshold or 0))
        collectives.sum_sparse([raw], rest, exchange, "all_reduce_sparse")
        _note_sum(raw)


def all_gather(t: Tensor, out: Tensor | None = None) -> Tensor:
    """The ranks' tensors, stacked on a new first axis.

    `out` may have any shape of that size, and `t` may be this rank's own part of it.
    """
    with Collectives.current().checking("all_gather") as collectives:
        own = raw_of(t)
        rows = _result(own, (collectives.group.size, *(own.dims or (0,))), out)
        collectives.gather(own, rows, "all_gather")
        return from_raw_tensor(rows) if out is None else out


def reduce_scatter(t: Tensor, op: str = "sum", out: Tensor | None = None) -> Tensor:
    """This rank's part of the "sum" or "mean" of `t`, whose first axis is split evenly.

    `out` may have any shape of that size, and may be this rank's own part of `t`.
    """
    with Collectives.current().checking("reduce_scatter") as collectives:
        raw, ranks = raw_of(t), collectives.group.size
        _check_op(op, ("sum", "mean"), raw)
        length, *others = raw.dims or (0,)
        if length % ranks:
            raise ArgumentError(f"the first axis of {raw.dims} does not divide among {ranks} ranks")
        own = _result(raw, (length // ranks, *others), out)
        collectives.scatter_sum(raw, own, op == "mean", f"reduce_scatter ({op})")
        return from_raw_tensor(own) if out is None else out


def broadcast_object(value: Any, root: int = 0) -> Any:
    """A copy of the value of the rank `root`, which is made of JSON values and NumPy arrays."""
    with Collectives.current().checking("broadcast_object") as collectives:
        root = _checked_root(root)
        parcel = objects.pack(value if root == collectives.group.rank else None)
        return objects.share(collectives, parcel, "broadcast_object", root)[root]


def all_gather_object(value: Any) -> list[Any]:
    """Copies of all ranks' values, which are made of JSON values and NumPy arrays."""
    with Collectives.current().checking("all_gather_object") as collectives:
        return objects.share(collectives, objects.pack(value), "all_gather_object")


def _note_sum(raw: Raw) -> None:
    """So that `DistOpt.update` does not sum a gradient again. A step's own sums are its affair."""
    if Collectives.open is None:
        sums.note_sum([raw])


def _checked_root(root: Any) -> int:
    if not (isinstance(root, Integral) and 0 <= int(root) < world_size()):
        raise ArgumentError(f"root must be a rank from 0 to {world_size() - 1}, not {root!r}")
    return int(root)


def _check_op(op: Any, known: Sequence[str], raw: Raw) -> None:
    if not isinstance(op, str) or op not in known:
        raise ArgumentError(f"op must be one of {', '.join(map(repr, known))}, not {op!r}")
    if op == "mean" and raw.dtype == kInt:
        raise ArgumentError("a mean is of floats, not of int32; use as_type(tensor.float32)")


def _result(source: Raw, dims: tuple[int, ...], out: Tensor | None) -> Raw:
    if out is None:
        return empty(source.backend, dims, source.dtype)
    raw = raw_of(out)
    if (raw.size, raw.dtype, raw.backend) != (math.prod(dims), source.dtype, source.backend):
        raise ArgumentError(
            f"out needs the size of {dims}, and the type and device of {source}, but it is {raw}"
        )
    if not raw.is_row_major():
        raise ArgumentError("out must be row-major, but it is transposed or channels-last")
    return raw
