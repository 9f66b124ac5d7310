"""Build singa in place, check it on this machine's GPU, time it beside PyTorch, and report.

It needs no network and installs nothing. OUT gets report.md, report.json and log.txt, which are
brought up to date after every task. Run it again with the same OUT to go on with what is left.
The status is 0 if every chosen task has passed or is skipped for want of a tool or data, whether
or not the targets for speed were met.

The parts, each of under 9 minutes:
"""

import argparse
import math
import os
import resource
import shlex
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reporting import machine, processes, tasks
from reporting.document import Document
from reporting.tasks import FAILED, NOT_RUN, PARTS, PASSED, SKIPPED, TIMED_OUT, Task, Verdict

PART_SECONDS = 520  # With the set-up, for the first. Ending a task takes up to 6 more.


class Report:
    def __init__(self, args: argparse.Namespace, document: Document, scratch: Path) -> None:
        self._args, self._document, self._scratch = args, document, scratch
        self._part_began = time.monotonic()
        self._end = self._part_began + 60 * args.minutes
        self._writing = threading.Lock()
        self.interrupted = threading.Event()
        self.outcomes: list[str] = []
        """The status of each chosen task so far."""

    def run(self, fixed: list[Task]) -> None:
        for task in [*fixed, tasks.collect([])]:
            self._list(task)
        if not self._set_up():
            return
        for part in PARTS:
            before = len(self.outcomes)
            if part == "tests":
                self._run_tests()
            else:
                for task in fixed:
                    if task.part == part and self._is_chosen(task):
                        self._continue(task)
            if len(self.outcomes) > before:
                self._part_began = time.monotonic()

    def _set_up(self) -> bool:
        for task in [tasks.build()] * self._args.build + [tasks.find_gpu()]:
            if (verdict := self._run(task)).status != PASSED:
                return False
        if (earlier := self._document.facts.setdefault("gpu", verdict.summary)) != verdict.summary:
            self._record(task, Verdict(FAILED, f"this report is of {earlier}; use another OUT"))
            self.outcomes.append(FAILED)
            return False
        self._document.save()
        return True

    def _run_tests(self) -> None:
        only = self._args.only
        paths = [] if not only or "tests" in only else [each for each in only if _is_test(each)]
        if only and "tests" not in only and not paths:
            return
        collect = tasks.collect(paths)
        if paths:  # The whole part is still to be collected.
            collect = collect._replace(name="collect-chosen")
        files = [tasks.test_file(each, self._scratch) for each in self._run(collect).figures or []]
        for task in files:
            self._list(task)
        with ThreadPoolExecutor(self._args.jobs) as pool:
            list(pool.map(self._continue, files))

    def _is_chosen(self, task: Task) -> bool:
        return not self._args.only or task.part in self._args.only or task.name in self._args.only

    def _list(self, task: Task) -> None:
        if task.name not in self._document.results:
            self._record(task, Verdict(NOT_RUN, task.lacks))

    def _continue(self, task: Task) -> None:
        known = self._document.results[task.name]
        is_current = known["source"] == self._document.facts["source"]
        if self._args.again or not is_current or known["status"] in (NOT_RUN, SKIPPED):
            self._run(task)
        else:
            self.outcomes.append(known["status"])

    def _run(self, task: Task) -> Verdict:
        left = min(self._part_began + PART_SECONDS, self._end) - time.monotonic()
        seconds = 0.0
        if task.lacks:
            verdict = Verdict(SKIPPED, task.lacks)
        elif left < task.least_seconds or self.interrupted.is_set():
            verdict = Verdict(NOT_RUN, "no time was left")
        else:
            self._say(f"{task.name}: started")
            variables = machine.environment() | dict(task.variables)
            ending = processes.run(
                task.command, machine.ROOT, variables, min(task.seconds, left), self.interrupted
            )
            verdict, seconds = task.judge(ending), ending.seconds
            if verdict.status == TIMED_OUT and seconds < task.seconds:
                verdict = verdict._replace(status=NOT_RUN, summary="time ran out before its end")
            with self._writing:
                heading = f"{task.name}: {verdict.status}\n$ {shlex.join(task.command)}"
                self._document.log(heading, ending.output)
        self._say(f"{task.name}: {verdict.status} ({seconds:.0f} s) {verdict.summary:.200}")
        if seconds or not self._document.results.get(task.name, {}).get("seconds"):
            self._record(task, verdict, seconds)  # What has not run replaces no result.
        self.outcomes.append(verdict.status)
        return verdict

    def _record(self, task: Task, verdict: Verdict, seconds: float = 0) -> None:
        with self._writing:
            source = self._document.facts["source"]
            entry = {"part": task.part, "seconds": seconds, "source": source, **verdict._asdict()}
            self._document.results[task.name] = entry
            self._document.save()

    def _say(self, line: str) -> None:
        with self._writing:
            print(line, flush=True)


def _is_test(name: str) -> bool:
    return name.startswith("test/") and (machine.ROOT / name).exists()


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parts = "".join(f"\n  {name:9} {meaning}" for name, meaning in PARTS.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}{parts}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="a folder")
    add("--only", nargs="+", metavar="NAME", help="parts, tasks, or paths such as test/gpu")
    add("--again", action="store_true", help="also run the tasks that have a result")
    add("--data", type=Path, metavar="DIR", help="has MNIST's files, and CIFAR-10's folder")
    add("--minutes", type=_positive, default=math.inf, help="stop after this long in all")
    jobs = min(max((os.cpu_count() or 1) // 2, 1), 8)
    add("--jobs", type=_positive, default=jobs, help=f"test files at once; default: {jobs}")
    meaning = "seconds for a contender's turn in a benchmark; default: 80"
    add("--deadline", type=_positive, default=80, help=meaning)
    add("--no-build", dest="build", action="store_false", help="singa is built in place already")
    return parser


def _open_document(folder: Path) -> Document:
    document, stand_in = Document(folder), machine.stand_in()
    if (earlier := document.facts.get("stand_in", stand_in)) != stand_in:
        raise ValueError(f"it has a report of {earlier or 'a GPU'}")
    settings = {key: os.environ[key] for key in os.environ if key.startswith(("SINGA_", "NCCL_"))}
    document.facts |= {"stand_in": stand_in, "source": machine.source_digest()}
    document.facts |= {"software": machine.software(), "settings": settings}
    document.save()
    return document


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.data and not args.data.is_dir():
        parser.error(f"--data {args.data} is not a folder")
    with tempfile.TemporaryDirectory(prefix="singa-") as scratch:
        fixed = tasks.fixed_tasks(args.data and args.data.resolve(), Path(scratch), args.deadline)
        names = list(dict.fromkeys([*PARTS, *(task.name for task in fixed)]))
        if unknown := [each for each in args.only or () if not (each in names or _is_test(each))]:
            parser.error(f"{unknown[0]} is no path under test/, and none of: {', '.join(names)}")
        try:
            document = _open_document(args.out)
        except (OSError, ValueError) as error:
            parser.error(f"cannot use {args.out}: {error}")
        report = Report(args, document, Path(scratch))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A task that hangs is aborted.
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, lambda *_: report.interrupted.set())
        report.run(fixed)
    print(f"\n{document.summary()}\n\nThe whole report is {args.out / 'report.md'}.")
    if NOT_RUN in report.outcomes:
        print("Some tasks have not run. The same command, without --again, goes on with them.")
    return int(not set(report.outcomes) <= {PASSED, SKIPPED})


if __name__ == "__main__":
    sys.exit(main())
