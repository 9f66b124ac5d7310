from singa._core.tensor import Tensor
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Shape, Window

class Passes:
    backend: CupyBackend
    window: Window
    x_dims: Shape
    w_dims: Shape
    y_dims: Shape
    bf16: bool
    def __init__(
        self, backend: CupyBackend, x_dims: Shape, w_dims: Shape, window: Window
    ) -> None: ...
    def run(self, direction: int, x: Tensor, w: Tensor, y: Tensor) -> None: ...
    def forward(self, x: Tensor, w: Tensor) -> Tensor: ...
    def input_grad(self, dy: Tensor, w: Tensor) -> Tensor: ...
    def weight_grad(self, dy: Tensor, x: Tensor, out: Tensor | None) -> Tensor: ...
