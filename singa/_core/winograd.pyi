from singa._core.tensor import Tensor
from singa.backend.settings import Window

PANEL: int
VECTOR_WIDTHS: tuple[int, ...]

def convolve(
    x: Tensor, w: Tensor, y: Tensor, window: Window, backward: bool, lanes: int, threads: int
) -> None: ...
def weight_grad(
    x: Tensor, dw: Tensor, dy: Tensor, window: Window, lanes: int, threads: int
) -> None: ...
