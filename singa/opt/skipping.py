"""The steps that `skip_nonfinite` leaves out: their count, and what the user is told."""

import warnings

from singa import state
from singa.errors import DivergenceError

MOST_IN_A_ROW = 100


class Skips:
    def __init__(self) -> None:
        self.restore(0)

    def declare_state(self) -> dict[str, state.Kind]:
        return dict.fromkeys(("total", "_reported", "_in_a_row"), state.Shared())

    def restore(self, total: int) -> None:
        self.total = self._reported = total
        self._in_a_row = 0

    def note(self, skipped: bool) -> None:
        self.total += skipped
        self._in_a_row = self._in_a_row + 1 if skipped else 0

    def report(self, optimizer: str, step: int) -> None:
        """Apart from `note`, so that raising does not break off an exchange."""
        if self._reported == self.total:
            return
        self._reported = self.total
        if self._in_a_row >= MOST_IN_A_ROW:
            raise DivergenceError(
                f"{optimizer} has skipped {self._in_a_row} steps in a row, since their gradients"
                " were not finite. Check the data and the parameters for NaN, or lower the rate."
            )
        if str(self.total).rstrip("0") == "1":  # The first, the tenth, the hundredth.
            warnings.warn(
                f"{optimizer} skipped a step at iter {step}, since its gradient was not finite;"
                f" skipped_steps is now {self.total}",
                RuntimeWarning,
                stacklevel=1,
            )
