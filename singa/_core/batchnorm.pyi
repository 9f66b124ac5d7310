from singa._core.tensor import Tensor

def moments(x: Tensor, mean: Tensor, variance: Tensor, threads: int) -> None: ...
def track(running: Tensor, batch: Tensor, keep: float, gain: float) -> None: ...
def forward(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor,
    bias: Tensor,
    epsilon: float,
    y: Tensor,
    threads: int,
) -> None: ...
def backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor,
    epsilon: float,
    dx: Tensor,
    dscale: Tensor,
    dbias: Tensor,
    threads: int,
) -> None: ...
