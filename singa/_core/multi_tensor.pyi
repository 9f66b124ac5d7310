from singa._core.tensor import Tensor
from singa.backend.cuda.kernels import Kernels
from singa.backend.updates import Update

def step(
    kernels: Kernels, updates: list[Update], rule: bytes, norm: Tensor | None, live: Tensor | None
) -> None: ...
