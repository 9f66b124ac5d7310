"""What an exit hook can learn of why its process is ending."""

import multiprocessing.process
import sys
import traceback
from collections.abc import Callable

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
