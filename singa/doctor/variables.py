"""The SINGA_* variables."""

import difflib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from singa._runtime import environment
from singa.doctor.findings import Finding, ok, problem, warning
from singa.errors import ArgumentError


def _timeline() -> None:
    path = Path(os.environ["SINGA_TIMELINE"])
    in_writable_folder = os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)
    if path.name and (os.path.isdir(path) or not in_writable_folder):
        raise ArgumentError(f"SINGA_TIMELINE={str(path)!r} is not a file that can be written")


READERS: dict[str, Callable[[], object]] = {
    "SINGA_DETERMINISTIC": environment.deterministic,
    "SINGA_DEVICE": environment.cpu_only,
    "SINGA_FUSE": environment.fuse,
    "SINGA_ONEDNN": environment.onednn,
    "SINGA_PRECISION": environment.precision,
    "SINGA_SHARE_GPU": environment.share_gpu,
    "SINGA_TIMELINE": _timeline,
    "SINGA_TIMEOUT": environment.timeout,
    "SINGA_TRANSPORT": environment.host_transport,
}


def values() -> str:
    return " ".join(f"{name}={os.environ[name]}" for name in READERS if name in os.environ)


def check() -> Iterator[Finding]:
    """It unsets those that are wrong, which would otherwise fail every later check too."""
    for name in sorted(os.environ):
        if name in READERS:
            try:
                READERS[name]()
            except ArgumentError as error:
                del os.environ[name]
                yield problem("Variables", str(error), f"correct or unset {name}")
        elif name.upper().startswith("SINGA_") and not name.startswith("SINGA_TEST_"):
            similar = difflib.get_close_matches(name.upper(), READERS, 1, cutoff=0.75)
            fix = f"rename it to {similar[0]}" if similar else "unset it"
            yield warning("Variables", f"singa does not read {name}", fix)
    yield ok("Variables", values() or "no SINGA_* variable is in effect")
