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
_ranks: list[BaseProcess] = []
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
        if carried:
            _ranks.append(process)
        elif _holders and not process.daemon:  # It may have the holder in a global.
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
        failed = _wait_for_ranks()
    except KeyboardInterrupt:
        override_exit_status(128 + signal.SIGINT)
        _stop(_all_ranks())
    else:
        if failed is not None:
            status = failed.exitcode or 1
            how = f"exited with status {status}" if status > 0 else f"got signal {-status}"
            print(f"singa: the job failed: {failed.name} (pid {failed.pid}) {how}", file=sys.stderr)
            override_exit_status(status if status > 0 else 128 - status)
            _stop(_all_ranks())
    finally:
        for _, folder in _holders:
            shutil.rmtree(folder, ignore_errors=True)
        _forget()


def _all_ranks() -> list[BaseProcess]:
    return _ranks + [
        child
        for child in _other_children
        if _status(child) != 0
        and any((folder / f"joined-{child.pid}").exists() for _, folder in _holders)
    ]


def _wait_for_ranks() -> BaseProcess | None:
    """The first rank seen to fail. Daemons are not waited for: `multiprocessing` ends them."""
    while True:
        ranks = _all_ranks()
        running = [each for each in ranks if _status(each) is None and not each.daemon]
        if failed := next(filter(_status, ranks), None):
            return failed
        # A child that has the holder in a global shows itself only when it joins.
        unknown = [each for each in _other_children if _may_yet_join(each)]
        if not running + unknown:
            return None
        multiprocessing.connection.wait([each.sentinel for each in running + unknown], 0.2)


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
