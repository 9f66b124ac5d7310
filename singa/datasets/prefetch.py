"""Working ahead of a loop, in threads that end with it."""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from singa._runtime import cores

Task = TypeVar("Task")
Result = TypeVar("Result")


def usual_workers() -> int:
    return min(cores.threads(), 8)


def prefetched(
    work: Callable[[Task], Result], tasks: Sequence[Task], workers: int
) -> Generator[Result, None, None]:
    """`map(work, tasks)`, at most `workers` tasks ahead. A task's error is raised in its turn."""
    if not workers:
        for task in tasks:  # With `map`, a task's StopIteration would pass for the end.
            yield work(task)
        return
    pool, process = ThreadPoolExecutor(workers, "singa-batches"), os.getpid()
    try:
        started: deque[Future[Result]] = deque(pool.submit(work, each) for each in tasks[:workers])
        for index, task in enumerate(tasks):
            if os.getpid() != process:  # A forked child has none of the threads.
                yield work(task)
                continue
            if index + workers < len(tasks):
                started.append(pool.submit(work, tasks[index + workers]))
            yield started.popleft().result()
    finally:
        if os.getpid() == process:
            # The garbage collector may close a generator in any thread, and none can join itself.
            with suppress(RuntimeError):
                pool.shutdown(cancel_futures=True)
