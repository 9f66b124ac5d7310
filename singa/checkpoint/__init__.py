"""Saving all that a training job needs to go on, and taking it up again.

With a `DistOpt`, all ranks call `save` and `load` together. docs/checkpoints.md has the format.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from singa.checkpoint import file, state
from singa.checkpoint.tree import Arrays, encode
from singa.errors import ArgumentError, DataError
from singa.opt import DistOpt, Optimizer

__all__ = ["load", "save"]

Path = str | os.PathLike[str]
T = TypeVar("T")


def save(path: Path, model: object, optimizer: Optimizer | DistOpt | None, /, **extra: Any) -> None:
    """Replace the file with this moment's state, or on any error leave it as it was.

    `model` is a layer, or any object or container that holds layers and parameters. `extra` takes
    numbers, text, tensors, arrays, NumPy generators, and lists and dicts of those.
    """
    arrays: Arrays = {}
    trees = _together(
        optimizer,
        "checkpoint.save",
        lambda: encode(state.capture(model, optimizer) | {"extra": extra}, arrays),
    )
    collectives = optimizer.communicator.collectives if isinstance(optimizer, DistOpt) else None
    stream = file.all_arrays(trees, arrays, collectives)

    def write() -> None:
        try:
            if collectives is None or collectives.group.rank == 0:
                file.write(path, trees, stream)
        finally:
            for _ in stream:  # The ranks pass their arrays on even if nobody can write them.
                pass

    _together(optimizer, "the end of checkpoint.save", write)


def load(path: Path, model: object, optimizer: Optimizer | DistOpt | None, /) -> dict[str, Any]:
    """Take up the saved state, or on any error change nothing. Returns this rank's `extra`."""
    rank, ranks = 0, 1
    if isinstance(optimizer, DistOpt):
        rank, ranks = optimizer.global_rank, optimizer.world_size
    found: dict[str, Any] = {}

    def read() -> str:
        target = state.Target(model, optimizer)
        with file.opened(path, target.size) as saved:
            found["state"] = saved.state_of(rank, ranks)
            found["apply"] = target.check(found["state"])
            return saved.digest

    if len(set(_together(optimizer, "checkpoint.load", read))) > 1:
        raise DataError(f"cannot load {os.fspath(path)}: the ranks see different files there")
    found["apply"]()
    extra: dict[str, Any] = found["state"]["extra"]
    return extra


def _together(optimizer: object, topic: str, work: Callable[[], T]) -> list[T]:
    """Every rank's result. One rank's error is raised on all, and the job can go on."""
    if not isinstance(optimizer, DistOpt):
        return [work()]
    group = optimizer.communicator.job.group
    topic += ", which all ranks must call"
    try:
        result = work()
    except (ArgumentError, DataError, OSError) as error:
        kind = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
        group.gather(topic, [kind, f"on rank {group.rank}: {error}"])
        raise
    outcomes = group.gather(topic, [None, result])
    for kind, message in outcomes:
        if kind:
            raise _ERRORS[kind](message)
    return [each for _, each in outcomes]


_ERRORS = {each.__name__: each for each in (ArgumentError, DataError, OSError)}
