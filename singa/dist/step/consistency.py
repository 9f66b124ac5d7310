"""Whether the ranks stay alike: their settings at every step, and their parameters now and then."""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from singa._core.storage import recording
from singa._core.tensor import Tensor as Raw
from singa.backend.array import ArrayBackend
from singa.dist.control.group import Group, Round
from singa.dist.control.history import naming
from singa.tensor import Tensor

Settings = Callable[[Sequence[Tensor]], Mapping[str, float | str]]
"""Those of an optimizer, for a step of these parameters."""

STEPS_BETWEEN_NORMS = 100


class Consistency:
    """A rank's report travels with the agreement on its step, so comparing costs no message."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.watches_parameters = True
        self.hosts: Sequence[str] = ()
        """Each rank's, if only the ranks of one host should be alike."""
        self.steps = 0
        self._postponed = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Consistency":
        return copy.copy(self)  # The group is the process's.

    def postpone(self) -> None:
        """Leave the parameters out of the next report."""
        self._postponed = True

    def report(self, settings: Settings, parameters: Sequence[Tensor]) -> list[Any] | None:
        if self._group.size == 1:
            return None
        self.steps += 1
        due = self.steps % STEPS_BETWEEN_NORMS == 0 and not self._postponed
        self._postponed, norm = False, None
        if recording():  # A capture can read nothing on the host, and each replay will report.
            return None
        if due and self.watches_parameters:  # Reading it waits for a GPU.
            norm = repr(norm_of(each.data for each in parameters))
        return [settings(parameters), norm]

    def check(self, agreement: Round) -> None:
        """Wait for all ranks, and raise unless they are about to take the same step."""
        said = agreement.values()
        if said.count(said[0]) == len(said):
            return
        alike: dict[str, dict[int, list[Any]]] = defaultdict(dict)
        for rank, report in enumerate(said):
            if isinstance(report, list):  # Or the rank was about to replay a graph, and has voted.
                alike[self.hosts[rank] if self.hosts else ""][rank] = report
        for reports in alike.values():
            self._compare(reports)

    def _compare(self, reports: Mapping[int, list[Any]]) -> None:
        for name in dict.fromkeys(name for settings, _ in reports.values() for name in settings):
            values = {rank: _shown(own.get(name, "not set")) for rank, (own, _) in reports.items()}
            if len(set(values.values())) > 1:
                self._group.fail(
                    f"the ranks' settings differ: {name} is {_listed(values)}. Every rank must"
                    " make the same changes to its optimizer, at the same step."
                )
        norms = {rank: norm for rank, (_, norm) in reports.items() if norm}
        if len(set(norms.values())) > 1 and self.watches_parameters:
            self.watches_parameters = False
            warnings.warn(
                f"the ranks' parameters have drifted apart: their norm is {_listed(norms)}. Does"
                " only one rank load or change them, or change the optimizer's own attributes?",
                RuntimeWarning,
                stacklevel=1,
            )


def _shown(value: float | str) -> str:
    """With the digits of float32, in which the update is computed."""
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _listed(values: Mapping[int, str]) -> str:
    holders = defaultdict(list)
    for rank, value in values.items():
        holders[value].append(rank)
    return " and ".join(f"{value} on {naming(ranks)}" for value, ranks in holders.items())


def norm_of(tensors: Iterable[Raw]) -> float:
    held: dict[ArrayBackend, list[Raw]] = defaultdict(list)
    for each in tensors:
        held[each.backend].append(each)
    return math.hypot(*(where.updates.norm(each).to_array().item() for where, each in held.items()))
