from os import PathLike

from singa._core.tensor import Tensor
from singa.backend.settings import Shape, Window

FORWARD: int
INPUT_GRAD: int
WEIGHT_GRAD: int

class Convolution:
    def __init__(
        self,
        direction: int,
        x: Shape,
        w: Shape,
        y: Shape,
        window: Window,
        bias: bool,
        threads: int,
        bf16: bool,
    ) -> None: ...
    def __call__(self, x: Tensor, w: Tensor, y: Tensor, bias: Tensor | None = None) -> None: ...

def load(path: str | PathLike[str]) -> None: ...
def has_bfloat16() -> bool: ...
def matmul(a: Tensor, b: Tensor, out: Tensor, threads: int) -> None: ...
def convolve_by_pixel(
    direction: int, x: Tensor, w: Tensor, y: Tensor, window: Window, threads: int
) -> None: ...
