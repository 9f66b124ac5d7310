"""Running a command under a deadline, and leaving none of its processes behind."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

_MARK = "GPU_REPORT_TASK"
_KEPT_BYTES = 50_000  # Of each end of an output.


class Ending(NamedTuple):
    status: int | None
    """None if it had to be stopped."""
    output: str
    seconds: float


def run(
    command: Sequence[str],
    folder: Path,
    variables: Mapping[str, str],
    seconds: float,
    interrupted: threading.Event,
) -> Ending:
    mark, start = os.urandom(8).hex(), time.monotonic()
    with tempfile.TemporaryFile() as output:  # A pipe would stay open while any descendant lives.
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**variables, _MARK: mark},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        while (status := process.poll()) is None and time.monotonic() < start + seconds:
            if interrupted.wait(0.05):
                break
        if status is None:
            _signal_all(mark, signal.SIGABRT)  # Each Python then says where it was.
            time.sleep(1)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        _signal_all(mark, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver may not die.
            process.wait(5)
        return Ending(status, _both_ends(output), time.monotonic() - start)


def _signal_all(mark: str, number: int) -> None:
    """Launchers and tests give ranks groups of their own, but all of them inherit the mark."""
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"{_MARK}={mark}".encode() in (path / "environ").read_bytes():
                os.kill(int(path.name), number)


def _both_ends(file: IO[bytes]) -> str:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    kept = file.read(_KEPT_BYTES)
    if size > 2 * _KEPT_BYTES:
        kept += b"\n[...]\n"
        file.seek(size - _KEPT_BYTES)
    return (kept + file.read(_KEPT_BYTES)).decode(errors="replace")
