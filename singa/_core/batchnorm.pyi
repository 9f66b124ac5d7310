from singa._core.memory import HostBlock
from singa._core.recipes import Affine, Norm
from singa._core.tensor import Tensor
from singa.backend.settings import Shape

class Signs(HostBlock):
    @property
    def dims(self) -> Shape: ...
    @property
    def forked(self) -> bool: ...

def moments(x: Tensor, mean: Tensor, variance: Tensor, threads: int) -> None: ...
def track(running: Tensor, batch: Tensor, keep: float, gain: float) -> None: ...
def affine(recipe: Affine, y: Tensor, threads: int) -> Signs | None: ...
def backward(
    first: Tensor,
    second: Tensor | None,
    signs: Signs | None,
    kept: Tensor | None,
    x: Tensor,
    norm: Norm,
    dx: Tensor,
    dscale: Tensor,
    dbias: Tensor,
    threads: int,
) -> None: ...
