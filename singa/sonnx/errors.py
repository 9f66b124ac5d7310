"""The exception for what one side can express and the other cannot."""

import warnings
from collections.abc import Iterable

from singa.errors import SingaError


class UnsupportedError(SingaError, ValueError, NotImplementedError):
    """A sound model has operators or types that cannot be imported, or exported."""


def warn_of_ignored(function: str, keywords: Iterable[str], reason: str = "") -> None:
    """SINGA's programs may pass any keyword, so one that does nothing cannot be an error."""
    if names := sorted(keywords):
        warnings.warn(
            f"{function} ignores {', '.join(names)}{reason}", RuntimeWarning, stacklevel=3
        )
