from collections.abc import Callable
from typing import Any

from singa._core.driver import Context
from singa._core.tensor import Tensor

class Handle:
    def __init__(self, context: Context, allocate: Callable[[int], Any]) -> None: ...
    def matmul(self, a: Tensor, b: Tensor, out: Tensor) -> None: ...

def load(path: str) -> None: ...
