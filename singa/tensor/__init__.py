"""Tensors. Nothing in this module is recorded for differentiation; `singa.autograd` is."""

from singa._core.tensor import Tensor as CTensor
from singa.tensor.base import Tensor, float16, float32, from_raw_tensor, int32, unwrap
from singa.tensor.borrowing import from_dlpack
from singa.tensor.creation import (
    _call_singa_func,
    bernoulli,
    copy_data_to_from,
    copy_from_numpy,
    from_numpy,
    from_raw_tensors,
    gaussian,
    ones,
    ones_like,
    product,
    random,
    sizeof,
    to_host,
    to_numpy,
    uniform,
    zeros,
    zeros_like,
)
from singa.tensor.functions import (
    abs,
    add,
    add_column,
    add_row,
    average,
    axpy,
    ceil,
    concatenate,
    contiguous,
    div,
    einsum,
    eltwise_mult,
    eq,
    exp,
    ge,
    gt,
    le,
    log,
    lt,
    mult,
    pow,
    repeat,
    reshape,
    sigmoid,
    sign,
    softmax,
    sqrt,
    square,
    sub,
    sum,
    sum_columns,
    sum_rows,
    tanh,
    tensordot,
    transpose,
)

__all__ = [
    "CTensor", "PlaceHolder", "Tensor", "_call_singa_func", "abs", "add", "add_column", "add_row",
    "average", "axpy", "bernoulli", "ceil", "concatenate", "contiguous", "copy_data_to_from",
    "copy_from_numpy", "div", "einsum", "eltwise_mult", "eq", "exp", "float16", "float32",
    "from_dlpack", "from_numpy", "from_raw_tensor", "from_raw_tensors", "gaussian", "ge", "gt",
    "int32", "le", "log", "lt", "mult", "ones", "ones_like", "pow", "product", "random", "repeat",
    "reshape", "sigmoid", "sign", "sizeof", "softmax", "sqrt", "square", "sub", "sum",
    "sum_columns", "sum_rows", "tanh", "tensordot", "to_host", "to_numpy", "transpose", "uniform",
    "unwrap", "zeros", "zeros_like",
]  # fmt: skip

PlaceHolder = Tensor
