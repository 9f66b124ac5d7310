"""What all layers share: lazy initialisation, the tree of names, and access to their tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from singa._core import mode as _mode
from singa._core.tensor import channels_last, empty
from singa._runtime import serials
from singa.backend.settings import Shape
from singa.device import Device
from singa.errors import ArgumentError
from singa.layer import copying, discovery, freezing, modes, summary
from singa.layer import states as _states
from singa.layer.node import LayerNode, all_layers, is_constant
from singa.ops import checks
from singa.tensor import Tensor, float32, from_raw_tensor, int32
from singa.tensor.base import follow_first


def _initializing_first(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def run(self: Layer, *inputs: Any, **settings: Any) -> Any:
        if not self._initialized:
            before = dict(vars(self))
            self.initialize(*inputs, **settings)
            self._initialized = True
            results = run(self, *inputs, **settings)
            self._note_cached_inputs(before, (*inputs, *settings.values()))
            return results
        if self._own_mode or self._inherited_mode:
            with _mode.of_layer(self._own_mode, self._inherited_mode):
                results = forward(self, *inputs, **settings)
        else:
            results = forward(self, *inputs, **settings)
        if self._frozen_parameters is not None:
            freezing.drop_activations(results)
        return results

    return run


def _counting_as_initialized(initialize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(initialize)
    def run(self: Layer, *inputs: Any, **settings: Any) -> Any:
        before, self._initialized = self._initialized, True  # It may call `forward` itself.
        try:
            with _mode.plain():  # A parameter that is computed from another is still a leaf.
                if self._frozen_parameters is None:
                    return initialize(self, *inputs, **settings)
                with freezing.freezing_what_appears(self):
                    return initialize(self, *inputs, **settings)
        except BaseException:
            self._initialized = before
            raise

    return run


def _noting_buffers(build: Callable[..., Any]) -> Callable[..., Any]:
    """The tensors that `__init__` and `initialize` make are state. What a call leaves is not."""

    @functools.wraps(build)
    def run(self: Layer, /, *args: Any, **kwargs: Any) -> Any:
        if self._building:
            return build(self, *args, **kwargs)
        tensors_of = discovery.tensors_of
        given = [*tensors_of(self).values(), *args, *kwargs.values()]
        vars(self)["_building"] = True
        try:
            with _mode.building():
                return build(self, *args, **kwargs)
        finally:
            vars(self).pop("_building", None)
            old = set(map(id, given))
            made = {path for path, tensor in tensors_of(self).items() if id(tensor) not in old}
            if made:
                vars(self)["_buffer_paths"] = self._buffer_paths | made

    return run


def _listing_each_once(get: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get)
    def run(*args: Any, **kwargs: Any) -> Any:
        listing = functools.partial(get, *args, **kwargs)
        return _states.without_repeats(listing(), listing)

    return run


class Layer(LayerNode):
    """Calling a layer runs `forward`. The first `forward` runs `initialize` on its arguments.

    It owns the layers and tensors in its attributes, lists, dicts and closures, and the `get_` and
    `set_` methods name them by their dotted paths below the root. docs/models.md has the rules.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrappers = [("forward", _initializing_first), ("initialize", _counting_as_initialized)]
        if not cls.__module__.startswith("singa."):  # The built-in layers list all their tensors.
            wrappers += [(method, _noting_buffers) for method in ("__init__", "initialize")]
            wrappers += [(method, _listing_each_once) for method in ("get_params", "get_states")]
        for method, wrap in wrappers:
            if method in vars(cls):
                setattr(cls, method, wrap(vars(cls)[method]))

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        layer = super().__new__(cls)
        all_layers[layer] = None
        if cls.parameter_names or cls.initialize is not Layer.initialize:
            # Lazy parameters are made in the order of their use, which may differ between ranks.
            layer._parameter_serial = serials.take_number()
        return layer

    def __getstate__(self) -> dict[str, Any]:
        own = "_parameter_serial", "_building"
        return {name: value for name, value in vars(self).items() if name not in own}

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return copying.deep_copy(self, memo)

    def __repr__(self) -> str:
        return summary.summary(self)

    def __init__(self) -> None:
        """There is nothing to set up, so attributes may be assigned before this call."""

    def initialize(self, *input: Any, **settings: Any) -> None:
        """Create the parameters that depend on the input."""
        self._initialized = True

    def forward(self, *input: Any, **settings: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def train(self, mode: bool = True) -> None:
        """Undo `eval`. A layer inside whose own `eval` was called goes on evaluating."""
        if not mode:
            return Layer.eval(self)
        vars(self).pop("_own_mode", None)
        modes.train(self)

    def eval(self) -> None:
        """No dropout, and batch norm by its running statistics, in this layer and all in it."""
        vars(self)["_own_mode"] = _mode.AS_LAYER
        modes.mark_parts(self, _mode.AS_LAYER)

    def freeze(self) -> None:
        """Stop training this layer and all in it: no gradients, and batch norm as in evaluation."""
        freezing.freeze(self)

    def unfreeze(self) -> None:
        """Undo `freeze`, for this layer and all in it."""
        freezing.unfreeze(self)

    def device_check(self, *inputs: Tensor) -> None:
        """Move the others, in place, to the first one's device."""
        follow_first(inputs)

    def dtype_check(self, *inputs: Tensor) -> None:
        for other in inputs[1:]:
            other.to_type(inputs[0].dtype)

    # The tree.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._buffer_paths and not self._building and _is_activation(self, name, value):
            vars(self)["_buffer_paths"] = self._buffer_paths - {name}
        super().__setattr__(name, value)
        if isinstance(value, Layer):
            self._register_child(name, value)
            return
        self._child_layers.pop(name, None)
        if name in self.statistic_names and isinstance(value, Tensor):
            value._is_state = True
        if isinstance(value, Tensor) and (value.is_dummy() or self._is_fresh(name, value)):
            value.name = self._path_to(name)
            if self._parameter_serial is not None:
                value.serial = self._parameter_serial, name

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._child_layers.pop(name, None)

    def register_layers(self, *args: Any) -> None:
        """Make sub-layers of those kept in lists or closures, or of the values of one dict."""
        if len(args) == 1 and isinstance(args[0], Mapping):
            named = list(args[0].items())
        else:
            # A later call must not take the names of an earlier one.
            first = vars(self).get("_listed_layers", 0)
            self._listed_layers = first + len(args)
            named = [(f"{type(each).__name__}_{i}", each) for i, each in enumerate(args, first)]
        for name, each in named:
            if isinstance(each, Layer):
                self._register_child(name, each)
                if not hasattr(self, name):
                    vars(self)[name] = each
            elif not callable(each):
                raise ArgumentError(f"register_layers takes layers, not {type(each).__name__}")

    def _register_child(self, name: str, child: Layer) -> None:
        # A layer that is being built is above those that it hands itself to.
        if child._building or (not self._building and discovery.contains(child, self)):
            vars(self)["_back_links"] = self._back_links | {name}
        elif name in self._back_links:
            vars(self)["_back_links"] = self._back_links - {name}
        if all(each is not self for each in child._layer_tree()):  # The names form a tree.
            self._child_layers[name] = child
            child._move_layer(self._path_to(name), self._nests)

    def _note_cached_inputs(self, before: Mapping[str, Any], inputs: tuple[Any, ...]) -> None:
        """An input may have `stores_grad`, as for a saliency map, and is still no parameter."""
        given = {id(each) for each in inputs if isinstance(each, Tensor)}
        own = vars(self)
        if names := {k for k, v in own.items() if id(v) in given and before.get(k) is not v}:
            own["_cached_inputs"] = self._cached_inputs | names

    # Parameters, and states: those, the running statistics and the buffers.

    def get_params(self) -> dict[str, Any]:
        """The live tensors."""
        if self._nests:
            return _states.nested_parameters(self)
        self._separate_namesakes()
        return _states.named(self, statistics=False)

    def get_states(self) -> dict[str, Tensor]:
        self._separate_namesakes()
        own = self.get_params() if self._overrides("get_params") else {}
        return _states.named(self, statistics=True, first=own)

    def set_params(self, parameters: Mapping[str, Any] | None = None, **nested: Any) -> None:
        """Copy tensors or arrays in. Keywords go by attribute, as in classic programs."""
        _states.assign_nested(self, nested)
        if parameters is not None:
            _states.assign(self, parameters, statistics=False)

    def set_states(self, states: Mapping[str, Any]) -> None:
        _states.assign(self, states, statistics=True)
        if self._overrides("set_params"):
            self.set_params(states)

    def _overrides(self, *methods: str) -> bool:
        mine = type(self)
        for method in () if self._nests else methods:  # Several times faster than `any`.
            if getattr(mine, method) is not getattr(Layer, method):
                return True
        return False

    # For the built-in layers.

    def _follow(self, x: Tensor, *parameters: Tensor | None) -> None:
        """Parameters take the input's device and type, and keep their identity."""
        if not isinstance(x, Tensor):
            return  # The operator says what is wrong.
        backend, dtype = x.data.backend, x.data.dtype
        for parameter in parameters:
            if parameter is not None:
                if parameter.data.backend is not backend:
                    parameter.to_device(x.device)
                if parameter.data.dtype != dtype != int32:
                    parameter.to_type(dtype)

    def _channels(self, x: Tensor, *ranks: int) -> int:
        if not isinstance(x, Tensor):
            raise ArgumentError(f"{type(self).__name__} takes a Tensor, not {type(x).__name__}")
        checks.rank(type(self).__name__, "input", x.data, *ranks)
        return x.shape[1]


def _is_activation(layer: Layer, name: str, value: Any) -> bool:
    """Whether a value that takes a buffer's place shows that the attribute only caches results."""
    old = vars(layer).get(name)
    return isinstance(value, Tensor) and (
        (value is not old and not is_constant(value))
        or (isinstance(old, Tensor) and old.shape != value.shape)
    )


def new_parameter(name: str, dims: Shape, device: Device) -> Tensor:
    """Zeros, laid out as the kernels want them."""
    parameter = from_raw_tensor(empty(device.backend, dims, float32, channels_last(dims)))
    parameter.name, parameter.stores_grad = name, True
    return parameter.set_value(0)
