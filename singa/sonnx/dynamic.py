"""`export`, which runs a network at several lengths to learn what depends on them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from singa import autograd
from singa._core import mode
from singa.errors import ArgumentError
from singa.model import Model
from singa.ops import checks
from singa.sonnx import frontend
from singa.sonnx.builder import Builder
from singa.sonnx.errors import UnsupportedError
from singa.sonnx.formulas import Formulas
from singa.sonnx.frontend import Translation
from singa.sonnx.recording import Trace, source_of
from singa.tensor import Tensor, from_numpy, to_numpy

Axes = Mapping[int, str]
Lengths = dict[str, int]

_SHORTEST_TRIAL = 4  # So that half of it is above 1, which broadcasts.
_MOST_NAMES = 6  # Each doubles the number of runs.


def export(
    network: Callable[..., Any],
    inputs: Sequence[Any],
    dynamic_axes: Axes | Sequence[Axes] | None = None,
    model_name: str = "sonnx",
) -> onnx.ModelProto:
    """A model for inference that computes `network(*inputs)`, for any length of the named axes.

    The inputs are Tensors or arrays. `dynamic_axes` names axes, as in `{0: "batch", 1: "length"}`,
    for all the inputs that have them, or is a list with such a dict for each input. By default only
    the batch is free. What the model could not follow is an error, where `to_onnx` warns.
    """
    if not callable(network):
        raise ArgumentError(f"export takes a layer or a function, not {type(network).__name__}")
    if not isinstance(inputs, list | tuple):
        raise ArgumentError(f"export takes a list of inputs, not {type(inputs).__name__}")
    examples = [
        x if isinstance(x, Tensor) else from_numpy(checks.numbers("export", "input", x))
        for x in inputs
    ]
    axes = _axes_of_each(examples, {0: "batch"} if dynamic_axes is None else dynamic_axes)
    trials = _trials(_lengths(examples, axes))
    run = network.forward if isinstance(network, Model) else network
    # The last trial moves the elements too, to show what was read from them on the host.
    (first, places), *others = (
        _translated(run, examples, axes, lengths, shift=int(lengths is trials[-1]))
        for lengths in trials
    )
    for lengths, (other, _) in zip(trials[1:], others, strict=True):
        _require_same_nodes(first.graph, other.graph, trials[0], lengths)
    translations = [first, *(each for each, _ in others)]
    sources = {
        name: (wire, axis)
        for wire, place in zip(first.inputs, places, strict=True)
        for axis, name in axes[place].items()
    }
    Formulas(first.graph, sources, trials).rewrite([each.graph for each in translations])
    model = frontend.model_of(first, model_name)
    for port, wire, place in zip(model.graph.input, first.inputs, places, strict=True):
        port.CopyFrom(wire.declaration([axes[place].get(*each) for each in enumerate(wire.shape)]))
    for index, port in enumerate(model.graph.output):
        seen = zip(*(each.outputs[index].shape for each in translations), strict=True)
        port.CopyFrom(first.outputs[index].declaration([_declared(each, trials) for each in seen]))
    return frontend.checked(model)


def _axes_of_each(examples: Sequence[Tensor], asked: Axes | Sequence[Axes]) -> list[dict[int, str]]:
    is_shared = isinstance(asked, Mapping)
    each_own: Any = [asked] * len(examples) if is_shared else asked
    if (
        not isinstance(each_own, list | tuple)
        or len(each_own) != len(examples)
        or not all(isinstance(each, Mapping) for each in each_own)
        or not all(isinstance(name, str) and name for each in each_own for name in each.values())
    ):
        raise ArgumentError(
            'export: dynamic_axes is a dict such as {0: "batch", 1: "length"}, or a list with one'
            f" for each of the {len(examples)} inputs, not {asked!r}"
        )
    found, most = [], max((x.ndim() for x in examples), default=0)
    for x, named in zip(examples, each_own, strict=True):
        rank = most if is_shared else x.ndim()
        for axis in named:
            if not -rank <= checks.integer("export", "axis", axis) < rank:
                raise ArgumentError(f"export: dynamic_axes names axis {axis} of an input {x.shape}")
        found.append({i % x.ndim(): name for i, name in named.items() if -x.ndim() <= i < x.ndim()})
    return found


def _lengths(examples: Sequence[Tensor], axes: Sequence[Axes]) -> Lengths:
    lengths: Lengths = {}
    for x, named in zip(examples, axes, strict=True):
        for axis, name in named.items():
            if lengths.setdefault(name, x.shape[axis]) != x.shape[axis]:
                raise ArgumentError(
                    f"export: {name!r} is {lengths[name]} long in one place and {x.shape[axis]} in"
                    " another; give dynamic_axes as a list, with a dict for each input"
                )
    if len(lengths) > _MOST_NAMES or 0 in lengths.values():
        raise ArgumentError(
            f"export takes up to {_MOST_NAMES} free lengths, none of them 0, not {lengths}"
        )
    return lengths


def _trials(lengths: Lengths) -> list[Lengths]:
    """The corners of a unit cube, which determine a formula, and then a point that tests it.

    They are below the examples' lengths, since a table of positions may end there.
    """
    longest = [max(each, _SHORTEST_TRIAL) for each in lengths.values()]
    corners = itertools.product(*((each, each - 1) for each in longest))
    halves = [each // 2 for each in longest]
    return [dict(zip(lengths, point, strict=True)) for point in (*corners, halves)]


def _resized(x: Tensor, named: Axes, lengths: Lengths, shift: int) -> Tensor:
    array = to_numpy(x)
    for axis, name in named.items():
        array = array.take(range(lengths[name]), axis, mode="wrap")
    array = np.roll(array, shift)
    if shift and array.size and (array == array.flat[0]).all():  # Such as a mask of ones.
        array.flat[0] = 0
    resized = from_numpy(array, x.device)
    resized.name = frontend.own_name(x, "input")
    return resized


def _translated(
    run: Callable[..., Any],
    examples: Sequence[Tensor],
    axes: Sequence[Axes],
    lengths: Lengths,
    shift: int,
) -> tuple[Translation, list[int]]:
    """The graph of one run, and which of the inputs it takes."""
    xs = [_resized(x, named, lengths, shift) for x, named in zip(examples, axes, strict=True)]
    try:
        with autograd.record(), mode.of_layer(mode.AS_LAYER, 0):
            results = run(*xs)
    except ValueError as error:
        raise ArgumentError(
            f"export: the network does not run on inputs {[x.shape for x in xs]}: {error}."
            " Name in dynamic_axes only the axes that may have any length."
        ) from error
    outputs = results if isinstance(results, list | tuple) else [results]
    frontend.require_tensors("export", outputs)
    trace = Trace(xs, outputs)
    if trace.flaws:
        raise UnsupportedError(f"export: {trace.flaws[0]}")
    places = [place for place, x in enumerate(xs) if source_of(x) in trace.inputs]
    order = [source_of(xs[place]) for place in places]
    return frontend.translate(trace, order, outputs, guesses_batch=False), places


def _require_same_nodes(ours: Builder, theirs: Builder, here: Lengths, there: Lengths) -> None:
    def forms(graph: Builder) -> list[Any]:
        return [each.output if each.op_type == "Constant" else each for each in graph.nodes]

    for position, (a, b) in enumerate(itertools.zip_longest(forms(ours), forms(theirs))):
        if a != b:
            node = (ours.nodes[position:] or theirs.nodes[position:])[0]
            raise UnsupportedError(
                f"export: from the node {node.name} on, the network does something else for"
                f" {here} than for {there}. A model cannot follow a loop or a branch that depends"
                " on the inputs' elements, or on a length in dynamic_axes."
            )


def _declared(seen: Sequence[int], trials: Sequence[Lengths]) -> int | str | None:
    names = (name for name in trials[0] if list(seen) == [each[name] for each in trials])
    return seen[0] if len(set(seen)) == 1 else next(names, None)
