"""SINGA_TIMELINE: what this process does and when, as Chrome's JSON events, which Perfetto opens.

Times are the host's, and no device is waited for. Spans go to the file as the program runs, so
memory stays bounded and a job that dies leaves a whole file. All the processes of one run append
to it, and those on other hosts pass their events to rank 0.
"""

import atexit
import fcntl
import hashlib
import json
import multiprocessing
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

now = time.perf_counter
"""One clock for all the processes of a host."""

PROGRAM, EXCHANGES = 1, 2
"""The tracks."""

MOST_SPANS = 1_000_000
"""Of all ranks together, which makes about 100 MB."""

_BATCH, _MOST_UNWRITTEN = 2_000, 100_000
_FLUSH_SECONDS, _LAST_WAIT_SECONDS = 0.5, 1
_END = b"\n]\n"
_BEYOND_PIDS = 1 << 22


class TraceFile:
    """Valid JSON after every append. Its first event names the run, and another's is replaced."""

    def __init__(self, path: str, run: str) -> None:
        self.path, self.run = os.path.abspath(path), run

    def append(self, events: list[str]) -> bool:
        """False if another process is writing. It may be stopped, so it is not waited for."""
        head = f'[\n{{"ph":"M","pid":0,"name":"singa_run","args":{{"id":"{self.run}"}}}}'.encode()
        # A pipe is not waited for either.
        with open(
            os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o666), "r+b", 0
        ) as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return False
            except OSError:
                pass  # Some clusters' file systems have no locks.
            if os.pread(file.fileno(), len(head), 0) != head:
                file.truncate(0)
                file.write(head + _END)
            end = file.seek(-len(_END), os.SEEK_END)
            text = "".join(f",\n{event}" for event in events).encode() + _END
            if file.write(text) < len(text):
                os.pwrite(file.fileno(), _END, end)
                file.truncate(end + len(_END))
                raise OSError("no space is left for it")
        return True


class Recorder:
    """Spans may come from any thread. Passes are the program's, and are made of its operators."""

    def __init__(self, path: str) -> None:
        # `multiprocessing` draws this key in the first process, and hands it to all descendants.
        run = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:16]
        self.file = TraceFile(path, run)
        self._deliver: Callable[[list[str]], bool] | None = self.file.append
        self._spans: deque[tuple[str, int, float, float]] = deque()
        self._unwritten: deque[str] = deque(maxlen=_MOST_UNWRITTEN)
        self._name, self._order, self._pid = f"process {os.getpid()}", -1, os.getpid()
        self._introduced, self._offset, self._room = False, 0.0, MOST_SPANS
        self._flushing, self._flushed = threading.Lock(), 0.0
        self._pass: tuple[str, float] | None = None
        self._pass_end = 0.0
        self._in_backward = False
        # A worker that only prepares data must not replace the trace of the job that it serves.
        self._takes_part = multiprocessing.parent_process() is None
        atexit.register(self.close)

    def become_rank(
        self,
        rank: int,
        size: int,
        host: str,
        file: TraceFile,
        relay: Callable[[list[str]], bool] | None = None,
        offset: float = 0,
    ) -> None:
        """With `relay` the file is on another host, whose clock is `offset` ahead of this one's."""
        self.file, self._deliver, self._offset = file, relay or file.append, offset
        self._name, self._order, self._introduced = f"rank {rank} on {host}", rank, False
        self._pid = _BEYOND_PIDS + rank if relay else os.getpid()
        self._room, self._takes_part = MOST_SPANS // size, True

    def disown(self) -> None:
        """In a forked child, which has a recorder of its own."""
        self._deliver = None

    # Spans.

    @contextmanager
    def span(self, name: str, track: int = PROGRAM) -> Iterator[None]:
        start = now()
        try:
            yield
        finally:
            self._add(name, track, start, now())

    @contextmanager
    def step(self) -> Iterator[None]:
        self._end_pass()
        with self.span("step"):
            try:
                yield
            finally:
                self._end_pass()

    @contextmanager
    def operator(self, name: str, evaluating: bool) -> Iterator[None]:
        start, kind = now(), "evaluation" if evaluating else "forward"
        if not self._in_backward and not (self._pass and self._pass[0] == kind):
            self._end_pass()
            self._pass = kind, start
        try:
            yield
        finally:
            self._pass_end = now()
            self._add(name, PROGRAM, start, self._pass_end)

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Its span ends with its last operator, ahead of the waits and updates that follow."""
        if self._in_backward:
            yield
            return
        self._end_pass()
        self._pass, self._in_backward = ("backward", now()), True
        if not self._takes_part:
            from multiprocessing.util import Finalize

            Finalize(None, self.close, exitpriority=0)  # A forked child skips atexit.
            self._takes_part = True
        try:
            yield
        finally:
            self._in_backward = False
            self._end_pass()
            if now() - self._flushed > _FLUSH_SECONDS:
                self.flush()

    def _end_pass(self) -> None:
        ended, self._pass = self._pass, None
        if ended and self._pass_end > ended[1]:
            self._add(ended[0], PROGRAM, ended[1], self._pass_end)

    def _add(self, name: str, track: int, start: float, end: float) -> None:
        if self._room <= 0:
            return
        self._room -= 1
        self._spans.append((name, track, start, end))
        if not self._room:
            self._spans.append(("the timeline is full", PROGRAM, now(), now()))
        if len(self._spans) > _BATCH:
            self.flush()

    # Writing.

    def take_relayed(self, events: list[str]) -> None:
        self._unwritten.extend(events)

    def flush(self) -> bool:
        """Whether nothing is left. It neither waits for others nor raises."""
        if not self._flushing.acquire(blocking=False):
            return False
        try:
            self._flushed = now()
            if self._spans and not self._introduced:
                self._introduced = True
                self._unwritten.extend(self._introduction())
            self._unwritten.extend(
                [self._event(*self._spans.popleft()) for _ in range(len(self._spans))]
            )
            if not self._unwritten or not self._deliver or not self._takes_part:
                return True
            events = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            if not (delivered := self._deliver(events)):
                self._unwritten.extendleft(reversed(events))
            return delivered
        except OSError as error:
            self._deliver, self._room = None, 0
            with suppress(OSError):  # Not a warning, which a filter could turn into an error.
                print(
                    f"singa: the timeline stops: cannot write {self.file.path}: {error}",
                    file=sys.stderr,
                )
            return True
        finally:
            self._flushing.release()

    def close(self) -> None:
        self._end_pass()
        give_up = time.monotonic() + _LAST_WAIT_SECONDS
        while not self.flush() and time.monotonic() < give_up:
            time.sleep(0.002)

    def _event(self, name: str, track: int, start: float, end: float) -> str:
        # Whole ticks, since rounding a start and a length apart would undo the nesting.
        begins, ends = (round((each + self._offset) * 1e6) for each in (start, end))
        return (
            f'{{"ph":"X","pid":{self._pid},"tid":{track},"ts":{begins},"dur":{ends - begins},'
            f'"name":{json.dumps(name)}}}'
        )

    def _introduction(self) -> list[str]:
        return [
            json.dumps({"ph": "M", "pid": self._pid, "tid": track, "name": kind, "args": details})
            for kind, track, details in (
                ("process_name", PROGRAM, {"name": self._name}),
                ("process_sort_index", PROGRAM, {"sort_index": self._order}),
                ("thread_name", PROGRAM, {"name": "program"}),
                ("thread_name", EXCHANGES, {"name": "exchanges"}),
            )
        ]
