"""A report's three files: report.json, which a later run continues, report.md and log.txt."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from reporting import targets
from reporting.tasks import PARTS, PASSED

_MOST_FAILURES = 10  # Listed for a test file. The log has the others.
_FORMAT = 1


class Document:
    """`facts` describe the machine and the source, and `results` has an entry for each task."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.facts: dict[str, Any] = {}
        self.results: dict[str, dict[str, Any]] = {}
        if (path := folder / "report.json").exists():
            stored = json.loads(path.read_bytes())
            if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
                raise ValueError("its report.json is not a report of this program")
            self.facts, self.results = stored["facts"], stored["results"]
        folder.mkdir(parents=True, exist_ok=True)

    def log(self, heading: str, text: str) -> None:
        with open(self.folder / "log.txt", "a", encoding="utf-8", errors="replace") as file:
            file.write(f"\n##### {heading}\n{text}\n")

    def save(self) -> None:
        stored = {"format": _FORMAT, "facts": self.facts, "results": self.results}
        page = "\n\n".join([self.summary(), *self._details()])
        for name, text in ("report.json", json.dumps(stored, indent=1)), ("report.md", page):
            draft = self.folder / f".{name}"
            draft.write_text(text + "\n", encoding="utf-8", errors="replace")
            draft.replace(self.folder / name)

    def summary(self) -> str:
        stand_in, gpu = self.facts["stand_in"], self.facts.get("gpu")
        if stand_in:
            opening = (
                f"**This report was made over {stand_in}, not on a GPU.** It shows that the report"
                " runs. Its results say nothing of a GPU, and it gives no times or ratios."
            )
        else:
            opening = f"On {_text(gpu)}." if gpu else "**No GPU has been started.**"
        sections = ["# singa's GPU report", opening]
        if missing := [name for name, found in self.facts["software"].items() if not found]:
            sections.append(f"This machine lacks: {', '.join(missing)}.")
        if earlier := [name for name, each in self.results.items() if self._is_stale(each)]:
            sections.append(f"{len(earlier)} results, marked below, are of an earlier source.")
        sections += ["## Targets", _table(targets.HEADINGS, targets.rows(self.results, stand_in))]
        return "\n\n".join([*sections, "## Parts", _table(("Part", "Tasks"), self._parts())])

    def _is_stale(self, result: dict[str, Any]) -> bool:
        return bool(result["seconds"] and result["source"] != self.facts["source"])

    def _of(self, part: str) -> dict[str, dict[str, Any]]:
        return {name: each for name, each in self.results.items() if each["part"] == part}

    def _parts(self) -> Iterator[tuple[str, str]]:
        for part in "set-up", *PARTS:
            counts = Counter(each["status"] for each in self._of(part).values())
            yield part, ", ".join(f"{count} {status}" for status, count in counts.items())

    def _details(self) -> Iterator[str]:
        for part in "set-up", *PARTS:
            results = self._of(part)
            yield f"## {part}"
            rows = (
                (
                    name + " (earlier source)" * self._is_stale(each),
                    each["status"] if each["status"] == PASSED else f"**{each['status']}**",
                    f"{each['seconds']:.0f}",
                    _text(each["summary"]),
                )
                for name, each in results.items()
            )
            yield _table(("Task", "Result", "Seconds", "Summary"), rows)
            for name, each in results.items():
                if each["figures"] and (text := self._figures(name, each["figures"])):
                    yield from (f"### {name}", text)
        yield "## Machine"
        facts = {"Source": self.facts["source"], **self.facts["software"], **self.facts["settings"]}
        yield _table(("", ""), ((key, _text(value or "missing")) for key, value in facts.items()))

    def _figures(self, name: str, figures: Any) -> str:
        if name.startswith("test/"):
            return "\n".join(f"- {_text(each)}" for each in figures[:_MOST_FAILURES])
        if name.startswith("step-"):
            headings = "Contender", "ms a step", "Range", "Peak MiB", "First step, s", "Problem"
            return _table(headings, (self._contender(*each) for each in figures.items()))
        if name.startswith("collect") or self.facts["stand_in"]:
            return ""
        if name.startswith("kernels-"):
            return "\n".join(figures)
        return "Accuracy after each epoch: " + ", ".join(f"{each:.2%}" for each in figures)

    def _contender(self, name: str, result: dict[str, Any]) -> tuple[str, ...]:
        if self.facts["stand_in"] or not (rounds := result["rounds"]):
            return name, "", "", "", "", _text(result["problem"])
        times = f"{statistics.median(rounds):.3f}", f"{min(rounds):.3f} to {max(rounds):.3f}"
        peak, first = str(result["peak_bytes"] >> 20 or ""), f"{result['first_step']:.1f}"
        return name, *times, peak, first, _text(result["problem"])


def _text(text: str) -> str:
    """A program's words, on one line, and not taken for Markdown."""
    return re.sub(r"([\\`*_|<\[])", r"\\\1", " ".join(text.split())[:400])


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
