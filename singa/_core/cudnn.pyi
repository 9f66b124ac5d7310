from collections.abc import Callable, Sequence
from typing import Any

from singa._core.driver import Context
from singa._core.tensor import Tensor
from singa.backend.settings import Shape, Window

FORWARD: int
INPUT_GRAD: int
WEIGHT_GRAD: int

class Handle:
    @property
    def version(self) -> int: ...
    def __init__(self, context: Context, scratch: Callable[[int], Any]) -> None: ...

class Descriptor:
    def __init__(self, kind: int, *attributes: tuple[int, int, Sequence[Any]]) -> None: ...

class Plan:
    def __init__(
        self,
        cudnn: Handle,
        operations: Sequence[Descriptor],
        problem: str,
        banned_notes: Sequence[int] = (),
        banned_engines: Sequence[int] = (),
    ) -> None: ...
    def build(self) -> None: ...
    def launch(self, tensors: tuple[int, ...]) -> None: ...

class Convolution(Plan):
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
