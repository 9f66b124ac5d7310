"""The optimizers' updates on the host, in compiled loops."""

from singa._core import updates as loops
from singa._host import threads
from singa.backend.array import tunable
from singa.backend.updates import SgdSettings, SgdUpdate, Updates


class CpuUpdates(Updates):
    def sgd(self, updates: list[SgdUpdate], settings: SgdSettings) -> None:
        loops.sgd([each for each in updates if tunable(each.value)], settings, threads())
        super().sgd([each for each in updates if not tunable(each.value)], settings)
