"""One time step of each kind of recurrent cell, on NumPy or CuPy arrays.

The equations and the order of the gates are cuDNN's. A cell gets its input and its previous
output already multiplied by their weights and biased, as `from_x` and `from_h`: (batch, gates * H).
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple


class CellOutput(NamedTuple):
    h: Any
    c: Any
    kept: Any
    """What `step_grad` needs."""


class StepGradients(NamedTuple):
    from_x: Any
    from_h: Any
    h: Any
    """Of the previous output, less what reaches it through `from_h`."""
    c: Any


class Cell(ABC):
    """Only the LSTM uses the memory `c`; the others hand it on."""

    gates: ClassVar[int] = 1

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    @abstractmethod
    def step(self, from_x: Any, from_h: Any, h: Any, c: Any) -> CellOutput: ...

    @abstractmethod
    def step_grad(self, kept: Any, dh: Any, dc: Any) -> StepGradients: ...

    def _by_gate(self, values: Any) -> list[Any]:
        width = values.shape[1] // self.gates
        return [values[:, gate * width : (gate + 1) * width] for gate in range(self.gates)]

    def _sigmoid(self, x: Any) -> Any:
        return 0.5 * self.xp.tanh(0.5 * x) + 0.5  # Unlike exp, tanh cannot overflow.


class ReluCell(Cell):
    def step(self, from_x: Any, from_h: Any, h: Any, c: Any) -> CellOutput:
        y = self.xp.maximum(from_x + from_h, 0)
        return CellOutput(y, c, y)

    def step_grad(self, kept: Any, dh: Any, dc: Any) -> StepGradients:
        dsum = self.xp.where(kept > 0, dh, 0)
        return StepGradients(dsum, dsum, 0, dc)


class TanhCell(Cell):
    def step(self, from_x: Any, from_h: Any, h: Any, c: Any) -> CellOutput:
        y = self.xp.tanh(from_x + from_h)
        return CellOutput(y, c, y)

    def step_grad(self, kept: Any, dh: Any, dc: Any) -> StepGradients:
        dsum = dh * (1 - kept * kept)
        return StepGradients(dsum, dsum, 0, dc)


class LstmCell(Cell):
    """The gates are input, forget, candidate and output."""

    gates = 4

    def step(self, from_x: Any, from_h: Any, h: Any, c: Any) -> CellOutput:
        total = from_x + from_h
        i, f, _, o = self._by_gate(self._sigmoid(total))
        g = self.xp.tanh(self._by_gate(total)[2])
        memory = f * c + i * g
        squashed = self.xp.tanh(memory)
        return CellOutput(o * squashed, memory, (i, f, g, o, c, squashed))

    def step_grad(self, kept: Any, dh: Any, dc: Any) -> StepGradients:
        i, f, g, o, c, squashed = kept
        dmemory = dc + dh * o * (1 - squashed * squashed)
        by_gate = [
            dmemory * g * i * (1 - i),
            dmemory * c * f * (1 - f),
            dmemory * i * (1 - g * g),
            dh * squashed * o * (1 - o),
        ]
        dtotal = self.xp.concatenate(by_gate, 1)
        return StepGradients(dtotal, dtotal, 0, dmemory * f)


class GruCell(Cell):
    """The gates are reset, update and candidate. The reset acts after the product with h."""

    gates = 3

    def step(self, from_x: Any, from_h: Any, h: Any, c: Any) -> CellOutput:
        r, z, _ = self._by_gate(self._sigmoid(from_x + from_h))
        recalled = self._by_gate(from_h)[2]
        n = self.xp.tanh(self._by_gate(from_x)[2] + r * recalled)
        return CellOutput(n + z * (h - n), c, (r, z, n, recalled, h))

    def step_grad(self, kept: Any, dh: Any, dc: Any) -> StepGradients:
        r, z, n, recalled, h = kept
        dn = dh * (1 - z) * (1 - n * n)
        dr = dn * recalled * r * (1 - r)
        dz = dh * (h - n) * z * (1 - z)
        join = self.xp.concatenate
        return StepGradients(join([dr, dz, dn], 1), join([dr, dz, dn * r], 1), dh * z, dc)


CELLS: tuple[type[Cell], ...] = (ReluCell, TanhCell, LstmCell, GruCell)
"""Indexed by cuDNN's number for the mode."""
