from singa._core.tensor import Tensor

OPERATIONS: dict[str, int]

def convert(source: Tensor, target: Tensor, threads: int) -> None: ...
def combine(
    name: str, left: Tensor | float, right: Tensor | float, y: Tensor, threads: int
) -> None: ...
