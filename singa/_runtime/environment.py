"""The SINGA_* environment variables. Each is read when it is needed, never at import."""

import math
import os

from singa.errors import ArgumentError


def _choice(name: str, *choices: str) -> str:
    """The variable's value; the first choice if it is unset or empty."""
    value = os.environ.get(name, "").strip().lower() or choices[0]
    if value not in choices:
        raise ArgumentError(f"{name}={os.environ[name]!r} is not one of {', '.join(choices)}")
    return value


def cpu_only() -> bool:
    return _choice("SINGA_DEVICE", "cuda", "cpu") == "cpu"


def share_gpu() -> bool:
    return _choice("SINGA_SHARE_GPU", "0", "1") == "1"


PRECISIONS = "tf32", "fp32", "bf16"
chosen_precision: str | None = None
"""The program's choice, which prevails over the variable."""


def precision() -> str:
    return chosen_precision or _choice("SINGA_PRECISION", *PRECISIONS)


def fuse() -> bool:
    return _choice("SINGA_FUSE", "1", "0") == "1"


def deterministic() -> bool:
    return _choice("SINGA_DETERMINISTIC", "0", "1") == "1"


def onednn() -> str | None:
    """The user's own build of oneDNN."""
    path = os.environ.get("SINGA_ONEDNN")
    if path and not os.path.isfile(path):
        raise ArgumentError(f"SINGA_ONEDNN={path!r} is not a file, such as lib/libdnnl.so.3")
    return os.path.abspath(path) if path else None


def host_transport() -> str:
    return _choice("SINGA_TRANSPORT", "auto", "shm", "mpi")


def timeout() -> float:
    text = os.environ.get("SINGA_TIMEOUT", "").strip() or "600"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ArgumentError(f"SINGA_TIMEOUT={text!r} is not a positive number of seconds")
    return seconds
