"""What the built-in optimizers share: one pass, in place, over all the parameters of a step."""

from collections.abc import Mapping, Sequence

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty
from singa.backend.array import ArrayBackend
from singa.backend.updates import Rule, Update
from singa.errors import ArgumentError
from singa.opt.base import Optimizer, check_float, check_pair
from singa.tensor import Tensor, float32, from_raw_tensor

Moments = tuple[dict[str, Tensor] | None, dict[str, Tensor] | None]


class FusedOptimizer(Optimizer):
    def _rule(self, parameter: Tensor | None) -> Rule:
        """This step's numbers, for a parameter with settings of its own or for all the others."""
        raise NotImplementedError

    def _moments(self, rule: Rule) -> Moments:
        """Where the first and the second moments are kept, if the rule needs them."""
        raise NotImplementedError

    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        check_pair(param_value, param_grad)
        self.name_of(param_value, param_name)
        self._descend([(param_value, param_grad.data)], 1.0, {})

    def update_all(self, pairs: Sequence[tuple[Tensor, Raw]], grad_scale: float = 1.0) -> None:
        if type(self).apply is FusedOptimizer.apply and type(self).update is Optimizer.update:
            self._descend(pairs, grad_scale, self._norms(pairs))
        else:  # A subclass expects to see each parameter.
            super().update_all(pairs, grad_scale)

    def _descend(
        self,
        pairs: Sequence[tuple[Tensor, Raw]],
        grad_scale: float,
        norms: Mapping[ArrayBackend, Raw],
    ) -> None:
        usual = self._rule(None)
        groups: dict[tuple[ArrayBackend, Rule], list[tuple[Tensor, Raw]]] = {}
        key = None
        for pair in pairs:
            parameter = pair[0]
            rule = self._rule(parameter) if parameter in self._configs else usual
            if key != (key := (parameter.data.backend, rule)):  # Hashing a rule is slow.
                group = groups.setdefault(key, [])
            group.append(pair)
        # All are checked before any is changed.
        passes = [(*key, self._updates(group, key[1])) for key, group in groups.items()]
        for backend, rule, updates in passes:
            rule = rule._replace(grad_scale=grad_scale, clip_norm=self.clip_norm or 0)
            backend.updates.step(updates, rule, norms.get(backend))

    def _updates(self, pairs: Sequence[tuple[Tensor, Raw]], rule: Rule) -> list[Update]:
        """With second moments all is float32: float16 would lose squares and epsilon."""
        firsts, seconds = self._moments(rule)
        updates: list[Update] = []
        for parameter, gradient in pairs:
            value = parameter.data
            dtype = value.dtype
            if dtype != float32:
                check_float(parameter)
                dtype = dtype if seconds is None else float32
            name = self.name_of(parameter)
            if not gradient.is_like(value, dtype):
                gradient = _like(value, gradient, dtype)
            first = None if firsts is None else _state(firsts, name, value, dtype)
            second = None if seconds is None else _state(seconds, name, value, dtype)
            updates.append((value, gradient, first, second))
        return updates


def _state(tensors: dict[str, Tensor], name: str, value: Raw, dtype: int) -> Raw:
    """The parameter's entry, at first zeros, on its device and in its layout."""
    state = tensors.get(name)
    if state is None:
        state = from_raw_tensor(empty(value.backend, value.dims, dtype, value.strides))
        tensors[name] = state.set_value(0)
    elif not state.data.is_like(value, dtype):
        if state.data.dims != value.dims:
            raise ArgumentError(f"update: {name} is {value.dims}, but its state is {state.shape}")
        state.data = _like(value, state.data, dtype)
    return state.data


def _like(value: Raw, other: Raw, dtype: int) -> Raw:
    """A copy of `other` with this type, and the device and layout of `value`."""
    converted = empty(value.backend, value.dims, dtype, value.strides)
    converted.CopyData(other)
    return converted
