"""Data-parallel training: the collectives, and the strategies that are built on them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from singa.dist.api import (
        all_gather,
        all_gather_object,
        all_reduce,
        all_reduce_half,
        all_reduce_local,
        all_reduce_sparse,
        barrier,
        broadcast,
        broadcast_object,
        contributors,
        local_rank,
        local_world_size,
        rank,
        reduce_scatter,
        world_size,
    )
    from singa.dist.step.buckets import Bucket, view
    from singa.dist.step.strategy import Step, Strategy
    from singa.dist.strategies.dense import Dense
    from singa.dist.strategies.diloco import DiLoCo
    from singa.dist.strategies.half import Half
    from singa.dist.strategies.partial import Partial
    from singa.dist.strategies.powersgd import PowerSGD
    from singa.dist.strategies.sharded import Sharded
    from singa.dist.strategies.sparse import Sparse

__all__ = [
    "Bucket",
    "Dense",
    "DiLoCo",
    "Half",
    "Partial",
    "PowerSGD",
    "Sharded",
    "Sparse",
    "Step",
    "Strategy",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "all_reduce_half",
    "all_reduce_local",
    "all_reduce_sparse",
    "barrier",
    "broadcast",
    "broadcast_object",
    "contributors",
    "local_rank",
    "local_world_size",
    "rank",
    "reduce_scatter",
    "view",
    "world_size",
]

_HOMES = {
    "Bucket": "step.buckets",
    "view": "step.buckets",
    "Step": "step.strategy",
    "Strategy": "step.strategy",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Importing singa imports this package, and its modules would double the time."""
        if name in __all__:
            home = _HOMES.get(name, f"strategies.{name.lower()}" if name[0].isupper() else "api")
            return globals().setdefault(name, getattr(import_module(f"singa.dist.{home}"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
