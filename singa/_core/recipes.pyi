from singa._core.tensor import Tensor

class Norm:
    mean: Tensor
    variance: Tensor
    scale: Tensor
    epsilon: float
    def __init__(self, mean: Tensor, variance: Tensor, scale: Tensor, epsilon: float) -> None: ...

class Affine:
    dims: tuple[int, ...]
    x: Tensor
    norm: Norm | None
    bias: Tensor
    residual: Tensor | None
    relu: bool
    def __init__(
        self,
        x: Tensor,
        norm: Norm | None,
        bias: Tensor,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> None: ...
    def with_relu(self) -> Affine: ...

class Flow:
    dims: tuple[int, ...]
    first: Tensor
    second: Tensor | None
    gate: Tensor | None
    def __init__(self, first: Tensor, second: Tensor | None, gate: Tensor | None) -> None: ...

def defer_affine(x: Tensor, norm: Norm | None, bias: Tensor) -> Tensor | None: ...
def defer_residual(branch: Tensor, residual: Tensor) -> Tensor | None: ...
def defer_sum(first: Tensor, second: Tensor) -> Tensor | None: ...
def defer_gate(dy: Tensor, y: Tensor) -> Tensor | None: ...
