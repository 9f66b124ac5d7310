from collections.abc import Callable
from typing import Any

from singa._core.driver import Context
from singa._core.tensor import Tensor
from singa.backend.settings import Shape, Window

FORWARD: int
INPUT_GRAD: int
WEIGHT_GRAD: int

class Handle:
    def __init__(self, context: Context, scratch: Callable[[int], Any]) -> None: ...

class Convolution:
    def __init__(
        self,
        cudnn: Handle,
        direction: int,
        x: Shape,
        w: Shape,
        y: Shape,
        window: Window,
        precision: str,
    ) -> None: ...
    def __call__(self, x: Tensor, w: Tensor, y: Tensor) -> None: ...

def load(path: str) -> None: ...
