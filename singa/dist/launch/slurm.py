"""Slurm's srun. By default it lets a step go on when a task has ended, so the ranks see to that."""

import os
import subprocess
import sys
from pathlib import Path

from singa._runtime import environment
from singa.dist.launch.base import number
from singa.dist.launch.mpi import MpiChannel, MpiLauncher


class Slurm(MpiLauncher):
    name = "Slurm's srun"

    def __init__(self) -> None:
        self.rank = number("PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
        self.size = number("PMI_SIZE", "SLURM_STEP_NUM_TASKS")
        self.local_rank = number("SLURM_LOCALID")

    def meet(self) -> MpiChannel:
        # The variables of a heterogeneous step count more tasks than Slurm lists under its name.
        listed = "SLURM_STEP_ID" in os.environ and "SLURM_HET_SIZE" not in os.environ
        return _GuardedChannel(self) if listed else MpiChannel(self)


class _GuardedChannel(MpiChannel):
    """Asking Slurm costs its controller time, so the guard runs only while a rank is missing."""

    def __init__(self, launcher: Slurm) -> None:
        self._guard: subprocess.Popen[bytes] | None = None
        self._start_guard(launch_seconds=environment.timeout() / 10)
        try:
            super().__init__(launcher)
        finally:
            self._stop_guard()

    def suspect(self, silent: set[int]) -> None:
        if not silent:
            self._stop_guard()
        elif not self._guard:
            self._start_guard(launch_seconds=0)

    def close(self) -> None:
        self._stop_guard()
        super().close()

    def _start_guard(self, launch_seconds: float) -> None:
        program = Path(__file__).with_name("slurm_guard.py")
        command = [sys.executable, "-I", "-S", str(program), str(launch_seconds)]
        self._guard = subprocess.Popen(command, stdin=subprocess.PIPE)

    def _stop_guard(self) -> None:
        if guard := self._guard:
            self._guard = None
            guard.kill()
            guard.communicate()
