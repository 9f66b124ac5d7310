"""Attention, rotary positions, and the norms that work within one example."""

import numpy as np

from singa import autograd
from singa.sonnx.builder import Builder, Wire
from singa.sonnx.exporters.registry import exports
from singa.sonnx.values import BOOL


def _filled(graph: Builder, name: str, value: float, like: Wire, count: int) -> Wire:
    return graph.fixed(name, np.full(count, value), like.dtype)


@exports(autograd.LayerNorm, since=17)
def _layer_norm(graph: Builder, op: autograd.LayerNorm, *xs: Wire) -> Wire:
    return graph.add("LayerNormalization", *xs, epsilon=op.epsilon)


@exports(autograd.RMSNorm)
def _rms_norm(graph: Builder, op: autograd.RMSNorm, x: Wire, scale: Wire) -> Wire:
    x, scale = graph.cast(x, np.float32), graph.cast(scale, np.float32)
    square = graph.add("ReduceMean", graph.add("Mul", x, x), axes=[-1])
    root = graph.add("Sqrt", graph.add("Add", square, graph.number("epsilon", op.epsilon)))
    return graph.add("Mul", graph.add("Div", x, root), scale)


@exports(autograd.GroupNorm)
def _group_norm(graph: Builder, op: autograd.GroupNorm, x: Wire, scale: Wire, *bias: Wire) -> Wire:
    """Each group is an instance. ONNX's own group norm changed its meaning in opset 21."""
    if bias and op.groups == x.shape[1] and len(x.shape) > 2:
        return graph.add("InstanceNormalization", x, scale, *bias, epsilon=op.epsilon)
    ones, zeros = _filled(graph, "ones", 1, x, op.groups), _filled(graph, "zeros", 0, x, op.groups)
    groups = graph.reshape(x, [0, op.groups, -1])
    y = graph.add("InstanceNormalization", groups, ones, zeros, epsilon=op.epsilon)
    y = graph.reshape(y, [0, *x.shape[1:]])
    for op_type, each in zip(("Mul", "Add"), (scale, *bias), strict=False):
        y = graph.add(op_type, y, graph.reshape(each, [-1] + [1] * (len(x.shape) - 2)))
    return y


@exports(autograd.Attention)
def _attention(graph: Builder, op: autograd.Attention, *xs: Wire) -> Wire:
    q, k, v, *others = (graph.cast(x, np.float32) for x in xs)
    (_, heads, queries, _), (_, key_heads, keys, _) = q.shape, k.shape
    if key_heads < heads:
        serving = graph.constant("heads", np.arange(heads) // (heads // key_heads))
        k, v = (graph.add("Gather", each, serving, axis=1) for each in (k, v))
    scores = graph.add("MatMul", q, graph.add("Transpose", k, perm=[0, 1, 3, 2]))
    scores = graph.add("Mul", scores, graph.number("scale", op.how.scale))
    hidden, zero = graph.number("hidden", -np.inf), graph.number("zero", 0)
    if len(others) > op.masked:
        scores = graph.add("Add", scores, others[-1])
    if op.masked:
        scores = graph.where(graph.cast(others[0], BOOL), scores, hidden)
    if op.causal:
        last_seen = graph.add("Unsqueeze", graph.range(keys - queries, keys), axes=[1])
        is_later = graph.add("Greater", graph.range(0, keys), last_seen, gives=BOOL)
        scores = graph.where(is_later, hidden, scores)
    if not others and not (op.causal and queries > keys):
        return graph.add("MatMul", graph.add("Softmax", scores, axis=3), v)
    # A query that sees no key gives zeros. A softmax of its scores would give NaN, backward too.
    is_blind = graph.add("Equal", graph.add("ReduceMax", scores, axes=[3]), hidden, gives=BOOL)
    weights = graph.add("Softmax", graph.where(is_blind, zero, scores), axis=3)
    return graph.where(is_blind, zero, graph.add("MatMul", weights, v))


@exports(autograd.Rotary)
def _rotary(graph: Builder, op: autograd.Rotary, x: Wire, *given: Wire) -> Wire:
    x, (*_, length, width), half = graph.cast(x, np.float32), x.shape, len(op.frequencies)
    positions = graph.cast(given[0] if given else graph.range(0, length), np.float32)
    positions = graph.add("Add", positions, graph.number("offset", op.offset))
    is_batched = given and len(given[0].shape) == 2
    positions = graph.add("Unsqueeze", positions, axes=[1, 3] if is_batched else [1])
    angles = graph.add("Mul", positions, graph.fixed("frequencies", op.frequencies, np.float32))
    cos, sin = graph.add("Cos", angles), graph.add("Sin", angles)
    a, b, *rest = graph.split(x, 3, [each for each in (half, half, width - 2 * half) if each])
    first = graph.add("Sub", graph.add("Mul", a, cos), graph.add("Mul", b, sin))
    second = graph.add("Add", graph.add("Mul", b, cos), graph.add("Mul", a, sin))
    return graph.add("Concat", first, second, *rest, axis=3)
