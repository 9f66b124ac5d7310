from collections.abc import Sequence

from typing_extensions import Self

from singa._core.tensor import Tensor

class Norm:
    mean: Tensor
    variance: Tensor
    scale: Tensor
    epsilon: float
    def __new__(cls, mean: Tensor, variance: Tensor, scale: Tensor, epsilon: float) -> Self: ...

class Affine:
    dims: tuple[int, ...]
    x: Tensor
    norm: Norm | None
    bias: Tensor
    residual: Tensor | None
    relu: bool
    def __new__(
        cls,
        x: Tensor,
        norm: Norm | None,
        bias: Tensor,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> Self: ...
    def with_relu(self) -> Affine: ...

class Flow:
    dims: tuple[int, ...]
    first: Tensor
    second: Tensor | None
    gate: Tensor | None
    def __new__(cls, first: Tensor, second: Tensor | None, gate: Tensor | None) -> Self: ...

class Columns:
    dims: tuple[int, ...]
    matrix: Tensor
    start: int
    def __new__(cls, matrix: Tensor, start: int, width: int) -> Self: ...
    def strides_of(self, view: Tensor) -> tuple[int, ...] | None: ...

def biased_rows(x: Tensor) -> Affine | None: ...
def defer_columns(x: Tensor, start: int, stop: int) -> Tensor | None: ...
def joined_columns(parts: Sequence[Tensor]) -> Tensor | None: ...
def defer_affine(x: Tensor, norm: Norm | None, bias: Tensor) -> Tensor | None: ...
def defer_residual(branch: Tensor, residual: Tensor) -> Tensor | None: ...
def defer_sum(first: Tensor, second: Tensor) -> Tensor | None: ...
def defer_gate(dy: Tensor, y: Tensor) -> Tensor | None: ...
