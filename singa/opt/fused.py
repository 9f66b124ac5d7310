"""What the built-in optimizers share: one pass, in place, over all the parameters of a step."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from singa._core.storage import recording
from singa._core.tensor import Tensor as Raw
from singa.backend.array import ArrayBackend
from singa.backend.updates import Rule, Update
from singa.errors import ArgumentError
from singa.opt.attributes import is_built_in, known_names, setting_meant_by, unused_keys
from singa.opt.base import Norms, Optimizer, Pairs, check_float, check_pair
from singa.state import Shard
from singa.tensor import Tensor, float32, from_raw_tensor
from singa.tensor.creation import laid_out_like

Moments = tuple[dict[str, Tensor] | None, dict[str, Tensor] | None]


class _View(Tensor):
    """Some elements of a parameter."""

    whole: weakref.ref[Tensor]
    start: int


class FusedOptimizer(Optimizer):
    def _rule(self, parameter: Tensor) -> Rule:
        """This step's numbers for a parameter, and for all that share its settings."""
        raise NotImplementedError

    def _moments(self, rule: Rule) -> Moments:
        """Where the first and the second moments are kept, if the rule needs them."""
        raise NotImplementedError

    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        check_pair(param_value, param_grad)
        if self._takes_alone(param_value, "apply"):
            self.name_of(param_value, param_name)
            self._changing(self._descend, [(param_value, param_grad.data)], 1.0, {})

    def _apply_all(self, pairs: Pairs, grad_scale: float, norms: Norms) -> None:
        if self._sees_each_parameter():
            super()._apply_all(pairs, grad_scale, norms)
        else:
            self._descend(pairs, grad_scale, norms)

    def _sees_each_parameter(self) -> bool:
        kind = type(self)
        return kind.apply is not FusedOptimizer.apply or kind.update is not Optimizer.update

    def _is_customised(self) -> bool:
        return False

    def shard(self, parameter: Tensor, start: int, stop: int) -> Tensor:
        sees_all = type(self).update_all is not Optimizer.update_all
        if sees_all or self._sees_each_parameter() or self._is_customised():
            return super().shard(parameter, start, stop)
        check_float(parameter)
        name, vars(self)["_sharded"] = self.name_of(parameter), True
        for states in map(vars(self).__getitem__, self.state_names):
            if name in states:
                states[name] = Shard.of(states[name], parameter, start, stop)
        view = _View(data=parameter.data.window(start, (stop - start,)), requires_grad=False)
        view.whole, view.start = weakref.ref(parameter), start
        return view

    def _whole_of(self, parameter: Any) -> Any:
        return parameter.whole() if isinstance(parameter, _View) else parameter

    def register(self, param_group: object, config: Mapping[str, Any]) -> None:
        kind = type(self)
        known = [name for name in self.default_config if name != "clip_norm" or not self._clips]
        for name in unused_keys(kind, config, known):
            if is_built_in(kind) or setting_meant_by(name):
                raise ArgumentError(
                    f"register: {kind.__name__} has no setting {name} for a group of parameters;"
                    f" it has {', '.join(known)}"
                )
        super().register(param_group, config)

    def _descend(self, pairs: Pairs, grad_scale: float, norms: Norms) -> None:
        groups: dict[tuple[ArrayBackend, int], list[tuple[Tensor, Raw]]] = {}
        configs = self._configs.by_id
        for pair in pairs:
            whole = self._whole_of(pair[0]) if self._sharded else pair[0]
            key = whole.data.backend, id(configs.get(id(whole)))
            groups.setdefault(key, []).append(pair)
        passes = []  # All are checked before any is changed.
        for (backend, _), group in groups.items():
            rule, live = self._rule_now(group, grad_scale)
            views = [pair for pair in group if type(pair[0]) is _View] if self._sharded else []
            wholes = [pair for pair in group if type(pair[0]) is not _View] if views else group
            updates = self._updates(wholes, rule) + [self._of_shard(*pair, rule) for pair in views]
            passes.append((backend, updates, rule, live))
        for backend, updates, rule, live in passes:
            backend.updates.step(updates, rule, norms.get(backend), live)

    def _rule_now(self, group: Pairs, grad_scale: float) -> tuple[Rule, Raw | None]:
        """Also where a CUDA graph finds the rule of each replay."""
        make = partial(self._whole_rule, self._whole_of(group[0][0]), grad_scale)
        recorded = recording()
        if recorded is None:
            return make(), None
        parameters = [self._whole_of(parameter) for parameter, _ in group]
        recorded.note_update(self)
        recorded.on_host(lambda: self.last_updated.update(dict.fromkeys(parameters, self.iter)))
        purpose = id(self), id(self._configs.get(parameters[0])), grad_scale, self.iter
        return recorded.live(make, Rule.packed, purpose)

    def _whole_rule(self, parameter: Tensor, grad_scale: float) -> Rule:
        kind: type = type(self)
        # `default_config` is a plain dict, so a wrong key shows only when a step reads it.
        for name in self.default_config.keys() - known_names(kind):
            if name == "clip_norm" and not self._clips:
                raise ArgumentError("default_config: call set_clip_norm to begin clipping")
            if name != "clip_norm" and setting_meant_by(name):
                raise ArgumentError(f"default_config: {kind.__name__} has no setting {name}")
        rule, limit = self._rule(parameter), self._norm_limit or 0
        if rule.grad_scale == grad_scale and rule.clip_norm == limit:
            return rule
        return rule._replace(grad_scale=grad_scale, clip_norm=limit)

    def shape_of_step(self) -> tuple[bool, ...]:
        """What decides the kernels and tensors of a step, rather than their numbers."""
        return self._norm_limit is None, self._skips_nonfinite

    def _of_shard(self, view: Any, gradient: Raw, rule: Rule) -> Update:
        parameter, value = view.whole(), view.data
        name, moments = self.name_of(parameter), list[Any]()
        for states in self._moments(rule):
            if states is not None and name not in states:
                zeros: Any = Shard.of(None, parameter, view.start, view.start + value.size)
                states[name] = zeros
            moments.append(None if states is None else cast(Shard, states[name]).values.data)
        if not gradient.is_like(value, float32):
            gradient = laid_out_like(value, float32, gradient)
        return value, gradient, moments[0], moments[1]

    def _updates(self, pairs: Pairs, rule: Rule) -> list[Update]:
        """With second moments all is float32: float16 would lose squares and epsilon."""
        firsts, seconds = self._moments(rule)
        updates: list[Update] = []
        names = self.names_of([parameter for parameter, _ in pairs])
        for states in filter(None, (firsts, seconds)) if self._sharded else ():
            if cut := next((name for name in names if isinstance(states.get(name), Shard)), None):
                raise ArgumentError(
                    f"update: this rank has only a shard of the state of {cut}. To change the"
                    " strategy, save a checkpoint and load it into a new optimizer."
                )
        for (parameter, gradient), name in zip(pairs, names, strict=True):
            value = parameter.data
            dtype = value.dtype
            if dtype != float32:
                check_float(parameter)
                dtype = dtype if seconds is None else float32
            if not gradient.is_like(value, dtype):
                gradient = laid_out_like(value, dtype, gradient)
            first = second = None  # A state that fits, as all do in a steady step, costs no call.
            if firsts is not None and (
                name not in firsts or not (first := firsts[name].data).is_like(value, dtype)
            ):
                first = _state(firsts, name, value, dtype)
            if seconds is not None and (
                name not in seconds or not (second := seconds[name].data).is_like(value, dtype)
            ):
                second = _state(seconds, name, value, dtype)
            updates.append((value, gradient, first, second))
        return updates


def _state(tensors: dict[str, Tensor], name: str, value: Raw, dtype: int) -> Raw:
    """The parameter's entry, at first zeros, on its device and in its layout."""
    state = tensors.get(name)
    if state is None:
        state = tensors[name] = from_raw_tensor(laid_out_like(value, dtype)).set_value(0)
    elif not state.data.is_like(value, dtype):
        if state.data.dims != value.dims:
            raise ArgumentError(f"update: {name} is {value.dims}, but its state is {state.shape}")
        state.data = laid_out_like(value, dtype, state.data)
    return state.data
