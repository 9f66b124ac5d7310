from collections.abc import Sequence

from singa._core.tensor import Tensor
from singa.backend.settings import Attending

def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    y: Tensor,
    statistics: Tensor,
    how: Attending,
    lanes: int,
    threads: int,
) -> None: ...
def backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    y: Tensor,
    statistics: Tensor,
    places: Sequence[tuple[Tensor, int]],
    how: Attending,
    lanes: int,
    threads: int,
) -> None: ...
def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, backwards: bool, y: Tensor, threads: int
) -> None: ...
