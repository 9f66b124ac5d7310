"""What all optimizers share: the step."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from singa import state
from singa._core.storage import recording
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine, from_array
from singa.autograd.engine import BackwardPass
from singa.backend.array import ArrayBackend
from singa.errors import ArgumentError
from singa.opt.attributes import programs_names
from singa.opt.declaration import Declaration
from singa.opt.overrides import wrap_overrides
from singa.opt.parameters import Parameters
from singa.opt.schedules import Setting
from singa.opt.state import State
from singa.profiling import timing
from singa.tensor import Tensor, float32, from_raw_tensor, int32
from singa.tensor.base import follow_first

Pairs = Sequence[tuple[Tensor, Raw]]
"""Parameters, each with its gradient."""
Norms = Mapping[ArrayBackend, Raw]

_KEPT_ELSEWHERE = {
    "clip_norm": "_norm_limit",
    "params": "_chosen",
    "skip_nonfinite": "_skips_nonfinite",
    "skipped_steps": "_skipped.total",
    "sharded": "_sharded",
}


class Optimizer(Declaration):
    """Subclasses override `apply`. `default_config` is read at every update."""

    dtype: int
    # Class-level defaults, since subclasses may call `__init__` late or never.
    _chosen: Parameters | None = None
    _skipping = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_overrides(cls)

    def __init__(
        self,
        lr: Setting | Mapping[str, Any] | None = None,
        dtype: int = float32,
        *,
        config: Mapping[str, Any] | None = None,
        clip_norm: float | None = None,
        params: object = None,
        skip_nonfinite: bool = False,
    ) -> None:
        State.__init__(self)
        self.dtype = dtype
        settings = lr if config is None else config
        if isinstance(settings, Mapping):  # Classic subclasses pass all their settings.
            self.default_config.update(settings)
        if not isinstance(settings, Mapping) or (lr is not None and config is not None):
            self.lr = settings if lr is None else lr
        if clip_norm is not None:
            Optimizer.set_clip_norm(self, clip_norm)
        if params is not None:
            self._choose(params)
        if skip_nonfinite:
            self._skips_nonfinite = True

    # These are no properties, since subclasses have attributes of their own by such names.

    def _set_elsewhere(self, name: str, value: Any) -> bool:
        if name == "clip_norm":
            self.set_clip_norm(value)
        elif name == "params":
            self._choose(value)
        elif name == "skip_nonfinite":
            self._skips_nonfinite = bool(value)
        elif name == "sharded":
            self._sharded = bool(value)
        elif name == "skipped_steps":
            self._skipped.restore(operator.index(value))
        return name in _KEPT_ELSEWHERE

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in _KEPT_ELSEWHERE:
                value = operator.attrgetter(_KEPT_ELSEWHERE[name])(self)
                in_use = self._skips_nonfinite if name == "skipped_steps" else value
                if in_use or name not in programs_names(type(self)):
                    return value
            return object.__getattribute__(self, name)  # For its error.

    def _choose(self, params: object) -> None:
        what = f"{type(self).__name__}: params"
        self._chosen = None if params is None else Parameters(params, what)

    def declare_state(self) -> dict[str, state.Kind]:
        """A subclass may keep state that neither this nor its `get_states` mentions."""
        others = (n for n in vars(self) if not (n in self.state_names or is_bookkeeping(n)))
        return dict.fromkeys(others, state.Undeclared())

    @property
    def _steps_taken(self) -> int:
        return self.iter

    @_steps_taken.setter
    def _steps_taken(self, steps: int) -> None:
        while (earlier := self.iter) < steps:
            self.step()  # A subclass refreshes its schedules there.
            self.iter = max(self.iter, earlier + 1)

    def device_check(self, *inputs: Tensor) -> None:
        """Move the others, in place, to the first one's device."""
        follow_first(inputs)

    # Training.

    def __call__(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Differentiate the loss, update the parameters, and count the step."""
        self.call(loss, retain_graph=True) if retain_graph else self.call(loss)
        self._end_step(self.step)

    def backward_and_update(self, loss: Tensor, retain_graph: bool = False) -> None:
        self(loss, retain_graph=True) if retain_graph else self(loss)

    def call(self, loss: Tensor, retain_graph: bool = False) -> None:
        with timing.phase("backward"):
            pairs = list(self._backward_pass(loss).run(retain_graph=retain_graph))
            with timing.operation("update"):
                self.update_all(pairs)
        if self._skipping:
            self._skipped.report(type(self).__name__, self.iter)

    def _backward_pass(self, loss: Tensor) -> BackwardPass:
        if self._chosen is None:
            return BackwardPass(loss)
        backward = BackwardPass(loss, only=self._chosen)
        if not backward.parameters:
            raise ArgumentError(
                f"the loss depends on none of the params of this {type(self).__name__}."
                " Are they frozen, detached, or those of another model?"
            )
        return backward

    def _end_step(self, step: Callable[[], None]) -> None:
        """A subclass's own `step` must not count one that was skipped either."""
        Optimizer.step(self) if self._skipping else step()

    def step(self) -> None:
        """Count the step, unless it was skipped."""
        if self._skipping:
            self._skipping = False
            self._skipped.report(type(self).__name__, self.iter)
        elif recorded := recording():
            before = self.iter, self._lr_until_next_step
            recorded.on_host(self._count_step, undo=lambda: self._go_to(*before))
        else:
            self._count_step()

    def _count_step(self) -> None:
        self._take_writes()
        self._go_to(self.iter + 1)

    def _go_to(self, step: int, lr_until_next_step: float | None = None) -> None:
        super()._go_to(step, lr_until_next_step)
        own = vars(self)
        own.pop("half_applied", None)
        own.pop("_skipping", None)
        own.pop("_restored", None)
        if self._chosen is not None:
            self._chosen.end_step()

    def update(self, param: Tensor, grad: Tensor) -> None:
        check_pair(param, grad)
        if self._takes_alone(param, "update"):
            self.apply(self.name_of(param), param, grad)

    def _takes_alone(self, parameter: Tensor, what: str) -> bool:
        """Whether to update a parameter that comes by itself."""
        if self._updating:  # `update_all` has seen the whole step.
            return True
        if setting := self._whole_step_setting():
            raise ArgumentError(
                f"{what} sees one gradient at a time, so it cannot serve {setting};"
                " use backward_and_update"
            )
        return self._chosen is None or parameter in self._chosen

    def _whole_step_setting(self) -> str | None:
        """The setting, if any, that needs all of a step's gradients at once."""
        if self._clips and self._norm_limit is not None:
            return "clip_norm"
        return "skip_nonfinite" if self._skips_nonfinite else None

    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no apply")

    def shard(self, parameter: Tensor, start: int, stop: int) -> Tensor:
        """These elements of the parameter's memory, for `update_all`. It keeps only their state."""
        raise ArgumentError(
            f"{type(self).__name__} takes its steps in Python of its own, so its state cannot be"
            " sharded; use a built-in optimizer"
        )

    def update_all(self, pairs: Pairs, grad_scale: float = 1.0, norm: Raw | None = None) -> None:
        """Update each parameter with its gradient times `grad_scale`; the gradients stay.

        `clip_norm` and `skip_nonfinite` look at the norm of these, so give it all of a step's,
        or their `norm` before scaling, as a (1,) tensor.
        """
        if self._chosen is not None:
            pairs = [pair for pair in pairs if self._whole_of(pair[0]) in self._chosen]
        norms = _norms(pairs, norm) if self._whole_step_setting() else {}
        if self._skips_nonfinite:
            if recorded := recording():
                recorded.fall_back("its optimizer has skip_nonfinite, which the host decides")
            self._note_skip(
                not all(math.isfinite(each.to_array().item()) for each in norms.values())
            )
            if self._skipping:
                return
            norms = {} if self._norm_limit is None else norms
        self._changing(self._apply_all, pairs, grad_scale, norms)

    def _whole_of(self, parameter: Tensor) -> Tensor:
        """The parameter that a shard is a part of."""
        return parameter

    def _changing(self, change: Callable[..., None], *arguments: Any) -> None:
        own, outer = vars(self), self._updating
        own["_updating"] = True
        try:
            change(*arguments)
        except BaseException:
            self.half_applied = True
            raise
        finally:
            own["_updating"] = outer
            if self._orphans:
                self._drop_state()

    def _apply_all(self, pairs: Pairs, grad_scale: float, norms: Norms) -> None:
        scales = self._clipping_scales(norms, grad_scale)
        for parameter, gradient in pairs:
            if scales and gradient.size:
                gradient = combine("multiply", gradient, scales[gradient.backend])
            elif grad_scale != 1:
                gradient = combine("multiply", gradient, grad_scale)
            if gradient.dtype != parameter.dtype:
                gradient = gradient.AsType(parameter.dtype)
            self.update(parameter, from_raw_tensor(gradient))

    def _note_skip(self, skipped: bool = True) -> None:
        self._skipping = skipped
        self._skipped.note(skipped)

    def _clipping_scales(self, norms: Norms, grad_scale: float) -> dict[ArrayBackend, Raw]:
        limit = self._norm_limit
        return {
            backend: backend.updates.clipping_scale(norm, grad_scale, limit)
            for backend, norm in norms.items()
            if limit is not None
        }


def is_bookkeeping(attribute: str) -> bool:
    """Whether every optimizer has it, so that it is no state of a subclass's own."""
    return attribute in _bookkeeping()


@cache
def _bookkeeping() -> set[str]:
    return set(dir(Optimizer(0)))


def _norms(pairs: Pairs, norm: Raw | None) -> Norms:
    """The norm of all the gradients, on each device that has a part."""
    held: dict[ArrayBackend, list[Raw]] = {} if norm is None else {norm.backend: []}
    for parameter, gradient in pairs:
        held.setdefault(parameter.data.backend, [])
        held.setdefault(gradient.backend, []).append(gradient)
    norms = {backend: backend.updates.norm(each) for backend, each in held.items() if norm is None}
    norms = norms if norm is None else {norm.backend: norm}
    if len(held) < 2:
        return norms
    total = math.hypot(*(each.to_array().item() for each in norms.values()))
    return {backend: from_array([total], backend.device, float32) for backend in held}


def check_pair(parameter: Tensor, gradient: Tensor) -> None:
    for each in parameter, gradient:
        if not isinstance(each, Tensor):
            raise ArgumentError(f"update: expected a Tensor, not {type(each).__name__}")
    if parameter.shape != gradient.shape:
        raise ArgumentError(
            f"update: the parameter has shape {parameter.shape} but its gradient {gradient.shape}"
        )
    check_float(parameter)


def check_float(parameter: Tensor) -> None:
    if parameter.dtype == int32:
        raise ArgumentError(f"update: the parameter {parameter.name} is int32, not a float")
