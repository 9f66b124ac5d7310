"""Data-parallel training, as a wrapper around any optimizer."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from singa import dist, state
from singa._core.storage import recording
from singa._runtime.weak import WeakIdDict
from singa.autograd import engine
from singa.dist import uneven
from singa.dist.advice import Statistics, Waiting
from singa.dist.collectives import fingerprint
from singa.dist.communicator import AnyTensor, Communicator
from singa.dist.control.group import Group
from singa.dist.control.history import naming
from singa.dist.launch import launcher
from singa.dist.launch.rendezvous import NcclIdHolder
from singa.dist.step.accumulation import Accumulation
from singa.dist.step.buckets import DEFAULT_THRESHOLD
from singa.dist.step.replicas import Replicas
from singa.dist.step.scheduler import Differentiate, Scheduler
from singa.dist.step.strategy import Strategy, Updater
from singa.dist.step.summed import sums
from singa.errors import ArgumentError
from singa.layer import replication
from singa.layer.discovery import held_states
from singa.opt.attributes import Checked, programs_names
from singa.opt.base import Optimizer, Pairs, check_pair
from singa.opt.joining import members_of
from singa.opt.overrides import wrap_overrides
from singa.opt.schedules import DecayScheduler
from singa.opt.sgd import SGD
from singa.profiling import timing
from singa.tensor import Tensor, float16, float32, int32

_STRATEGIES = "Dense", "Half", "Sparse", "Partial", "Sharded", "PowerSGD", "DiLoCo"
_given_strategies: WeakIdDict[Strategy, None] = WeakIdDict()


def _begin_pass(parameters: Sequence[Tensor]) -> None:
    Group.step += 1
    sums.begin_pass(parameters)


engine.pass_listeners.append(_begin_pass)
engine.gradient_listeners.append(sums.note_gradient)


class DistOpt(Checked):
    """Every rank applies the mean of all ranks' gradients, or what `strategy` makes of them.

    The ranks are those of the launcher, or with `nccl_id` the `world_size` processes that
    were given it. `gpu_num` and `gpu_per_node` are the classic names of `local_rank` and
    `world_size`. With `sync_params`, all adopt rank 0's value of a parameter at its first update.

    The wrapped optimizer's settings and counters, such as `lr`, can be read and assigned here.
    """

    opt: Optimizer
    communicator: Communicator
    world_size: int
    global_rank: int
    rank_in_global: int
    local_rank: int
    rank_in_local: int
    replicas: Replicas
    scheduler: Scheduler

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_overrides(cls)

    def __init__(
        self,
        opt: Optimizer | None = None,
        nccl_id: NcclIdHolder | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        buffSize: int = 4194304,
        *,
        gpu_num: int | None = None,
        gpu_per_node: int | None = None,
        sync_params: bool = True,
        strategy: Strategy | str = "dense",
    ) -> None:
        self.opt = SGD() if opt is None else opt
        if not isinstance(self.opt, Optimizer):
            raise ArgumentError(f"DistOpt wraps an opt.Optimizer, not {type(opt).__name__}")
        self._strategy = _strategy_of(strategy)
        if self._strategy.shards_state:  # So that loading a checkpoint reads only this rank's.
            self.opt._sharded = True
        rank = _either(local_rank=local_rank, gpu_num=gpu_num)
        size = _either(world_size=world_size, gpu_per_node=gpu_per_node)
        if nccl_id is not None:
            self.communicator = Communicator(rank, size, nccl_id, buffSize)
        elif size in (None, 1) or launcher.started_several():
            self.communicator = Communicator(buffSize)
        else:
            raise ArgumentError(f"DistOpt: a world of {size} needs an nccl_id, or mpiexec")
        self.world_size = self.communicator.world_size
        self.global_rank = self.rank_in_global = self.communicator.global_rank
        self.local_rank = self.rank_in_local = self.communicator.local_rank
        if world_size not in (None, self.world_size):
            warnings.warn(
                f"DistOpt: world_size={world_size} has no effect without an nccl_id;"
                f" the launcher started {self.world_size} ranks",
                RuntimeWarning,
                stacklevel=2,
            )
        self._collectives = self.communicator.collectives
        self.replicas = Replicas(self._collectives, sync_params, replication)
        self.scheduler = Scheduler(self._collectives, self.replicas)
        self.scheduler.consistency.watches_parameters = sync_params
        self._accumulation = Accumulation()
        given = self._strategy  # It takes over what SINGA's method for it has saved.
        self._residuals = given.residuals if type(given) is dist.Sparse else state.PerParameter()
        self._partial = given if type(given) is dist.Partial else dist.Partial()
        self._agreed_pass: int | None = None
        self._updated: set[int] = set()
        self._latest_mode = type(self._strategy).__name__
        self._waiting = Waiting(self._collectives)
        _given_strategies[given] = None

    def _is_forwarded(self, name: str) -> bool:
        """Not the optimizer's methods, which would update without an exchange."""
        inner = vars(self).get("opt")
        if inner is None or name[0] == "_" or not hasattr(inner, name):
            return False
        value = getattr(inner, name)
        return isinstance(value, DecayScheduler) or not callable(value)

    def _set_elsewhere(self, name: str, value: Any) -> bool:
        if forwarded := self._is_forwarded(name):
            setattr(self.opt, name, value)
        elif name == "strategy":  # Programs have attributes of their own by this name.
            message = "assigning to strategy does not affect training; pass it to DistOpt"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return forwarded

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in programs_names(type(self)) and self._is_forwarded(name):
                return getattr(self.opt, name)
            if name == "strategy" and name not in programs_names(type(self)):
                return self._strategy
            return object.__getattribute__(self, name)  # For its error.

    def register(self, param_group: object, config: Mapping[str, Any]) -> None:
        self.opt.register(param_group, config)

    def set_clip_norm(self, limit: float | None) -> None:
        """The wrapped optimizer's. It clips the ranks' mean gradient."""
        self.opt.set_clip_norm(limit)

    # Training steps. In backward order, a gradient of more than `threshold` elements is a bucket by
    # itself, and smaller ones collect until they exceed it.

    def __call__(self, loss: Tensor, retain_graph: bool = False) -> None:
        self.backward_and_update(loss, retain_graph=retain_graph)

    def backward_and_update(
        self, loss: Tensor, threshold: float | None = None, retain_graph: bool = False
    ) -> None:
        """A step of the strategy."""
        self._train("backward_and_update", None, loss, threshold, retain_graph)

    def backward_and_update_half(
        self,
        loss: Tensor,
        threshold: float | None = None,
        clipping: bool = False,
        clip_Value: float = 100,
    ) -> None:
        """A step of `dist.Half`."""

        def half() -> Strategy:
            if clipping and not (isinstance(clip_Value, Real) and clip_Value > 0):
                raise ArgumentError(f"clip_Value must be a positive number, not {clip_Value!r}")
            return dist.Half(clip_Value if clipping else None)

        self._train("backward_and_update_half", half, loss, threshold)

    def backward_and_partial_update(
        self, loss: Tensor, threshold: float | None = DEFAULT_THRESHOLD
    ) -> None:
        """A step of `dist.Partial`."""
        self._train("backward_and_partial_update", lambda: self._partial, loss, threshold)

    def backward_and_sparse_update(
        self,
        loss: Tensor,
        threshold: float | None = DEFAULT_THRESHOLD,
        spars: float = 0.05,
        topK: bool = False,
        corr: bool = True,
    ) -> None:
        """A step of `dist.Sparse`. The residuals last from call to call."""

        def sparse() -> Strategy:
            strategy = dist.Sparse(spars, topK, corr)
            strategy.residuals = self._residuals
            return strategy

        self._train("backward_and_sparse_update", sparse, loss, threshold)

    backward_and_spars_update = backward_and_sparse_update

    def _require_dense(self) -> None:
        if type(self._strategy) is not dist.Dense:
            kind = type(self._strategy).__name__
            raise ArgumentError(f"only backward_and_update runs this DistOpt's strategy, {kind}")

    def _train(
        self,
        what: str,
        other: Callable[[], Strategy] | None,
        loss: Tensor,
        threshold: float | None,
        retain_graph: bool = False,
    ) -> None:
        with self._collectives.checking(what):
            if other:
                self._require_dense()
            strategy = other() if other else self._strategy
            self._latest_mode = type(strategy).__name__
            if threshold is not None and not (isinstance(threshold, Real) and threshold >= 0):
                raise ArgumentError(f"threshold must be a number of elements, not {threshold!r}")
            if self.communicator.job.uneven:
                _require_joinable(strategy)
            self._accumulation.weight_with_next()
            backward = self.opt._backward_pass(loss)
        parameters: Sequence[Tensor] = backward.parameters
        differentiate: Differentiate = partial(backward.run, None, retain_graph=retain_graph)
        self._note_step()
        if self._accumulation.deferring:
            with timing.phase("backward"):
                self._accumulation.add(parameters, differentiate)
            return
        if self.accumulating:
            share = self._share_of_a_batch()
            parameters, differentiate = self._accumulation.ending_with(
                parameters, differentiate, share
            )
        opt, updated = self.opt, False

        def update_all(pairs: Pairs, scale: float, *norm: Any) -> None:
            nonlocal updated
            opt.update_all(pairs, scale, *norm)
            updated = True

        skip = opt._note_skip if opt._skips_nonfinite else None
        all_at_once = bool(opt._whole_step_setting())
        updater = Updater(update_all, opt.shard, all_at_once, opt.shared_settings, skip)
        opt.names_of(parameters)  # So that names do not depend on the buckets.
        try:
            with timing.phase("backward"):
                self.scheduler.step(strategy, parameters, differentiate, updater, threshold)
        except BaseException:
            opt.half_applied |= updated
            raise
        if opt._skipping:
            self.scheduler.discard_buckets()
        opt._end_step(self.step)

    def _note_step(self) -> None:
        members_of(self.communicator.job).note_step(self)
        self._waiting.note_step()

    def _share_of_a_batch(self) -> float:
        """The factor on this rank's sum that makes the ranks' mean that of all their batches."""
        own = self._accumulation.weight_with_next()
        if own is None:
            return 1 / (self._accumulation.batches + 1)
        if recorded := recording():
            recorded.fall_back("its batches have weights")
        said = self._collectives.propose("a step of batches with weights", value=own).values()
        weights = [each for each in said if each is not None]
        if not any(weights):
            self._accumulation.clear()
            raise ArgumentError("accumulate: all the batches of this step have a weight of 0")
        return len(weights) / math.fsum(weights)

    def update(self, param: Tensor, grad: Tensor) -> None:
        """Update with the mean gradient, summing `grad` first unless the program has."""
        check_pair(param, grad)
        self._require_dense()
        if self.accumulating:
            raise ArgumentError(
                "update sees one gradient at a time, so it cannot serve accumulate();"
                " use backward_and_update"
            )
        if not self.opt._takes_alone(param, "update"):
            return
        self._note_step()
        self._agree_on_updates(param)
        gradient = grad.data
        if summing := not sums.is_summed(param, gradient, self._collectives.group):
            gradient, is_half = gradient.AsType(float32), grad.dtype == float16
            what = f"update, for parameter {self.replicas.number(param)},"
            self._collectives.sum([gradient], what, half=is_half)
        scale = 1 / self._collectives.contributors
        if summing and param.dtype == float16:  # It may hold the mean and not the sum.
            gradient *= scale
            scale = 1
        self.replicas.adopt([param])
        gradient.storage.settle()
        with timing.operation("update"):
            self.opt.update_all([(param, gradient)], scale)

    def _agree_on_updates(self, parameter: Tensor) -> None:
        """Once for each round of updates. The program's own sums could tell only the shapes."""
        if self._agreed_pass != sums.current.serial or id(parameter) in self._updated:
            chosen = sums.current.parameters_with(parameter)
            if self.opt._chosen is not None:
                chosen = [each for each in chosen if each in self.opt._chosen]
            numbers = list(map(self.replicas.number, chosen))
            topic = f"updates of {len(numbers)} parameters, #{fingerprint(numbers)}"
            self.scheduler.agree(topic, self.opt.shared_settings, chosen)
            self._agreed_pass, self._updated = sums.current.serial, set()
        self._updated.add(id(parameter))

    def step(self) -> None:
        self.opt.step()

    @contextmanager
    def accumulate(self, enabled: bool = True, weight: float | None = None) -> Iterator[None]:
        """Within it, the `backward_and_*` methods only keep this rank's gradients.

        The next call outside takes one step, in its own mode, with the mean of those and its own.
        With a `weight` for every batch, such as its size, that is the weighted mean over all ranks.
        """
        with self._collectives.checking("accumulate"):
            if weight is not None and not (isinstance(weight, Real) and 0 <= weight < math.inf):
                raise ArgumentError(f"weight must be a number, 0 or more, not {weight!r}")
        accumulation = self._accumulation
        before = accumulation.deferring, accumulation.weight
        accumulation.deferring = bool(enabled)
        accumulation.weight = None if weight is None else float(weight)
        try:
            yield
        finally:
            accumulation.deferring, accumulation.weight = before

    @property
    def accumulating(self) -> bool:
        """Whether the next batch is one of several in its step, or has a weight."""
        kept = self._accumulation
        return kept.deferring or kept.batches > 0 or kept.weight is not None

    @contextmanager
    def join(self) -> Iterator[None]:
        """Around a training loop in which the ranks have different numbers of batches.

        A step applies the mean of the ranks that still have one. At the end, all take the
        parameters and the optimizers' state of the rank that went on longest.
        """
        job = self.communicator.job
        members = members_of(job)
        _require_joinable(self._strategy)
        if self in members.joining:
            raise ArgumentError("join() cannot be nested")
        members.joining.append(self)
        try:
            if job.uneven:  # The outer block serves all the job's optimizers.
                yield
                return
            members.before.clear()
            job.uneven = True
            try:
                yield
                waited = uneven.stand_in(job, self._collectives.stats)
            finally:
                job.uneven = False
        finally:
            members.joining.remove(self)
        batches = sum(each._accumulation.batches for each in {self, *members.stepped()})
        said = job.group.gather("the end of join()", [waited, batches])
        stood_in = [waited for waited, _ in said]
        if any(stood_in):
            members.follow(stood_in.index(False), job.group)
        if holders := [rank for rank, (_, batches) in enumerate(said) if batches]:
            raise ArgumentError(
                f"join() ended with accumulated batches on {naming(holders)}."
                " Train on each rank's last batch outside accumulate()."
            )

    def average(self, model: object) -> None:
        """Give every rank the mean of the model's parameters and running statistics."""
        with self._collectives.checking("average"):
            tensors = [each.data for each in held_states(model).values() if each.dtype != int32]
            if not tensors:
                raise ArgumentError(f"the {type(model).__name__} holds no parameters")
            totals = [each.AsType(float32) for each in tensors]
            self._collectives.sum(totals, "average")
        for own, total in zip(tensors, totals, strict=True):
            total /= self._collectives.contributors
            own.CopyData(total)

    def declare_state(self) -> dict[str, state.Kind]:
        shared = dict.fromkeys(("opt", "_strategy", "_partial", "_unapplied"), state.Shared())
        return {**shared, "_residuals": state.PerRank(), "_reports": state.UNSAVED}

    @property
    def _reports(self) -> int:
        return self.scheduler.consistency.steps

    @_reports.setter
    def _reports(self, count: int) -> None:
        self.scheduler.consistency.steps = count

    @property
    def _unapplied(self) -> None:
        """A checkpoint has no room for accumulated batches, and loading one drops them."""
        self._accumulation.require_none("checkpoint.save")

    @_unapplied.setter
    def _unapplied(self, _: None) -> None:
        self._accumulation.clear()

    def get_states(self) -> dict[str, Any]:
        return self.opt.get_states()

    def set_states(self, states: Mapping[str, Any]) -> None:
        self.opt.set_states(states)

    def stats(self) -> Statistics:
        """This rank's traffic and waiting since this object was made, and `.advice` on them."""
        self.wait()
        return self._waiting.statistics(self._latest_mode)

    # Collectives. They sum in place, and may return before they have finished.

    def all_reduce(self, tensor: AnyTensor) -> None:
        self.communicator.synch(tensor)

    def fused_all_reduce(self, tensor: Iterable[AnyTensor], send: bool = True) -> None:
        self.communicator.fusedSynch(tensor, send)

    def all_reduce_half(self, tensor: AnyTensor) -> None:
        self.communicator.synchHalf(tensor)

    def fused_all_reduce_half(self, tensor: Iterable[AnyTensor], send: bool = True) -> None:
        self.communicator.fusedSynchHalf(tensor, send)

    def sparsification(
        self, tensor: AnyTensor, accumulation: AnyTensor | None, spars: float, topK: bool
    ) -> None:
        self.communicator.sparsification(tensor, accumulation, spars, topK)

    def fused_sparsification(
        self, tensor: Iterable[AnyTensor], accumulation: AnyTensor | None, spars: float, topK: bool
    ) -> None:
        self.communicator.fusedSparsification(tensor, accumulation, spars, topK)

    def wait(self) -> None:
        self.communicator.wait()


def _strategy_of(given: object) -> Strategy:
    names = {name.lower(): name for name in _STRATEGIES}
    strategy = getattr(dist, names[given])() if isinstance(given, str) and given in names else given
    if not isinstance(strategy, Strategy):
        raise ArgumentError(
            "DistOpt: strategy must be an object of a subclass of dist.Strategy, or one of"
            f" {', '.join(map(repr, names))}; not {given!r}"
        )
    if state.declared(strategy) and strategy in _given_strategies:
        raise ArgumentError(
            f"DistOpt: this {type(strategy).__name__} holds the state of another DistOpt;"
            " make one for each"
        )
    return strategy


def _require_joinable(strategy: Strategy) -> None:
    if not strategy.joinable:
        raise ArgumentError(
            f"the strategy {type(strategy).__name__} cannot be used within join(). Give all ranks"
            " the same number of batches, as datasets.Loader does."
        )


def _either(**names: int | None) -> int | None:
    """The value of an argument that has two names."""
    values = {value for value in names.values() if value is not None}
    if len(values) > 1:
        raise ArgumentError(f"DistOpt: {' and '.join(names)} name one argument, but they differ")
    return values.pop() if values else None
