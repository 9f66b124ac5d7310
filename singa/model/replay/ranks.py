"""A step's part in a job: the ranks capture together, replay together, or all run it eagerly."""

from __future__ import annotations

from typing import TYPE_CHECKING

from singa.backend.cuda.recording import Recording

if TYPE_CHECKING:
    from singa.dist.transport.nccl import NcclTransport
    from singa.opt.distributed import DistOpt

_CAPTURE = "capture"
_MISSES_BORNE = 1


class Ranks:
    def __init__(self, distributed: list[DistOpt]) -> None:
        """Made before the rehearsal."""
        self._distributed = distributed
        self._taken = [each.scheduler.last for each in distributed]
        self._stepping: list[DistOpt] = []
        self._transport: NcclTransport | None = None
        self._vote, self._misses = _CAPTURE, 0

    def fallback_reason(self) -> str | None:
        """Why this one call must be eager."""
        for each in self._distributed:
            if each.accumulating:
                return "its batches are accumulated over several calls"
            if each.communicator.job.uneven:
                return "it is within join()"
        return None

    def after_rehearsal(self, rehearsal: Recording) -> str | None:
        """Why its exchanges cannot be replayed."""
        if reason := self.fallback_reason():  # The step has left batches to a later one.
            return reason
        self._stepping = [  # In the order of their steps.
            each
            for inner in rehearsal.optimizers
            for each in self._distributed
            if each.opt is inner
        ]
        taken = [each.scheduler.last for each in self._stepping]
        fresh = all(last and all(last is not old for old in self._taken) for last in taken)
        self._taken = taken
        if not fresh:
            return "it exchanges by other means than one step of a capturable strategy"
        if len(rehearsal.agreements) > len(taken):
            return "it makes collective calls beside one backward_and_update of each DistOpt"
        if rehearsal.agreements:
            assert rehearsal.backend is not None
            job = self._stepping[0].communicator.job
            self._transport = job.transport(rehearsal.backend.device)  # type: ignore[assignment]
        return None

    def agree(self) -> bool:
        """Whether all are about to capture, or to replay one capture. If not, run it eagerly."""
        if self._transport is None:
            return True
        taken = self._taken[0]
        assert taken is not None
        votes = set(self._transport.vote(taken.topic, self._vote))
        if len(votes) > 1:
            self._misses += self._vote != _CAPTURE and None not in votes
            return False
        self._misses = 0
        if self._vote == _CAPTURE:
            self._transport.captures += 1
            self._vote = f"replay {self._transport.captures}"
        return True

    @property
    def left_behind(self) -> bool:
        """Whether other ranks have lost their part of this capture, and not just for a batch."""
        return self._misses > _MISSES_BORNE

    def repeat(self) -> None:
        """Before a replay."""
        for each, taken in zip(self._stepping, self._taken, strict=True):
            each.scheduler.repeat(taken)
