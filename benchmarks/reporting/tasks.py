"""What a report runs, the most telling first, and how each outcome is judged."""

import json
import math
import re
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import util
from pathlib import Path
from typing import Any, NamedTuple

from reporting import machine
from reporting.processes import Ending

PASSED, FAILED, TIMED_OUT, SKIPPED, NOT_RUN = "passed", "failed", "timed out", "skipped", "not run"
PARTS = {
    "start": "the doctor, and the demo on two NCCL ranks, under MPI and under multiprocessing",
    "speed": "ResNet-50 in TF32 and the MNIST network, beside PyTorch",
    "tests": "the GPU and NCCL tests",
    "mnist": "real MNIST to 98% on two NCCL ranks, in both ways (needs --data)",
    "bfloat16": "ResNet-50 in bfloat16, at batches 32 and 256, beside PyTorch",
    "gpt": "GPT-2 124M in bfloat16, beside torch.compile",
    "kernels": "each hot kernel against the floor that memory sets",
    "cifar10": "cifar10_multiprocess.py for as many epochs as fit (needs --data)",
}
PUBLISHED_CIFAR10 = {0: 0.44, 10: 0.845}  # SINGA's accuracy after these epochs.

_PYTHON, _EXAMPLES = sys.executable, "examples/autograd"
# A rank that waits in vain says for what, before the task's deadline.
_ON_RANKS = ("SINGA_SHARE_GPU", "1"), ("SINGA_TIMEOUT", "60")
_PYTEST = (
    *(_PYTHON, "-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider", "--tb=short", "--color=no"),
    *("-W", "ignore::UserWarning:singa.backend.cpu.backend"),  # That oneDNN is missing.
    *(("-p", "xdist") if util.find_spec("xdist") else ()),
)
_FOR_PYTEST = (
    ("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1"),  # Others' plug-ins warn, and warnings are errors.
    ("PYTHONWARNINGS", "ignore::UserWarning:singa.backend.cpu.backend"),
    ("OMP_NUM_THREADS", "2"),
)


class Verdict(NamedTuple):
    status: str
    summary: str = ""
    figures: Any = None


def _by_status(ending: Ending) -> Verdict:
    if ending.status is None:
        return Verdict(TIMED_OUT, f"stopped after {ending.seconds:.0f} s")
    if ending.status < 0:
        return Verdict(FAILED, f"its process ended ({signal.strsignal(-ending.status)})")
    return Verdict(FAILED, _last_line(ending)) if ending.status else Verdict(PASSED)


def _last_line(ending: Ending) -> str:
    return ending.output.strip().rpartition("\n")[2].strip("= ")


class Task(NamedTuple):
    part: str
    name: str
    command: Sequence[str]
    seconds: float
    judge: Callable[[Ending], Verdict] = _by_status
    variables: Sequence[tuple[str, str]] = ()
    lacks: str = ""
    """Why it cannot run on this machine."""
    least_seconds: float = 10
    """With less left, it is not begun."""


def build() -> Task:
    return Task("set-up", "build", [_PYTHON, "setup.py", "build_ext", "--inplace"], 400)


def find_gpu() -> Task:
    def judge(ending: Ending) -> Verdict:
        name = re.search(r"^GPU: (.+)", ending.output, re.MULTILINE)
        return Verdict(PASSED, name[1]) if name and ending.status == 0 else _by_status(ending)

    return Task("set-up", "gpu", [_PYTHON, machine.__file__], 90, judge)


def collect(paths: Sequence[str]) -> Task:
    """Its figures are the files that have tests for a GPU."""

    def judge(ending: Ending) -> Verdict:
        files = re.findall(r"^(test/\S+\.py): \d+$", ending.output, re.MULTILINE)
        files.sort(key=lambda each: (not each.startswith("test/gpu"), "test/dist" not in each))
        broken = re.findall(r"^ERROR (test/\S+)", ending.output, re.MULTILINE)
        if broken:
            return Verdict(FAILED, f"cannot import {', '.join(broken)}", files)
        if ending.status != 0:
            return _by_status(ending)._replace(figures=files)
        return Verdict(PASSED if files else FAILED, f"files with GPU tests: {len(files)}", files)

    command = [*_PYTEST, "--collect-only", "-qq", *paths]
    lacks = _lacking("pytest", "hypothesis", "cloudpickle")
    return Task("tests", "collect", command, 180, judge, _FOR_PYTEST, lacks)


def test_file(path: str, scratch: Path) -> Task:
    def judge(ending: Ending) -> Verdict:
        failures = re.findall(r"^(?:FAILED|ERROR) \S+?::(.+)", ending.output, re.MULTILINE)
        if ending.status not in (0, 1):
            begun = re.findall(r"^\S+\.py::(\S+)", ending.output, re.MULTILINE)
            verdict = _by_status(ending)
            return verdict._replace(summary=" in ".join([verdict.summary, *begun[-1:]]))
        totals = re.sub(r", \d+ deselected| in [\d.]+s.*", "", _last_line(ending))
        status = FAILED if ending.status else PASSED if "passed" in totals else SKIPPED
        return Verdict(status, totals, failures)

    command = [*_PYTEST, "-v", "--basetemp", str(scratch / path.replace("/", "-")), path]
    return Task("tests", path, command, 240, judge, (*_FOR_PYTEST, ("COLUMNS", "250")))


def fixed_tasks(data: Path | None, scratch: Path, contender_seconds: int) -> list[Task]:
    """All but the set-up and the tests."""
    step = partial(_step, scratch, contender_seconds)
    sample = machine.ROOT / "singa/datasets/mnist_sample"
    bfloat16 = "resnet50 --precision bf16 --ours graph --modes compile"
    gpt2 = "gpt --layers 12 --width 768 --heads 12 --length 1024 --vocabulary 50304 --steps 10"
    return [
        Task("start", "doctor", [_PYTHON, "-m", "singa", "doctor"], 150, _doctor),
        *_mnist("start", "demo", sample, 120, target=0.9, images=5000),
        step("speed", "step-resnet50", "resnet50 --modes tuned graph compile"),
        step("speed", "step-mnist", "mnist --ours graph --modes graph --steps 300"),
        *_mnist("mnist", "mnist", data, 250, target=0.98, images=60000),
        step("bfloat16", "step-bf16-32", bfloat16),
        step("bfloat16", "step-bf16-256", f"{bfloat16} --batch 256 --steps 10"),
        step("gpt", "step-gpt2", f"{gpt2} --precision bf16 --ours graph --modes compile"),
        *(_kernels(precision) for precision in ("tf32", "bf16")),
        _cifar10(data),
    ]


def _lacking(*modules: str) -> str:
    missing = [name for name in modules if not util.find_spec(name)]
    return f"needs {', '.join(missing)}" if missing else ""


def _doctor(ending: Ending) -> Verdict:
    problems = re.findall(r"^PROBLEM +(.+)", ending.output, re.MULTILINE)
    verdict = _by_status(ending)
    summary = "; ".join(" ".join(each.split()) for each in problems)
    return verdict._replace(summary=summary or verdict.summary or _last_line(ending))


def _step(scratch: Path, seconds: int, part: str, name: str, arguments: str) -> Task:
    results = scratch / f"{name}.json"

    def judge(ending: Ending) -> Verdict:
        figures = json.loads(results.read_text())["contenders"] if results.exists() else None
        verdict = _by_status(ending)._replace(figures=figures)
        failed = [name for name, each in (figures or {}).items() if each["problem"]]
        return verdict._replace(summary=f"failed: {', '.join(failed)}") if failed else verdict

    command = [_PYTHON, "benchmarks/step.py", *arguments.split(), "--device", "cuda"]
    command += ["--deadline", str(seconds), "--json", str(results)]
    return Task(part, name, command, 450, judge, least_seconds=120)  # If cut off, it has nothing.


def _kernels(precision: str) -> Task:
    def judge(ending: Ending) -> Verdict:
        table = re.findall(r"^\|.*\|$", ending.output, re.MULTILINE)
        return _by_status(ending)._replace(figures=table)

    command = [_PYTHON, "benchmarks/kernels.py", "--precision", precision]
    return Task("kernels", f"kernels-{precision}", command, 200, judge)


def _mnist(
    part: str, name: str, data: Path | None, seconds: float, target: float, images: int
) -> list[Task]:
    def judge(ending: Ending) -> Verdict:
        accuracies = _accuracies(ending)
        if ending.status != 0:
            return _by_status(ending)._replace(figures=accuracies)
        if problem := _doubt(ending, 2, images):
            return Verdict(FAILED, problem, accuracies)
        best = max(accuracies[-3:], default=0)
        summary = f"{best:.2%} at best in the last 3 of {len(accuracies)} epochs"
        status = PASSED if best >= target else FAILED
        return Verdict(status, f"{summary}; the target is {target:.0%}", accuracies)

    flags = "--device", "cuda", "--data", str(data), "--epochs", "10"
    lacks, launcher = "" if data else "needs --data", machine.mpiexec()
    launched = [launcher or "mpiexec", "-n", "2", _PYTHON, f"{_EXAMPLES}/mnist_dist.py", *flags]
    forked = [_PYTHON, f"{_EXAMPLES}/mnist_multiprocess.py", *flags]
    lacks_mpi = lacks or (_lacking("mpi4py") if launcher else "needs mpiexec")
    return [
        Task(part, f"{name}-mpi", launched, seconds, judge, _ON_RANKS, lacks_mpi),
        Task(part, f"{name}-multiprocessing", forked, seconds, judge, _ON_RANKS, lacks),
    ]


def _cifar10(data: Path | None) -> Task:
    def judge(ending: Ending) -> Verdict:
        """Running out of time is its usual end."""
        accuracies = _accuracies(ending)
        if ending.status or not accuracies:
            return _by_status(ending)._replace(figures=accuracies)
        if problem := _doubt(ending, 4, 50000):
            return Verdict(FAILED, problem, accuracies)
        summary = "; ".join(
            f"{accuracies[epoch]:.1%} after epoch {epoch}"
            + (f" (SINGA: {PUBLISHED_CIFAR10[epoch]:.1%})" if epoch in PUBLISHED_CIFAR10 else "")
            for epoch in sorted({0, len(accuracies) - 1})
        )
        if ending.status is None:
            summary += f"; stopped after {ending.seconds:.0f} s"
        learns = accuracies[-1] > 0.2  # Twice what guessing gives.
        return Verdict(PASSED if learns else FAILED, summary, accuracies)

    command = [_PYTHON, f"{_EXAMPLES}/cifar10_multiprocess.py", "--device", "cuda"]
    command += ["--data", str(data), "--epochs", str(max(PUBLISHED_CIFAR10) + 1)]
    lacks = "" if data and any(data.glob("cifar-10*")) else "needs --data with CIFAR-10's folder"
    return Task("cifar10", "cifar10", command, 500, judge, _ON_RANKS, lacks)


def _accuracies(ending: Ending) -> list[float]:
    return [float(each) for each in re.findall(r"Evaluation accuracy = ([\d.]+)", ending.output)]


def _doubt(ending: Ending, ranks: int, images: int) -> str:
    """Why the accuracies do not count, if they do not."""
    said = re.search(r"^Device: .*", ending.output, re.MULTILINE)
    meant = rf"cuda:0, ranks: {ranks}, transport: NCCL.* {images} training"
    if not (said and re.search(meant, said[0])):
        found = said[0] if said else "it does not say what it was"
        return f"this was not {ranks} NCCL ranks on {images} images: {found}"
    # A GPU that writes nothing gives zeros for logits and labels alike, and so 100%.
    losses = re.findall(r"Training loss = ([^,]+),", ending.output)
    if not (losses and all(0 < float(each) < math.inf for each in losses)):
        return f"the training losses are {', '.join(losses) or 'missing'}"
    return ""
