from singa._core.tensor import Tensor

VECTOR_WIDTHS: tuple[int, ...]

def multiply(a: Tensor, b: Tensor, out: Tensor, lanes: int, threads: int) -> None: ...
