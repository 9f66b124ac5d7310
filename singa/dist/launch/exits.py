"""What an exit hook can learn of why its process is ending, and how it can change that."""

import multiprocessing.process
import multiprocessing.util
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

from singa._core.process import override_exit_status

_survived: BaseException | None = None


def forget_earlier_exception() -> None:
    """Python keeps the last one that it showed, such as that of an earlier cell of a notebook."""
    global _survived
    _survived = getattr(sys, "last_value", None)


def fatal_exception() -> BaseException | None:
    """The exception that is ending this process, where Python tells."""
    shown = getattr(sys, "last_value", None)
    error = sys.exc_info()[1] if shown is None or shown is _survived else shown
    return None if isinstance(error, SystemExit) else error


def exit_status_reader() -> Callable[[], int]:
    """In a child: a way for its exit hooks to learn its status, which is 0 where unknown.

    Since Python 3.13 they run only after `multiprocessing` has swallowed the child's exception.
    """
    module = vars(multiprocessing.process)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_bootstrap" and frame.f_globals is module:
            return lambda: frame.f_locals.get("exitcode", 0)
    return lambda: 0


def fail(reason: str) -> None:
    """From an exit hook: say why, and exit with status 1 once the other hooks have run."""
    with suppress(OSError):
        os.write(2, f"singa: {reason}\n".encode(errors="backslashreplace"))
    if multiprocessing.parent_process():  # A forked child never shuts its interpreter down.
        multiprocessing.util.Finalize(None, _end_child, exitpriority=-sys.maxsize)
    else:
        override_exit_status(1)


def _end_child() -> None:
    try:
        sys.stdout.flush()
    finally:
        os._exit(1)
