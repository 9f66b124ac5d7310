"""Checks that load native libraries, each in a process of its own: it may crash, or never end."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from singa._core.process import set_alarm
from singa.doctor.findings import Finding, problem

_MARK = "singa-finding:"
_LAUNCHER_VARIABLES = "PMI_", "PMIX_", "OMPI_COMM_WORLD_", "SLURM_STEP_", "TORCHELASTIC_"
_GRACE_SECONDS = 2


def run(command: Sequence[str], seconds: float) -> tuple[int | None, str]:
    """The exit status, which is None if the time ran out, and the output. It is no rank."""
    process = subprocess.Popen(
        command,
        env={k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_VARIABLES)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=seconds)[0]
        return process.returncode, output.decode(errors="replace")
    except subprocess.TimeoutExpired as late:
        return None, (late.output or b"").decode(errors="replace")
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # Inside a driver, it may not even die.
                process.communicate(timeout=_GRACE_SECONDS)


def apart(
    check: Callable[..., Iterable[Finding]], topic: str, fix: str, seconds: float, *arguments: Any
) -> list[Finding]:
    """What `check(*arguments)` finds. If it does not finish, that is a problem with this fix."""
    request = json.dumps([check.__module__, check.__name__, arguments, seconds])
    program = f"from {__name__} import serve; serve()"
    status, output = run([sys.executable, "-c", program, request], seconds)
    findings, noise = [], []
    for line in filter(str.strip, output.splitlines()):
        if line.startswith(_MARK):
            findings.append(Finding(*json.loads(line.removeprefix(_MARK))))
        else:
            noise.append(line.strip())
    if status is None:
        what = f"the check did not end within {seconds:g} s"
        fix = f"if this host is only slow, raise --timeout; otherwise {fix}"
    elif status:
        what = (
            f"the check crashed: {signal.strsignal(-status)}" if status < 0 else "the check failed"
        )
    else:
        return findings
    return [*findings, problem(topic, "\n".join([what, *noise[-3:]]), fix)]


def tell(findings: Iterable[Finding]) -> None:
    for finding in findings:
        os.write(1, f"\n{_MARK}{json.dumps(finding)}\n".encode())


def serve() -> None:
    module, name, arguments, seconds = json.loads(sys.argv[1])
    set_alarm(seconds + _GRACE_SECONDS, "\n", status=1)  # The doctor itself may have been killed.
    tell(getattr(import_module(module), name)(*arguments))
