"""What a check finds, and how it is shown."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

OK, WARNING, PROBLEM = "ok", "warning", "PROBLEM"


class Finding(NamedTuple):
    """A problem stops training, or some way of starting it. A warning may only slow it."""

    level: str
    topic: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        lines = [*self.text.splitlines(), *([f"Fix: {self.fix}"] if self.fix else [])]
        return f"{self.level:8} {self.topic:13} " + f"\n{'':23}".join(lines) + "\n"


def ok(topic: str, text: str) -> Finding:
    return Finding(OK, topic, text)


def warning(topic: str, text: str, fix: str) -> Finding:
    return Finding(WARNING, topic, text, fix)


def problem(topic: str, text: str, fix: str) -> Finding:
    return Finding(PROBLEM, topic, text, fix)


def install(extra: str) -> str:
    return f"in singa's folder, run: pip install '.[{extra}]'"


class Report:
    """It prints at once, since the next check may be the end of the process."""

    def __init__(self, aloud: bool = True) -> None:
        self.findings: list[Finding] = []
        self.aloud = aloud

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.findings.append(finding)
            self._say(str(finding))

    def close(self) -> int:
        """The exit status."""
        levels = [each.level for each in self.findings]
        counts = {"problem": levels.count(PROBLEM), "warning": levels.count(WARNING)}
        totals = (f"{count or 'no'} {what}{'s' * (count != 1)}" for what, count in counts.items())
        self._say(f"\nFound {' and '.join(totals)}.\n")
        return int(PROBLEM in levels)

    def _say(self, text: str) -> None:
        if self.aloud:
            encoding = sys.stdout.encoding or "utf-8"  # Paths and variables may hold any bytes.
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
