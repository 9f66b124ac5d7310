"""What all optimizers share."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from singa import _profiling
from singa._core.storage import recording
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine, from_array
from singa._weak import WeakIdDict
from singa.autograd.engine import BackwardPass
from singa.backend.array import ArrayBackend
from singa.device import create_cpu_device
from singa.errors import ArgumentError
from singa.layer.base import Layer
from singa.opt.attributes import Checked, is_built_in, programs_names
from singa.opt.overrides import keep_unrecorded
from singa.opt.parameters import Parameters, flattened
from singa.opt.schedules import DecayScheduler, Scheduled, Setting, value_at
from singa.opt.skipping import Skips
from singa.tensor import Tensor, float32, from_numpy, from_raw_tensor, int32, to_numpy
from singa.tensor.base import follow_first

Pairs = Sequence[tuple[Tensor, Raw]]
"""Parameters, each with its gradient."""
Norms = Mapping[ArrayBackend, Raw]

_NUMBERS = float, int, bool
_BUILT_IN_STATES = "moments", "running_average", "history", "m", "v"
_BY_PARAMETER = "names", "last_updated", "_configs"


class Optimizer(Checked):
    """Subclasses override `apply`. `default_config` is read at every update.

    It keeps no parameter alive, and a parameter's entries in the `state_names` go with it.
    """

    lr = Scheduled()
    state_names: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold a tensor for each parameter, by its name."""
    default_config: dict[str, Any]
    dtype: int
    iter: int
    names: WeakIdDict[Tensor, str]
    last_updated: WeakIdDict[Tensor, int]

    # Class-level defaults, since subclasses may call `__init__` late or never.
    skip_nonfinite = False
    """Whether a step is left out if its gradient has an infinity or a NaN."""
    half_applied = False
    """Whether an exception ended the last step after it had begun to change the parameters."""
    _restored: Sequence[Tensor] = ()
    _chosen: Parameters | None = None
    _updating = _clips = _skipping = _states_are_lent = False
    _orphans: tuple[str, ...] = ()
    """The names of parameters that have died, until their states are dropped."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_unrecorded(cls)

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
        self.default_config = {}
        self.dtype = dtype
        self.iter = 0
        self._configs: WeakIdDict[Tensor, dict[str, Any]] = WeakIdDict()
        self.names = WeakIdDict(on_drop=self._drop_state)
        self.last_updated = WeakIdDict()
        self._taken_names: set[str] = set()
        self._copies: dict[str, int] = {}
        self._shown: dict[str, tuple[float, Tensor]] = {}
        self._lr_until_next_step: float | None = None
        settings = lr if config is None else config
        if isinstance(settings, Mapping):  # Classic subclasses pass all their settings.
            self.default_config.update(settings)
        if not isinstance(settings, Mapping) or (lr is not None and config is not None):
            self.lr = settings if lr is None else lr
        self._clips = False
        if clip_norm is not None:
            Optimizer.set_clip_norm(self, clip_norm)
        if params is not None:
            self._choose(params)
        if skip_nonfinite:
            self.skip_nonfinite = True

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {k: dict(v) for k in _BY_PARAMETER if (v := vars(self).get(k))}
        state.pop("_restored", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "names" in state:
            # Copied without its model, it is still good for `get_states`.
            self._restored = list(state["names"])
            self.names = WeakIdDict(state["names"], self._drop_state)
            self.last_updated = WeakIdDict(state.get("last_updated", ()))
            self._configs = WeakIdDict(state["_configs"])

    def _set_elsewhere(self, name: str, value: Any) -> bool:
        """These are no properties, since subclasses have attributes of their own by these names."""
        if name == "clip_norm":
            self.set_clip_norm(value)
        elif name == "params":
            self._choose(value)
        return name in ("clip_norm", "params")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ("clip_norm", "params") and name not in programs_names(type(self)):
                return self._chosen if name == "params" else self._norm_limit
            return object.__getattribute__(self, name)  # For its error.

    def _choose(self, params: object) -> None:
        what = f"{type(self).__name__}: params"
        self._chosen = None if params is None else Parameters(params, what)

    @property
    def _norm_limit(self) -> float | None:
        """Subclasses that clip by themselves have attributes and settings named `clip_norm`."""
        limit: float | None = self.default_config.get("clip_norm") if self._clips else None
        return limit

    def set_clip_norm(self, limit: float | None) -> None:
        """Limit the norm of all of a step's gradients together, which are scaled down to it."""
        settings = vars(self).setdefault("default_config", {})
        if limit is None:
            settings.pop("clip_norm", None)
        elif isinstance(limit, Real) and not isinstance(limit, bool) and 0 < limit < math.inf:
            settings["clip_norm"] = float(limit)
        else:
            raise ArgumentError(
                f"{type(self).__name__}: clip_norm must be a positive number or None, not {limit!r}"
            )
        self._clips = True

    # Subclasses compute with these two on their parameters' device, so the tensors persist.

    @property
    def step_counter(self) -> Tensor:
        return self._show("step_counter", self.iter)

    @step_counter.setter
    def step_counter(self, counter: Tensor) -> None:
        self._take_writes()
        self.iter = int(to_numpy(counter).item())

    @property
    def lr_value(self) -> Tensor:
        return self._show("lr_value", self._common_setting("lr"))

    @lr_value.setter
    def lr_value(self, value: Tensor) -> None:
        self._take_writes()
        self._lr_until_next_step = to_numpy(value).item()

    def _show(self, name: str, value: float) -> Tensor:
        held, tensor = self._shown.get(name) or (None, Tensor((1,), create_cpu_device()))
        if held != value:
            self._shown[name] = value, tensor.set_value(value)
        return tensor

    def _take_writes(self) -> None:
        """Programs write into them too. Getting one does not look, which would wait for a GPU."""
        for name, (held, tensor) in self._shown.items():
            if (value := to_numpy(tensor).item()) != np.float32(held):
                self._shown[name] = value, tensor
                if name == "step_counter":
                    self.iter = int(value)
                else:
                    self._lr_until_next_step = value

    def setting(self, name: str, parameter: Tensor | None = None) -> float:
        """Its value at this step. Schedules run on the host, so a GPU is not waited for."""
        if self._shown:
            self._take_writes()
        if parameter is not None and name in self._configs.by_id.get(id(parameter), ()):
            return value_at(self.iter, name, self._configs[parameter][name])
        return self._common_setting(name)

    def _common_setting(self, name: str) -> float:
        if name == "lr" and self._lr_until_next_step is not None:
            return self._lr_until_next_step
        setting = self.default_config[name]
        return float(setting) if type(setting) in _NUMBERS else value_at(self.iter, name, setting)

    def shared_settings(self, parameters: Sequence[Tensor]) -> dict[str, float | str]:
        """What ranks must have in common, for a step to leave their parameters alike."""
        kind = next(filter(is_built_in, type(self).__mro__))  # One rank may use a subclass to log.
        shared: dict[str, float | str] = {"the optimizer": kind.__name__}
        shared["skip_nonfinite"] = bool(self.skip_nonfinite)
        shared |= self._evaluated(self.default_config)
        if self._shown:
            self._take_writes()
        if self._lr_until_next_step is not None:
            shared["lr"] = self._lr_until_next_step
        if configs := self._configs.by_id:
            groups: dict[int, list[int]] = {}
            for position, parameter in enumerate(parameters):
                if id(parameter) in configs:
                    groups.setdefault(id(configs[id(parameter)]), []).append(position)
            for positions in groups.values():
                own = self._evaluated(configs[id(parameters[positions[0]])])
                shared |= {f"{name} of parameters {positions}": own[name] for name in own}
        return shared

    def _evaluated(self, config: Mapping[str, Any]) -> dict[str, float]:
        return {
            name: float(each) if type(each) in _NUMBERS else value_at(self.iter, name, each)
            for name, each in config.items()
            if isinstance(each, (*_NUMBERS, np.number, DecayScheduler))
        }

    def register(self, param_group: object, config: Mapping[str, Any]) -> None:
        """Give these tensors, or those that these layers hold by now, settings of their own."""
        parameters: list[Tensor] = []
        for each in flattened(param_group, "register"):
            held = [each] if isinstance(each, Tensor) else list(Parameters(each, "register"))
            if isinstance(each, Layer) and any(x._awaits_initialize() for x in each._layer_tree()):
                raise ArgumentError("register: a layer has not run yet; compile the model first")
            parameters += held
        for name, value in config.items():
            if isinstance(scheduled := getattr(type(self), name, None), Scheduled):
                scheduled.check(self, value)
        shared = dict(config)  # By its identity the group is updated in one pass.
        self._configs.update(dict.fromkeys(parameters, shared))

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
        with _profiling.phase("backward"):
            pairs = list(self._backward_pass(loss).run(retain_graph=retain_graph))
            with _profiling.operation("update"):
                self.update_all(pairs)
        if self._skipping:
            self._skips.report(type(self).__name__, self.iter)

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
            self._skips.report(type(self).__name__, self.iter)
        elif recorded := recording():
            before = self.iter, self._lr_until_next_step
            recorded.on_host(self._count_step, undo=lambda: self._go_to(*before))
        else:
            self._count_step()

    def _count_step(self) -> None:
        self._take_writes()
        self._go_to(self.iter + 1)

    def _go_to(self, step: int, lr_until_next_step: float | None = None) -> None:
        own = vars(self)
        own.update(iter=step, _lr_until_next_step=lr_until_next_step)
        own.pop("half_applied", None)
        own.pop("_restored", None)
        if self._chosen is not None:
            self._chosen.end_step()
        for name in self._shown:  # The program may have kept the tensor.
            getattr(self, name)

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
        return "skip_nonfinite" if self.skip_nonfinite else None

    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no apply")

    def update_all(self, pairs: Pairs, grad_scale: float = 1.0) -> None:
        """Update each parameter with its gradient times `grad_scale`; the gradients stay.

        `clip_norm` and `skip_nonfinite` look at the norm of these, so give it all of a step's.
        """
        if self._chosen is not None:
            pairs = [pair for pair in pairs if pair[0] in self._chosen]
        norms = _norms(pairs) if self._whole_step_setting() else {}
        if self.skip_nonfinite:
            if recorded := recording():
                recorded.obstruct("its optimizer has skip_nonfinite, which the host decides")
            self._skip(not all(math.isfinite(each.to_array().item()) for each in norms.values()))
            if self._skipping:
                return
            norms = {} if self._norm_limit is None else norms
        self._changing(self._apply_all, pairs, grad_scale, norms)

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

    @cached_property
    def _skips(self) -> Skips:
        return Skips()

    @property
    def skipped_steps(self) -> int:
        return self._skips.total

    def _skip(self, skipped: bool = True) -> None:
        self._skipping = skipped
        self._skips.note(skipped)

    def _clipping_scales(self, norms: Norms, grad_scale: float) -> dict[ArrayBackend, Raw]:
        limit = self._norm_limit
        return {
            backend: backend.updates.clipping_scale(norm, grad_scale, limit)
            for backend, norm in norms.items()
            if limit is not None
        }

    # State.

    def name_of(self, parameter: Tensor, wanted: str | None = None) -> str:
        """The parameter's name, made unique: the layers of a plain class all call theirs W."""
        name, self.last_updated[parameter] = self.names.get(parameter), self.iter
        if name is None:
            name = first = parameter.name if wanted is None else wanted
            # Counting from 1 each time would be quadratic. An older pickle has no such attribute.
            counts = vars(self).setdefault("_copies", {})
            copies = counts.get(first, 1)
            while name in self._taken_names:
                name = f"{first}#{(copies := copies + 1)}"
            self.names[parameter], counts[first] = name, copies
            self._taken_names.add(name)
        return name

    def names_of(self, parameters: Sequence[Tensor]) -> list[str]:
        """The same for many, with no call for those that have one."""
        if type(self).name_of is not Optimizer.name_of or self.names.missing(parameters):
            return [self.name_of(each) for each in parameters]
        identities = list(map(id, parameters))
        self.last_updated.by_id.update(dict.fromkeys(identities, self.iter))
        return list(map(self.names.by_id.__getitem__, identities))

    def rename(self, names: Mapping[Tensor, str]) -> None:
        """Give the parameters the names under which an earlier run kept their states."""
        self.names = WeakIdDict(names, self._drop_state)
        self._taken_names, self._copies = set(names.values()), {}
        self.last_updated.update(dict.fromkeys(self.last_updated.missing(names), -2))  # Never.

    def _drop_state(self, *names: str) -> None:
        """The names stay taken: ranks collect garbage at different moments, and must name alike."""
        self._orphans += names
        if self._updating:
            return
        orphans, self._orphans = self._orphans, ()
        for kind in self.state_names:
            states = vars(self).get(kind, {})
            if self._states_are_lent:  # What `get_states` gave must stay whole.
                states = vars(self)[kind] = dict(states)
            for name in orphans:
                states.pop(name, None)
        self._states_are_lent = False

    def get_states(self) -> dict[str, Any]:
        self._take_writes()
        if self.state_names and self._taken_names and not self.names:
            warnings.warn(
                f"{type(self).__name__} has dropped its state along with the parameters that it"
                " trained; call get_states while their model exists",
                RuntimeWarning,
                stacklevel=2,
            )
        self._states_are_lent = True
        states = {name: getattr(self, name) for name in self.state_names}
        skipped = {"skipped_steps": self.skipped_steps} if self.skipped_steps else {}
        return {"step_counter": self.iter} | states | skipped

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Take copies of what `get_states` gave. Only the counter is required."""
        counter = states["step_counter"]
        step = int(np.asarray(to_numpy(counter) if isinstance(counter, Tensor) else counter).item())
        copies = {
            kind: {
                name: each.clone() if isinstance(each, Tensor) else from_numpy(each)
                for name, each in states[kind].items()
            }
            for kind in self.state_names
            if kind in states
        }
        skipped = int(states.get("skipped_steps", 0))
        unused = (states.keys() & _BUILT_IN_STATES) - {*self.state_names}
        if unused and self.state_names and is_built_in(type(self)):
            message = f"set_states: {min(unused)} is another optimizer's state, and is not used"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._take_writes()
        self._go_to(step)
        self._skipping = False
        self._skips.restore(skipped)
        vars(self).update(copies)


def _norms(pairs: Pairs) -> Norms:
    """The norm of all the gradients, on each device that has a part."""
    held: dict[ArrayBackend, list[Raw]] = {}
    for parameter, gradient in pairs:
        held.setdefault(parameter.data.backend, [])
        held.setdefault(gradient.backend, []).append(gradient)
    norms = {backend: backend.updates.norm(each) for backend, each in held.items()}
    if len(norms) < 2:
        return norms
    total = math.hypot(*(each.to_array().item() for each in norms.values()))
    return {backend: from_array([total], backend.device, float32) for backend in norms}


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
