from singa._core.tensor import Tensor

def forward(
    x: Tensor,
    groups: int,
    scale: Tensor,
    bias: Tensor | None,
    epsilon: float,
    y: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    threads: int,
) -> None: ...
def backward(
    dy: Tensor,
    x: Tensor,
    groups: int,
    mean: Tensor,
    inverse_std: Tensor,
    scale: Tensor,
    dx: Tensor,
    dscale: Tensor,
    dbias: Tensor,
    threads: int,
) -> None: ...
