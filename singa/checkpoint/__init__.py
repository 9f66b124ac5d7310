"""Saving all that a training job needs to go on, and taking it up again.

With a `DistOpt`, all ranks call `save` and `load` together. docs/checkpoints.md has the format.
"""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from singa.checkpoint import file, state
from singa.checkpoint.tree import Arrays, encode
from singa.dist.collectives import Collectives
from singa.errors import ArgumentError, DataError
from singa.opt import DistOpt, Optimizer

__all__ = ["load", "save"]

Path = str | os.PathLike[str]
AnyOptimizer = Optimizer | DistOpt
Optimizers = AnyOptimizer | Sequence[AnyOptimizer] | Mapping[str, AnyOptimizer] | None
T = TypeVar("T")


def save(path: Path, model: object, optimizer: Optimizers, /, **extra: Any) -> None:
    """Replace the file with this moment's state, or on any error leave it as it was.

    `model` is a layer, or any object or container that holds layers and parameters. `optimizer` may
    be a list or a dict of several. `extra` takes numbers, text, tensors, arrays, NumPy generators,
    and lists and dicts of those.
    """
    arrays: Arrays = {}
    optimizers, collectives = _by_name(optimizer)
    source = state.Source(model, optimizers)
    trees = _together(
        collectives, "checkpoint.save", lambda: encode(source.capture() | {"extra": extra}, arrays)
    )
    stream = file.all_arrays(trees, arrays, collectives)

    def write() -> None:
        try:
            if collectives is None or collectives.group.rank == 0:
                file.write(path, trees, stream)
        finally:
            for _ in stream:  # The ranks pass their arrays on even if nobody can write them.
                pass

    _together(collectives, "the end of checkpoint.save", write)
    _warn(path, source.warnings)


def load(path: Path, model: object, optimizer: Optimizers, /) -> dict[str, Any]:
    """Take up the saved state, or on any error change nothing. Returns this rank's `extra`."""
    optimizers, collectives = _by_name(optimizer)
    rank, ranks = (collectives.group.rank, collectives.group.size) if collectives else (0, 1)
    target = state.Target(model, optimizers)
    found: dict[str, Any] = {}

    def read() -> str:
        with file.opened(path, target.size) as saved:
            found["state"] = saved.state_of(rank, ranks)
            found["apply"] = target.check(found["state"])
            return saved.digest

    if len(set(_together(collectives, "checkpoint.load", read))) > 1:
        raise DataError(f"cannot load {os.fspath(path)}: the ranks see different files there")
    _warn(path, target.warnings)
    found["apply"]()
    extra: dict[str, Any] = found["state"]["extra"]
    return extra


def _by_name(given: Any) -> tuple[dict[str, AnyOptimizer], Collectives | None]:
    """A lone optimizer is the first of a list. Also what joins the ranks, if any is a DistOpt."""
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        given = dict(enumerate(listed))
    optimizers = {str(name): each for name, each in given.items()}
    for each in optimizers.values():
        if not isinstance(each, AnyOptimizer):
            raise ArgumentError(f"checkpoint: expected an optimizer, not {type(each).__name__}")
    joined = [e.communicator.collectives for e in optimizers.values() if isinstance(e, DistOpt)]
    if any(each.job is not joined[0].job for each in joined):
        raise ArgumentError(
            "checkpoint: the DistOpts belong to different jobs; save each by itself"
        )
    return optimizers, next(iter(joined), None)


def _warn(path: Path, messages: list[str]) -> None:
    for message in messages:
        warnings.warn(f"{os.fspath(path)}: {message}", RuntimeWarning, stacklevel=3)


def _together(collectives: Collectives | None, topic: str, work: Callable[[], T]) -> list[T]:
    """Every rank's result. One rank's error is raised on all, and the job can go on."""
    if collectives is None:
        return [work()]
    group = collectives.group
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
