from singa._core.tensor import Tensor

FUNCTIONS: dict[str, int]

def apply(
    name: str, dy: Tensor | None, x: Tensor, bias: Tensor | None, y: Tensor, threads: int
) -> None: ...
