from singa._core.tensor import Tensor

def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    epsilon: float,
    y: Tensor,
    mean: Tensor | None,
    inverse_std: Tensor,
    threads: int,
    addend: Tensor | None = None,
    residual: Tensor | None = None,
    total: Tensor | None = None,
) -> None: ...
def layer_norm_grad(
    dy: Tensor,
    x: Tensor,
    mean: Tensor | None,
    inverse_std: Tensor,
    scale: Tensor,
    dx: Tensor,
    dscale: Tensor,
    dbias: Tensor,
    threads: int,
) -> None: ...
def softmax(x: Tensor, y: Tensor, threads: int) -> None: ...
def softmax_grad(dy: Tensor, y: Tensor, dx: Tensor, threads: int) -> None: ...
def softmax_cross_entropy(
    x: Tensor, labels: Tensor, weights: Tensor | None, smoothing: float, dx: Tensor, threads: int
) -> float: ...
def embedding_grad(dy: Tensor, indices: Tensor, table: Tensor, threads: int) -> None: ...
