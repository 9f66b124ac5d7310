"""One kind of call of a step: its rehearsal, then its capture, and from then on its replays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet

from singa._core import mode
from singa._core.storage import Storage, start_recording, stop_recording
from singa.autograd import engine
from singa.autograd.operator import Node, Operator, Origin
from singa.backend.cuda.capture import Capture, CaptureFailed, Graph
from singa.backend.cuda.recording import Recording
from singa.errors import DistributedError, GraphError
from singa.model.replay.guards import Guards
from singa.model.replay.probes import Probes
from singa.model.replay.ranks import Ranks
from singa.model.replay.values import CONSTANTS, Call, learns, leaves, mapped
from singa.tensor import Tensor, from_raw_tensor

_LIBRARIES = "singa", "cupy", "cupy_backends"


class _Result:
    """A tensor in the graph's memory, of which each call gets a copy."""

    def __init__(self, y: Tensor) -> None:
        self._raw, self._requires_grad, self._origin = y.data, y.requires_grad, None
        if learns(y):
            node = Node(Operator("a step in graph mode"), [], [y.data], learns=True)
            node.not_differentiable = (
                "a replay keeps nothing for a later backward pass; use use_graph=False"
            )
            self._origin = Origin(node, 0)

    def copy(self) -> Tensor:
        y = from_raw_tensor(self._raw.Clone())
        y.requires_grad, y.origin = self._requires_grad, self._origin
        return y


class _Tensors(NamedTuple):
    """A graph's own. The graph holds them, so that releasing it frees their memory too."""

    inputs: list[Tensor]
    written: list[bool]
    results: Any


class Replay:
    """Each method takes the step once. Afterwards `fallback_reason` may forbid a replay."""

    def __init__(self, step: Callable[..., Any], call: Call) -> None:
        self._step = step
        self.guards = Guards(step, call.objects)
        self.ranks = Ranks(self.guards.distributed)
        self.fallback_reason: str | None = None
        self.graph: Graph | None = None
        self.rehearsal = Recording(call.backend, self.guards.settings.change)
        self._writes_inputs = False
        self._training_after = mode.snapshot()

    def rehearse(self, call: Call) -> Any:
        rehearsal, handles = self.rehearsal, _handles_of(call.inputs, call.args, call.kwargs)
        if not start_recording(rehearsal):
            self.fallback_reason = "another thread is recording a step"
            return self._step(*call.args, **call.kwargs)
        try:
            with _counting_passes() as passes:
                results = self._step(*call.args, **call.kwargs)
        finally:
            stop_recording(rehearsal)
        own = {each.data.storage for each in call.inputs}
        self._writes_inputs = not own.isdisjoint(rehearsal.written)
        for storage in own - self.guards.storages:
            rehearsal.used.discard(storage)
            rehearsal.written.discard(storage)
        self.fallback_reason = (
            self.guards.fallback_reason
            or rehearsal.fallback_reason
            or self.ranks.after_rehearsal(rehearsal)
            or self._effect(handles)
            or self._unwatched(call)
            or _unfit(results, bool(passes))
        )
        return results

    def _effect(self, handles: Probes) -> str | None:
        change = self.guards.state.change() or self.guards.settings.change() or handles.change()
        return change and f"it changes {change}"

    def _unwatched(self, call: Call) -> str | None:
        if any(type(x) is not Tensor or self.guards.additions_to(x) for x in call.inputs):
            return "a tensor among its arguments has a class or attributes of the program's own"
        if self.rehearsal.uploads and self.guards.large_array:
            return f"it uploads host data, and {self.guards.large_array} may change"
        if any(each not in self.guards.optimizers for each in self.rehearsal.optimizers):
            return "its optimizer is not among its arguments, attributes or globals"
        return None

    def overlaps(self, call: Call) -> bool:
        """Whether copies of these inputs would miss a write that the inputs themselves see."""
        storages = [each.data.storage for each in call.inputs]
        shared: WeakSet[Storage] = self.rehearsal.written
        if self._writes_inputs:
            if len(set(storages)) < len(storages):
                return True
            shared = self.rehearsal.used
        return any(each in shared for each in storages)

    def capture(self, call: Call) -> Any:
        backend = self.rehearsal.backend
        assert backend is not None
        backend.synchronize()
        backend.xp.get_default_memory_pool().free_all_blocks()  # Room for the graph's own pool.
        copies = {id(x): _input_like(x) for x in call.inputs}
        inputs = [copies[id(x)] for x in call.inputs]
        _fill(inputs, call)
        self.guards.settings.renew()
        known = self.guards.storages | {each.data.storage for each in inputs}
        capture = Capture(self.rehearsal, known, self.guards.settings.change)
        training, (args, kwargs) = mode.snapshot(), call.with_inputs(inputs)
        handles = _handles_of(inputs, args, kwargs)
        try:
            if not capture.begin():
                raise CaptureFailed("another thread is recording a step")
            results = self._step(*args, **kwargs)
            returned = [each.data.storage for each in leaves(results) if isinstance(each, Tensor)]
            for storage in *returned, *capture.used:  # What is pending belongs in the graph.
                storage.settle()
            if capture.capturing:
                capture.finish()
        except BaseException as error:
            if capture.graph is not None or not _is_refusal(error):
                capture.fall_back("it raised an exception")  # What it did until then, it has done.
                self._return_inputs(call, inputs, capture)
                raise
            capture.abandon()
            self.fallback_reason = f"its capture failed ({type(error).__name__}: {error})"
        else:
            self._return_inputs(call, inputs, capture)
            self.fallback_reason = (
                capture.fallback_reason or self._effect(handles) or _unfit(results, True)
            )
            if self.fallback_reason:
                return results
            assert capture.graph is not None
            self.graph, self._training_after = capture.graph, mode.snapshot()
            written = [each.data.storage in capture.written for each in inputs]
            templates = mapped(results, lambda each: self._template(each, inputs))
            self.graph.tensors = _Tensors(inputs, written, templates)
            return _copies(templates, call)
        mode.restore(training)
        return self._step(*call.args, **call.kwargs)

    def replay(self, call: Call) -> Any:
        assert self.graph is not None
        tensors: _Tensors = self.graph.tensors
        self.ranks.repeat()
        _fill(tensors.inputs, call)
        self.graph.replay()
        mode.restore(self._training_after)
        for x, own, written in zip(call.inputs, tensors.inputs, tensors.written, strict=True):
            if written:
                x.data.CopyData(own.data)
        return _copies(tensors.results, call)

    def _return_inputs(self, call: Call, inputs: list[Tensor], capture: Capture) -> None:
        for x, own in zip(call.inputs, inputs, strict=True):
            if own.data.storage in capture.written or (
                capture.fallback_reason and self._writes_inputs
            ):
                x.data.CopyData(own.data)

    def _template(self, result: Any, inputs: list[Tensor]) -> Any:
        if not isinstance(result, Tensor):
            return result
        for index, own in enumerate(inputs):
            if result is own:
                return _Input(index)
        return result if result.data.storage in self.guards.storages else _Result(result)


def _fill(inputs: list[Tensor], call: Call) -> None:
    for x, own in zip(call.inputs, inputs, strict=True):
        own.data.CopyData(x.data)


def _copies(templates: Any, call: Call) -> Any:
    def copy(each: Any) -> Any:
        if isinstance(each, _Input):
            return call.inputs[each]
        return each.copy() if isinstance(each, _Result) else each

    return mapped(templates, copy)


class _Input(int):
    """A result that is the input with this index."""


def _input_like(x: Tensor) -> Tensor:
    own = from_raw_tensor(x.data.empty_like())
    own.requires_grad = x.requires_grad
    return own


def _handles_of(inputs: list[Tensor], *arguments: Any) -> Probes:
    def described(leaf: Any) -> object:
        seen.append(leaf)  # So no id is used again.
        return (type(leaf), leaf) if isinstance(leaf, CONSTANTS) else id(leaf)

    probes, seen = Probes(), list[Any]()
    probes.add_derived("a list or dict among its arguments", lambda: mapped(arguments, described))
    for each in inputs:
        probes.add("the type, device or data of an argument", attrgetter("data.storage"), each)
    return probes


@contextmanager
def _counting_passes() -> Iterator[list[object]]:
    passes: list[object] = []
    engine.pass_listeners.append(listener := lambda parameters: passes.append(None))
    try:
        yield passes
    finally:
        engine.pass_listeners.remove(listener)


def _unfit(results: Any, differentiated: bool) -> str | None:
    for each in leaves(results):
        if not isinstance(each, Tensor):
            if not isinstance(each, CONSTANTS):
                return f"it returns a {type(each).__name__}"
        elif not differentiated and learns(each) and not each.origin.node.not_differentiable:
            return "it leaves the backward pass to its caller"
    return None


def _is_refusal(error: BaseException) -> bool:
    """Whether a library has raised it over what it does not do in a capture."""
    if not isinstance(error, RuntimeError | MemoryError):
        return False
    if isinstance(error, DistributedError | GraphError):
        return False
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return bool(trace and trace.tb_frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES)
