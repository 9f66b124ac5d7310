"""The ranks save and load together: one rank's error is raised on all, and the job can go on."""

import os
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from singa._portable.tree import Arrays, Snapshot, arrays_in
from singa.checkpoint import contents, file
from singa.dist.collectives import Collectives
from singa.dist.step.strategy import Strategy
from singa.errors import ArgumentError, DataError, DivergenceError
from singa.opt import DistOpt, Optimizer

T = TypeVar("T")

Stages = Generator[Callable[[], Any], list[Any], None]
"""Gives work that needs no other rank, and so suits any thread. It is sent all ranks' results."""

_ERRORS = {each.__name__: each for each in (ArgumentError, DataError, DivergenceError, OSError)}


class Ranks:
    """Those of the optimizers' job, or this process alone if none is a DistOpt."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, Mapping):  # A lone optimizer is the first of a list.
            listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
            given = dict(enumerate(listed))
        self.optimizers = {str(name): each for name, each in given.items()}
        for each in self.optimizers.values():
            if not isinstance(each, Optimizer | DistOpt):
                raise ArgumentError(f"checkpoint: expected an optimizer, not {type(each).__name__}")
        self.distributed = [each for each in self.optimizers.values() if isinstance(each, DistOpt)]
        joined = [each.communicator.collectives for each in self.distributed]
        if any(each.job is not joined[0].job for each in joined):
            raise ArgumentError(
                "checkpoint: the DistOpts belong to different jobs; save each by itself"
            )
        self.rank, self.size = (joined[0].group.rank, joined[0].group.size) if joined else (0, 1)
        self.collectives: Collectives | None = joined[0] if self.size > 1 else None
        self._modes = {
            name: _mode_of(each._strategy)
            for name, each in self.optimizers.items()
            if isinstance(each, DistOpt)
        }
        self.staleness = max((each._strategy.staleness for each in self.distributed), default=0)
        self._twins = list(range(self.size))
        """For each rank, the first of those on its host, if a strategy keeps these alike."""
        if any(each._strategy.keeps_local_ranks_alike for each in self.distributed):
            self._twins = list(map(joined[0].job.hosts.index, joined[0].job.hosts))

    def together(self, topic: str, work: Callable[[], T]) -> list[T]:
        """Every rank's result."""
        if self.collectives is None:
            return [work()]
        gather = partial(self.collectives.group.gather, f"{topic}, which all ranks must call")
        try:
            result = work()
        except tuple(_ERRORS.values()) as error:
            kind = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
            gather([kind, f"on rank {self.rank}: {error}"])
            raise
        outcomes = gather([None, result])
        for kind, message in outcomes:
            if kind:
                raise _ERRORS[kind](message)
        return [each for _, each in outcomes]

    def load(self, path: Path, model: object, owners: Mapping[str, Any]) -> dict[str, Any]:
        target, found = contents.Target(model, self.optimizers, owners), dict[str, Any]()
        switched: list[str] = []

        def read() -> str:
            with file.opened(path, target.size) as saved:
                switched.extend(saved.other_modes(self._modes))
                found.update(saved.state_of(self.rank, self._twins, bool(switched)))
                found["apply"] = target.check(found)
                return saved.digest

        if len(set(self.together("checkpoint.load", read))) > 1:
            raise DataError(f"cannot load {path}: the ranks see different files there")
        _warn(path, target.warnings)
        for name, each in self.optimizers.items():
            if isinstance(each, DistOpt) and name in switched:
                each._strategy.restart()
        found["apply"]()
        return dict(found["extra"])

    def saving(
        self,
        path: Path,
        model: object,
        extra: Mapping[str, Any],
        keep: int,
        streams: bool,
        refuses_nan: bool = False,
    ) -> Stages:
        """The state is that of the first stage's start. Rank 0 writes it last, in one step.

        With `streams`, rank 0 holds one array of the others' at a time, but all the work must be
        done in the thread that trains.
        """
        source, snapshot = contents.Source(model, self.optimizers), Snapshot()
        twin = {} if self._twins[self.rank] == self.rank else {"twin": self._twins[self.rank]}
        place = {"modes": self._modes, **twin}
        self.together("checkpoint.save", lambda: snapshot.take(source.capture(extra) | place))
        _warn(path, source.warnings)
        trees = yield partial(_without_nan, snapshot) if refuses_nan else snapshot.finish
        own, shards = snapshot.arrays, list[str | None]()
        if any(is_shard for tree in trees[1:] for *_, is_shard in arrays_in(tree)):
            held = {key: own[key] for key, *_, is_shard in arrays_in(trees[self.rank]) if is_shard}
            shards = yield lambda: file.write_shards(path, held) if held and self.rank else None
        stream = self._arrays(trees, own)
        arrays = stream if streams else [each for each in stream if self.rank == 0]

        def write() -> None:
            try:
                if self.rank == 0:
                    file.write(path, trees, arrays, shards, keep)
            finally:
                for _ in stream:  # The ranks pass their arrays on even if nobody can write them.
                    pass

        yield write

    def finish(self, stages: Stages, work: Callable[[], Any] | None) -> None:
        while work is not None:
            work = self.advance(stages, work)

    def advance(self, stages: Stages, work: Callable[[], Any]) -> Callable[[], Any] | None:
        """Get this stage's result, and return the next one's work, if there is any."""
        try:
            return stages.send(self.together("checkpoint.save", work))
        except StopIteration:
            return None

    def _arrays(self, trees: list[Any], own: Arrays) -> Iterator[tuple[str, NDArray[Any]]]:
        """Rank 0's, and then one at a time those that only later ranks have, but no shards."""
        seen = set()
        for rank, tree in enumerate(trees):
            for key, dtype, shape, is_shard in arrays_in(tree):
                if key in seen or (is_shard and rank):
                    continue
                seen.add(key)
                if rank and self.collectives:
                    array = own[key] if rank == self.rank else np.empty(shape, dtype)
                    self.collectives.broadcast_array(array, rank, "checkpoint.save")
                    yield key, array
                elif key in own:
                    yield key, own[key]


def _mode_of(strategy: Strategy) -> list[Any]:
    """What decides how the ranks' states differ."""
    return [type(strategy).__name__, strategy.threshold if strategy.shards_state else None]


def _without_nan(snapshot: Snapshot) -> Any:
    tree = snapshot.finish()
    for path, entry in dict(tree["dict"])["model"]["dict"]:
        if any(np.isnan(snapshot.arrays[key].max(initial=0)) for key, *_ in arrays_in(entry)):
            raise DivergenceError(f"{path} has NaN in it, so the last checkpoint was not replaced")
    return tree


def _warn(path: Path, messages: list[str]) -> None:
    for message in messages:
        warnings.warn(f"{os.fspath(path)}: {message}", RuntimeWarning, stacklevel=4)
