"""The parent of a `multiprocessing` job: at exit it waits for the ranks and passes on a failure.

Programs start their ranks and neither keep nor join them, and `multiprocessing` forgets a child
that has ended. So once there is an NcclIdHolder, `Process.start` also notes the process here.
"""

import atexit
import functools
import multiprocessing.connection
import multiprocessing.util  # Its exit hook joins all children; registered first, it runs last.
import os
import shutil
import signal
import sys
import time
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from singa._core.process import override_exit_status

_GRACE_SECONDS = 3  # For the other ranks to notice a failure and report it themselves.

_holders: list[tuple[object, Path]] = []
_ranks: dict[Path, list[BaseProcess]] = {}
_other_children: list[BaseProcess] = []


def watch(holder: object, folder: Path) -> None:
    _note_starts()
    if not _holders:
        # Finalize serves a parent that is itself a child, which skips atexit.
        atexit.register(_finish)
        multiprocessing.util.Finalize(None, _finish, exitpriority=0)
    _holders.append((holder, folder))


@functools.cache
def _note_starts() -> None:
    start = BaseProcess.start

    @functools.wraps(start)
    def start_and_note(process: BaseProcess) -> None:
        carried = [folder for holder, folder in _holders if _holds(vars(process), holder, 3)]
        start(process)
        for folder in carried:
            (folder / f"started-{process.pid}").touch()
            _ranks.setdefault(folder, []).append(process)
        if _holders and not carried and not process.daemon:  # It may have the holder in a global.
            _other_children[:] = [each for each in _other_children if _status(each) != 0]
            _other_children.append(process)

    BaseProcess.start = start_and_note  # type: ignore[method-assign, assignment]
    os.register_at_fork(after_in_child=_forget)


def _holds(value: Any, holder: object, depth: int) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if depth and isinstance(value, list | tuple):
        return any(_holds(each, holder, depth - 1) for each in value)
    return value is holder


def _forget() -> None:
    for inherited in _holders, _ranks, _other_children:
        inherited.clear()


def _status(process: BaseProcess) -> int | None:
    try:
        return process.exitcode
    except ValueError:  # The program has joined and closed it.
        return 0


def _finish() -> None:
    try:
        _wait_for_jobs([folder for _, folder in _holders])
    except KeyboardInterrupt:
        override_exit_status(128 + signal.SIGINT)
        _stop([rank for _, folder in _holders for rank in _ranks_of(folder)])
    finally:
        for _, folder in _holders:
            shutil.rmtree(folder, ignore_errors=True)
        _forget()


def _ranks_of(folder: Path) -> list[BaseProcess]:
    return _ranks.get(folder, []) + [
        child
        for child in _other_children
        if _status(child) != 0 and (folder / f"joined-{child.pid}").exists()
    ]


def _wait_for_jobs(folders: list[Path]) -> None:
    """A failure ends only its own job. Daemons are not waited for: `multiprocessing` ends them."""
    while folders:
        # A child that has the holder in a global shows itself only when it joins.
        running = [each for each in _other_children if _may_yet_join(each)]
        for folder in folders.copy():
            ranks = _ranks_of(folder)
            running += [each for each in ranks if _status(each) is None and not each.daemon]
            if failed := next(filter(_status, ranks), None):
                _pass_on(failed)
                _stop(ranks)
                shutil.rmtree(folder, ignore_errors=True)
                folders.remove(folder)
        if not running:
            return
        multiprocessing.connection.wait({each.sentinel for each in running}, 0.2)


def _pass_on(failed: BaseProcess) -> None:
    status = failed.exitcode or 1
    how = f"exited with status {status}" if status > 0 else f"got signal {-status}"
    print(f"singa: the job failed: {failed.name} (pid {failed.pid}) {how}", file=sys.stderr)
    override_exit_status(status if status > 0 else 128 - status)


def _may_yet_join(child: BaseProcess) -> bool:
    """Python joins it at exit anyway, unless it is a manager, which is stopped after this hook."""
    return _status(child) is None and "Manager-" not in child.name


def _stop(ranks: list[BaseProcess]) -> None:
    for end in BaseProcess.terminate, BaseProcess.kill:
        give_up = time.monotonic() + _GRACE_SECONDS
        for rank in ranks:
            if _status(rank) is None:
                rank.join(max(0, give_up - time.monotonic()))
        for rank in ranks:
            if _status(rank) is None:
                end(rank)
