from collections.abc import Container, Iterator, Mapping

from singa._core.graph import Node, Origin
from singa._core.tensor import Tensor as Raw
from singa.tensor import Tensor

class Schedule:
    def __init__(self, root: Node, only: Container[Tensor] | None) -> None: ...
    @property
    def steps(self) -> list[tuple[Node, list[Tensor]]]: ...
    @property
    def parameters(self) -> list[Tensor]: ...
    def spoiled(self) -> Node | None: ...
    def mixes_modes(self) -> bool: ...
    def run(
        self,
        start: Origin,
        seed: Raw | float,
        slots: Mapping[Tensor, Raw] | None,
        retain_graph: bool,
    ) -> Iterator[tuple[Tensor, Raw]]: ...
