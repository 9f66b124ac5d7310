"""What a step's Python depends on, so that a graph is replayed only while all that is unchanged.

The search starts from the step and its arguments. It reads the names in the code that it meets,
and follows just those attributes and globals. A change between steps means a new capture, and a
change by the step itself is an effect that no replay would have.
"""

import dis
import pickle
import random
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from operator import attrgetter
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import TYPE_CHECKING, Any

import numpy as np

from singa import state
from singa._core.storage import Storage
from singa._core.tensor import Tensor as Raw
from singa.autograd.operator import Operator
from singa.layer.base import Layer
from singa.layer.node import LayerNode
from singa.model.replay.probes import Probes, Source
from singa.model.replay.values import CONSTANTS, mapped
from singa.opt.base import Optimizer
from singa.opt.fused import FusedOptimizer
from singa.opt.schedules import DecayScheduler
from singa.tensor import Tensor

if TYPE_CHECKING:
    from singa.opt.distributed import DistOpt

_MOST_ENTRIES = 4096  # Of a longer list or dict only the length is watched.
_LARGEST_ARRAY = 1 << 16  # Bytes. Comparing more before each replay would cost too much.
_PROTOCOLS = """call getitem setitem contains len iter next enter exit get getattr array
    bool int float index neg abs lt le gt ge eq ne"""
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul"
_ALWAYS_CALLED = (
    "forward",
    "backward",
    *(f"__{each}__" for each in _PROTOCOLS.split()),
    *(f"__{side}{each}__" for each in _ARITHMETIC.split() for side in ("", "r", "i")),
)
_BY_COMPUTED_NAME = {"getattr", "setattr", "vars", "__dict__", "attrgetter"}
_STORAGE = attrgetter("storage")
_OF_EVERY_TENSOR = {"data", *vars(Tensor)}
_BOOKKEEPING = {"_trained_parameters", "_graphs"}
_OPTIMIZER_METHODS = (
    "__call__",
    "backward_and_update",
    "call",
    "update_all",
    "update",
    "apply",
    "step",
)
_SETTINGS_BY_STEP = {"iter", "step_counter", "lr_value", "setting", "get_states"}
_SETTINGS = {"lr", "default_config", "init_value", "momentum", "weight_decay"}


class Guards:
    def __init__(self, step: Callable[..., Any], objects: list[Any]) -> None:
        self.state = Probes()
        """What must stay as it is."""
        self.settings = Probes()
        """What may change between steps, but not within one."""
        self.storages: set[Storage] = set()
        self.optimizers: list[Optimizer] = []
        self.distributed: list[DistOpt] = []
        self.fallback_reason: str | None = None
        self.large_array: str | None = None
        """The path of a host array or a container whose values are not watched."""
        self._names, self._programs_names = set(_ALWAYS_CALLED), set[str]()
        self._seen: dict[int, object] = {}
        self._holders: list[tuple[str, Any, set[str]]] = []
        self._bearers: list[tuple[str, Any, set[str]]] = []
        """Tensors, functions and optimizers, to which a program may add attributes."""
        self._class_attributes: set[tuple[type, str]] = set()
        self._iterators: list[str] = []
        self._unvisited = deque([(_label(each), each) for each in (step, *objects)])
        while self._unvisited:
            while self._unvisited:
                self._visit(*self._unvisited.popleft())
            for path, holder, followed in self._holders:
                self._follow_names(path, holder, followed)
            for path, bearer, followed in self._bearers:
                self._follow_additions(path, bearer, followed)
        self._conclude()

    def additions_to(self, x: Tensor) -> set[str]:
        """The attributes that the program has given it, and names."""
        return (vars(x).keys() & self._programs_names) - _OF_EVERY_TENSOR

    def _watch(self, path: str, source: Source, key: Any) -> None:
        self._unvisited.append((path, self.state.add(path, source, key)))

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, CONSTANTS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor | FunctionType | Optimizer):
            known = _OF_EVERY_TENSOR if isinstance(value, Tensor) else set()
            if isinstance(value, Optimizer):
                known = _SETTINGS_BY_STEP  # `_conclude` sees to these.
            self._bearers.append((path, value, set(known)))
        if isinstance(value, Tensor):
            for name in "data", "_stores_grad", "requires_grad":
                self._watch(path, vars(value), name)
        elif isinstance(value, Raw):
            self.storages.add(self.state.add(path, _STORAGE, value))
        elif isinstance(value, Mapping | list | tuple | deque | set):
            self._visit_container(path, value)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _LARGEST_ARRAY:
                self.state.add_derived(path, value.tobytes)
            else:
                self.large_array = path
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self._visit_generator(path, value)
        elif isinstance(value, Optimizer):
            self._visit_optimizer(path, value)
        elif _is_distributed(value):
            self.distributed.append(value)
            self._visit_owner(path, value)
            self.state.add_derived(f"{path}.strategy", partial(_constants_in, value._strategy))
        elif isinstance(value, state.Shard):
            self._watch(path, vars(value), "values")
        elif not self._visit_code(path, value):
            self._visit_holder(path, value)

    def _visit_owner(self, path: str, owner: Any) -> None:
        """Not its properties, which make their values anew for a checkpoint."""
        for name in sorted(state.declared(owner, unsaved=True).keys() & vars(owner).keys()):
            self._watch(f"{path}.{name}", vars(owner), name)

    def _visit_container(self, path: str, container: Any) -> None:
        if type(container) not in (tuple, list, dict, set, deque):
            self._visit_holder(path, container)
        if isinstance(container, tuple):
            self._unvisited += [(f"{path}[{i}]", each) for i, each in enumerate(container)]
            return
        self.state.add_derived(path, container.__len__)
        if len(container) > _MOST_ENTRIES:
            self.large_array = path
        elif isinstance(container, set):
            self.state.add_derived(path, container.copy)
        elif isinstance(container, dict | MappingProxyType):
            source = container if isinstance(container, dict) else container.get
            for key in list(container):
                name = key if isinstance(key, str | int) else "..."
                self._watch(f"{path}[{name!r}]", source, key)
        elif isinstance(container, Mapping):  # It may compute its values, so watch what it holds.
            self._unvisited.append((path, getattr(container, "__dict__", None)))
        else:
            for index in range(len(container)):
                self._watch(f"{path}[{index}]", container.__getitem__, index)

    def _visit_generator(self, path: str, generator: Any) -> None:
        if isinstance(generator, random.SystemRandom):
            self.fallback_reason = f"it draws random numbers on the host, from {path}"
        else:
            what = f"{path}, by drawing random numbers on the host"
            self.settings.add_derived(what, partial(pickle.dumps, generator))

    def _visit_optimizer(self, path: str, optimizer: Optimizer) -> None:
        kind = type(optimizer)
        if not isinstance(optimizer, FusedOptimizer) or any(
            getattr(kind, name) is not getattr(FusedOptimizer, name) for name in _OPTIMIZER_METHODS
        ):
            self.fallback_reason = (
                f"its optimizer, {kind.__name__}, takes its steps in Python of its own"
            )
            return
        self.optimizers.append(optimizer)
        self.state.add_derived(f"the settings of {path}", optimizer.shape_of_step)
        kinds = state.declared(optimizer, unsaved=True)  # What it saves is made from these.
        for name in (name for name in vars(optimizer) if kinds.get(name) == state.UNSAVED):
            self._watch(f"{path}.{name}", vars(optimizer), name)
        groups = optimizer._configs
        self.state.add_derived(f"the groups of {path}", lambda: [*map(id, groups.values())])
        self._seen.update({id(each): each for each in groups.values()})  # So no id is used again.
        self.settings.add_derived(f"the settings of {path}", partial(_settings_of, optimizer))

    def _visit_code(self, path: str, value: Any) -> bool:
        if isinstance(value, FunctionType):
            self._visit_function(value)
            return True
        if isinstance(value, MethodType):
            parts = [value.__func__, value.__self__]
        elif isinstance(value, BuiltinFunctionType):
            parts = [value.__self__]
        elif isinstance(value, staticmethod | classmethod):
            parts = [value.__func__]
        elif isinstance(value, property):
            parts = [value.fget, value.fset]
        elif isinstance(value, partial):
            parts = [value.func, *value.args, *value.keywords.values()]
        else:
            return False
        self._unvisited += [(path, each) for each in parts]
        return True

    def _visit_function(self, function: FunctionType) -> None:
        module, code = function.__globals__.get("__name__", ""), function.__code__
        self._unvisited.append((function.__name__, getattr(function, "__wrapped__", None)))
        if _is_installed(module) and not module.startswith("singa.") and not _uses_singa(function):
            return
        attributes, global_names, imports = _names_in(code)
        self._names |= attributes
        if module.startswith("singa."):
            return
        self._programs_names |= attributes | global_names
        for name in sorted(global_names & function.__globals__.keys()):
            self._watch(name, function.__globals__, name)
        package = function.__globals__.get("__package__")
        for name in sorted(imports):
            relative = [f"{package}.{name}".rstrip(".")] if package else []
            for each in name, name.partition(".")[0], *relative:
                self._watch(each, sys.modules, each)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # Never assigned.
                self._watch(name, attrgetter("cell_contents"), cell)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._unvisited += [(f"a default of {function.__name__}", each) for each in defaults]

    def _visit_holder(self, path: str, value: Any) -> None:
        if state.is_owner(value) and not isinstance(value, DecayScheduler):
            self._visit_owner(path, value)
        if isinstance(value, Iterator):
            self._iterators.append(path)
        if value is random or value is np.random:
            self._programs_names.add("random")
        if isinstance(value, ModuleType):
            if not _is_installed(value.__name__):
                self._holders.append((path, value, set()))
        elif not _is_opaque(value if isinstance(value, type) else type(value)):
            self._holders.append((path, value, set()))
        elif isinstance(value, DecayScheduler):
            self.state.add_derived(path, partial(_described, value))
        elif isinstance(value, Operator):  # Its settings, and not what a call leaves on it.
            for name, each in vars(value).items():
                if isinstance(each, (*CONSTANTS, tuple, list)) and not (
                    name.startswith("_") or name in vars(Operator)
                ):
                    self.state.add_derived(f"{path}.{name}", partial(_constants_of, value, name))

    def _follow_additions(self, path: str, bearer: Any, followed: set[str]) -> None:
        for name in sorted((vars(bearer).keys() & self._programs_names) - followed):
            followed.add(name)
            self._watch(f"{path}.{name}", vars(bearer), name)

    def _follow_names(self, path: str, holder: Any, followed: set[str]) -> None:
        """Those of its attributes that the code met so far mentions, and any layer or parameter."""
        own = getattr(holder, "__dict__", {})
        classes = (holder if isinstance(holder, type) else type(holder)).__mro__
        spaces = {each: vars(each) for each in classes if not _is_opaque(each)}
        names = {name for space in (own, *spaces.values()) for name in space if name in self._names}
        if self._programs_names & _BY_COMPUTED_NAME and _is_programs(holder):
            names |= own.keys()
        if isinstance(holder, Layer):
            names |= {name for name, value in own.items() if _is_part(value)}
        for name in sorted(names - followed - _BOOKKEEPING):
            followed.add(name)
            self._watch(f"{path}.{name}", own if isinstance(own, dict) else own.get, name)
            for kind, space in spaces.items():
                if isinstance(space.get(name), MemberDescriptorType):
                    with suppress(AttributeError):  # An empty slot.
                        self._watch(f"{path}.{name}", attrgetter(name), holder)
                elif name in space and (kind, name) not in self._class_attributes:
                    self._class_attributes.add((kind, name))
                    self._watch(f"{path}.{name}", space.get, name)

    def _conclude(self) -> None:
        names = self._programs_names
        if self._iterators and "next" in names:
            self.fallback_reason = f"it advances the iterator {self._iterators[0]}"
        if "hasattr" in names or names & _BY_COMPUTED_NAME:
            for path, holder, _ in self._holders:
                if _is_programs(holder):
                    self.state.add_derived(f"the attributes of {path}", vars(holder).__len__)
        if "random" in names:
            what = "{}, by drawing random numbers on the host".format
            self.settings.add_derived(what("random"), random.getstate)
            self.settings.add_derived(
                what("np.random"), lambda: pickle.dumps(np.random.get_state())
            )
        for optimizer in self.optimizers:  # The program's own code would freeze what it reads.
            if names & _SETTINGS_BY_STEP:
                self.state.add(
                    "its optimizer's step, which it reads", attrgetter("iter"), optimizer
                )
            if names & _SETTINGS:
                self.state.add_derived("its optimizer's settings", partial(_settings_of, optimizer))
            for name in sorted(names & {"clip_norm", *optimizer.default_config}):
                read = partial(_setting_of, optimizer, name)
                self.state.add_derived(f"its optimizer's {name}", read)


def _label(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def _is_part(value: Any) -> bool:
    return isinstance(value, Layer) or (isinstance(value, Tensor) and value.stores_grad)


def _is_distributed(value: Any) -> bool:
    module = sys.modules.get("singa.opt.distributed")  # It is slow to import.
    return module is not None and isinstance(value, module.DistOpt)


def _settings_of(optimizer: Optimizer) -> list[object]:
    return [*map(_described, optimizer.default_config.values())]


def _setting_of(optimizer: Optimizer, name: str) -> object:
    return _described(optimizer.default_config.get(name))


def _described(setting: Any, depth: int = 0) -> object:
    if isinstance(setting, DecayScheduler) and depth < 4:
        return id(setting), [_described(each, depth + 1) for each in vars(setting).values()]
    return setting if isinstance(setting, CONSTANTS) else id(setting)


def _constants_in(strategy: object) -> object:
    return [each for each in vars(strategy).values() if isinstance(each, CONSTANTS)]


def _constants_of(operator: Operator, name: str) -> object:
    return mapped(vars(operator).get(name), lambda leaf: isinstance(leaf, CONSTANTS) and leaf)


def _is_programs(holder: Any) -> bool:
    """Whether it is an object whose attributes the program chooses."""
    if isinstance(holder, type | ModuleType) or not hasattr(holder, "__dict__"):
        return False
    own_class = not _is_installed(type(holder).__module__)
    return own_class or isinstance(holder, SimpleNamespace | Namespace)


def _is_opaque(kind: type) -> bool:
    """Of singa's own classes, only layers hold what a program changes."""
    if kind.__module__.startswith("singa."):
        return not issubclass(kind, LayerNode)
    return kind is object


def _uses_singa(function: FunctionType) -> bool:
    """As an installed package of layers does."""
    parts = (
        Tensor,
        Layer,
        Operator,
        *map(sys.modules.get, ("singa", "singa.layer", "singa.autograd")),
    )
    return not {*map(id, parts)}.isdisjoint(map(id, function.__globals__.values()))


@cache
def _is_installed(module: str) -> bool:
    if module.partition(".")[0] in ("singa", *sys.builtin_module_names):
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith(tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))))


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The attributes that it may mention, as `getattr` does too, the globals and the imports."""
    attributes = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    global_names, imports = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            imports.add(instruction.argval)
        if instruction.opname.endswith(("_GLOBAL", "_NAME")):
            global_names.add(instruction.argval)
        elif instruction.opcode in dis.hasname:
            attributes.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            more_attributes, more_globals, more_imports = _names_in(inner)
            attributes |= more_attributes
            global_names |= more_globals
            imports |= more_imports
    return frozenset(attributes), frozenset(global_names), frozenset(imports)
