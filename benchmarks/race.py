"""Contenders that take turns, each in a process group of its own, which may fail or hang."""

import multiprocessing
import os
import re
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from workloads import Workload

MODULES = {"singa": "workloads.ours", "torch": "workloads.peer", "products": "workloads.products"}
COMPILING_FACTOR = 3  # `torch.compile` gets this many times the others' deadline.
UNSTEADY_STEPS = 4  # A graph has been rehearsed and captured by then.


class Rules(NamedTuple):
    work: Workload
    device: str
    precision: str
    checked_steps: int
    rounds: int
    steps: int
    deadline: float
    """Seconds for each answer of a contender."""


@dataclass
class Result:
    first_step: float = 0
    """Seconds from the start of the process to the end of that step."""
    losses: list[float] = field(default_factory=list)
    rounds: list[float] = field(default_factory=list)
    """Milliseconds a step."""
    peak_bytes: int = 0
    problem: str = ""
    """Why its figures do not count."""


def race(names: list[str], rules: Rules) -> dict[str, Result]:
    with ExitStack() as stack:
        runners = []
        for name in names:
            runners.append(runner := stack.enter_context(closing(_Runner(name, rules))))
            runner.advance()
        for _ in range(rules.rounds + 1):  # The last turn is for the memory.
            for runner in runners:
                time.sleep(0.05)  # Idle OpenMP threads spin for a while.
                runner.advance()
        return dict(zip(names, (runner.result for runner in runners), strict=True))


class _Runner:
    def __init__(self, name: str, rules: Rules) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.result, self._name = Result(), name
        self._seconds = rules.deadline * (COMPILING_FACTOR if name == "torch compile" else 1)
        self._line, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(name, rules, theirs, time.time()))
        self._process.name = name
        self._process.start()
        theirs.close()

    def advance(self) -> None:
        """Let it take its next turn, unless it has failed."""
        if self.result.problem:
            return
        try:
            self._line.send(None)
            if self._line.poll(self._seconds):
                self.result = self._line.recv()
            else:
                self.result.problem = f"it gave no answer in {self._seconds:g} s"
        except (EOFError, ConnectionError):
            self._process.join(5)
            code = self._process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"status {code}"
            self.result.problem = f"its process ended ({cause})"
        if self.result.problem:
            print(f"{self._name} failed: {self.result.problem}", flush=True)
            self._kill()  # Or it would take the device from the others.

    def close(self) -> None:
        self._line.close()
        self._process.join(5)
        self._kill()

    def _kill(self) -> None:
        assert self._process.pid is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # It may not have made its group yet.
        self._process.join()


def _serve(name: str, rules: Rules, line: Connection, started: float) -> None:
    os.setsid()
    turns = _turns(name, rules, started)
    with suppress(EOFError):
        while True:
            line.recv()
            try:
                result = next(turns)
            except Exception as error:
                traceback.print_exc()
                result = Result(problem=f"{type(error).__name__}: {error}")
            line.send(result)


def _turns(name: str, rules: Rules, started: float) -> Iterator[Result]:
    """The first steps and their losses, then each round, then the memory."""
    library, mode = name.split()
    module, result = import_module(MODULES[library]), Result()
    imported = _peak_host_bytes()
    contender = module.Contender(rules.work, rules.device, mode, rules.precision)
    result.losses.append(contender.number(contender.step()))
    result.first_step = time.time() - started
    for number in range(1, rules.checked_steps):
        step = contender.step if number < UNSTEADY_STEPS else contender.steady_step
        result.losses.append(contender.number(step()))
    yield result
    for _ in range(rules.rounds):
        if rules.steps > 1:
            contender.steady_step()  # The other contenders have had the caches.
        result.rounds.append(_milliseconds(contender.step, rules.steps, contender.synchronize))
        yield result
    if rules.device == "cpu":
        result.peak_bytes = _peak_host_bytes() - imported
    else:
        contender.steady_step()
        if mode in ("eager", "default", "tuned"):  # A graph's memory is in a pool of its own.
            result.peak_bytes = contender.peak_gpu_bytes()
    yield result


def _milliseconds(step: Callable[[], Any], steps: int, synchronize: Callable[[], None]) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    synchronize()
    return (time.perf_counter() - start) * 1e3 / steps


def _peak_host_bytes() -> int:
    """On Linux only. `getrusage` would start from the peak of the parent process."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(peak[1]) << 10 if peak else 0
