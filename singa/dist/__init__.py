"""Data-parallel training: the collectives, and the strategies that are built on them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from singa.dist.api import (
        all_gather,
        all_gather_object,
        all_reduce,
        all_reduce_half,
        all_reduce_sparse,
        barrier,
        broadcast,
        broadcast_object,
        contributors,
        local_rank,
        rank,
        reduce_scatter,
        world_size,
    )

__all__ = [
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "all_reduce_half",
    "all_reduce_sparse",
    "barrier",
    "broadcast",
    "broadcast_object",
    "contributors",
    "local_rank",
    "rank",
    "reduce_scatter",
    "world_size",
]

_HOMES = ["singa.dist.api"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Importing singa imports this package, and its modules would double the time."""
        for home in map(import_module, _HOMES if name in __all__ else ()):
            if name in vars(home):
                return globals().setdefault(name, vars(home)[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
