"""Importing the packages that only an extra installs."""

from importlib import import_module
from typing import Any

from singa.errors import SingaError


class MissingExtraError(SingaError, ImportError):
    """An optional package is not installed."""


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        message = f"{error}; in singa's folder, run: pip install '.[{extra}]'"
        raise MissingExtraError(message, name=error.name) from error
