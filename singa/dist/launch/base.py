"""What every launcher answers: who this process is, how it meets the others, and how it ends."""

import os
from abc import ABC, abstractmethod

from singa.dist.control.channel import Channel

RANK_PID = "_SINGA_RANK_PID"
"""A rank's children inherit the launcher's variables, and by this one know that they are none."""


def number(*names: str) -> int | None:
    """The value of the first of these variables that holds a number."""
    said = (os.environ.get(name, "") for name in names)
    return next((int(text) for text in said if text.isdecimal()), None)


class Launcher(ABC):
    name: str
    rank: int | None
    size: int | None
    """Some launchers leave this to MPI."""
    local_rank: int | None = None

    @property
    def started_several(self) -> bool:
        return self.rank is not None if self.size is None else self.size > 1

    def started_parent(self) -> bool:
        """Whether this process only inherited the variables, from a rank."""
        return number(RANK_PID) not in (None, os.getpid())

    @abstractmethod
    def meet(self) -> Channel:
        """Wait for the other ranks."""

    def end_job_on_exception(self) -> None:  # noqa: B027
        """Called at import, for launchers that do not end a job when one of its ranks fails."""
