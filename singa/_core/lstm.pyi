from collections.abc import Sequence

from singa._core.tensor import Tensor

STRIP: int

def forward(
    gates: Tensor, w: Tensor, bias: Tensor, h: Tensor, c: Tensor, lanes: int, threads: int
) -> None: ...
def backward(
    gates: Tensor, w: Tensor, c: Tensor, dy: Tensor, dsums: Tensor, dh: Tensor, dc: Tensor,
    lanes: int, threads: int,
) -> None: ...  # fmt: skip
def stacked(steps: Sequence[Tensor]) -> Tensor: ...
def unstacked(whole: Tensor, batch: int, dtype: int) -> list[Tensor]: ...
