"""Attention's two passes as graphs of small operations, in which cuDNN finds its flash kernels.

It matches the operations and their order, so an equivalent formula may get no plan or a slower one.
Its single operation for attention would be shorter, but has no causal mask before cuDNN 9.21.
"""

import math
from typing import NamedTuple

from singa._core.cudnn import Handle
from singa._core.cudnn_graph import INT64, Graph, Value
from singa.backend.settings import Shape


class Layout(NamedTuple):
    dims: Shape
    strides: Shape

    @property
    def transposed(self) -> "Layout":
        return Layout(*((a, b, d, c) for a, b, c, d in self))


class Problem(NamedTuple):
    """All that the forward graph depends on. Under `causal` there are as many queries as keys."""

    dtype: int
    q: Layout
    k: Layout
    v: Layout
    y: Layout
    mask: Layout | None
    causal: bool
    scale: float
    dropout: float


def forward(cudnn: Handle, problem: Problem) -> Graph:
    """Gives y, and as `statistics` the logarithm of each query's softmax denominator."""
    graph, dtype = Graph(cudnn), problem.dtype
    q = graph.tensor("q", *problem.q, dtype)
    k_t = graph.tensor("k", *problem.k.transposed, dtype)
    scores = _scores(graph, problem, q, k_t, graph.number(problem.scale))
    if problem.causal:
        scores = graph.lower_triangle(scores, -math.inf)
    top = graph.reduce("max", scores)
    terms = graph.apply("exp", graph.apply("subtract", scores, top))
    total = graph.reduce("sum", terms)
    graph.apply("add", top, graph.apply("log", total), graph.tensor("statistics", top.dims))
    used = graph.virtual(scores.dims, dtype)
    if problem.dropout:
        weights = graph.apply("divide", terms, total)
        kept = graph.apply("multiply", weights, _kept(graph, problem, scores.dims))
        graph.apply("multiply", kept, graph.number(1 / (1 - problem.dropout)), used)
    else:
        graph.apply("divide", terms, total, used)
    graph.matmul(used, graph.tensor("v", *problem.v, dtype), graph.tensor("y", *problem.y, dtype))
    return graph


def backward(cudnn: Handle, problem: Problem, gradients: tuple[Layout, ...]) -> Graph:
    """The layouts are dq's, dk's and dv's, and dy has y's.

    `mean_slopes` and `dq_sums` are float32 memory for it to work in, shaped as `statistics` and q.
    """
    graph, dtype, dropout = Graph(cudnn), problem.dtype, problem.dropout
    q, y = graph.tensor("q", *problem.q, dtype), graph.tensor("y", *problem.y, dtype)
    k_t = graph.tensor("k", *problem.k.transposed, dtype)
    v_t = graph.tensor("v", *problem.v.transposed, dtype)
    dy = graph.tensor("dy", *problem.y, dtype)
    dq, dk, dv = (
        graph.tensor(name, *layout, dtype)
        for name, layout in zip(("dq", "dk", "dv"), gradients, strict=True)
    )
    kept = _kept(graph, problem, (*q.dims[:3], k_t.dims[3])) if dropout else None
    gain = graph.number(1 / (1 - dropout)) if dropout else None

    def times(x: Value, factor: Value | None) -> Value:
        return x if factor is None else graph.apply("multiply", x, factor)

    def for_keys(weights: Value, of_queries: Value, out: Value) -> None:
        by_key = graph.transposed(weights, dtype)
        if out.dims[1] == q.dims[1]:
            graph.matmul(by_key, of_queries, out)
        else:
            each_head = graph.virtual((*by_key.dims[:3], out.dims[3]), dtype)
            graph.reduce("sum", graph.matmul(by_key, of_queries, each_head), out)

    slopes = graph.reduce("sum", times(dy, y))
    mean_slopes = graph.tensor("mean_slopes", slopes.dims)
    graph.apply("multiply", slopes, graph.number(1 - dropout), mean_slopes)

    scale = graph.number(problem.scale)
    scores = _scores(graph, problem, q, k_t, scale)
    logarithms = graph.apply("subtract", scores, graph.tensor("statistics", slopes.dims))
    if problem.causal:
        logarithms = graph.lower_triangle(logarithms, -math.inf)
    weights = graph.apply("exp", logarithms)
    for_keys(times(times(weights, kept), gain), dy, dv)

    centred = graph.apply("subtract", times(graph.matmul(dy, v_t), kept), mean_slopes)
    dproducts = times(times(times(centred, weights), gain), scale)
    for_keys(dproducts, q, dk)
    dq_sums = graph.matmul(dproducts, graph.transposed(k_t), graph.tensor("dq_sums", q.dims))
    graph.apply("copy", dq_sums, out=dq)
    return graph


def _scores(graph: Graph, problem: Problem, q: Value, k_t: Value, scale: Value) -> Value:
    scores = graph.apply("multiply", graph.matmul(q, k_t), scale)
    if problem.mask is None:
        return scores
    return graph.apply("add", scores, graph.tensor("mask", *problem.mask, problem.dtype))


def _kept(graph: Graph, problem: Problem, dims: Shape) -> Value:
    seed, offset = (graph.tensor(name, (1,) * 4, dtype=INT64) for name in ("seed", "offset"))
    return graph.bernoulli(1 - problem.dropout, dims, seed, offset)
