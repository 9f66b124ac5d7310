"""Fetching a file whose content is known."""

import http.client
import os
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from singa._files import replacing
from singa.errors import ArgumentError, DataError

_TIMEOUT_SECONDS = 60


class Content(Protocol):
    @property
    def size(self) -> int:
        """Roughly, in bytes. A download stops at twice this."""

    def is_in(self, path: Path) -> bool: ...


def make_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"cannot make the folder {path}: {error.strerror}") from None
    return path


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """`replacing`, with a DataError for a failure."""
    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror}") from None


def fetch(
    path: Path, content: Content, mirrors: Sequence[str], report: Callable[[str], None]
) -> None:
    """Unless `path` has this content, get the file of its name from the first mirror that works."""
    if isinstance(mirrors, str) or not mirrors:
        raise ArgumentError(f"mirrors must be a list of URLs, not {mirrors!r}")
    urls = [f"{mirror.rstrip('/')}/{path.name}" for mirror in mirrors]
    if content.is_in(path):
        report(f"Already Downloaded: {urls[0]}")
        return
    problems = []
    for url in urls:
        report(f"Downloading {url}")
        try:
            with writing(path) as draft:
                draft.write(_get(url, 2 * content.size + 1024))
                draft.flush()
                if not content.is_in(Path(draft.name)):
                    raise DataError("the checksum is wrong")
            return
        except DataError as error:
            problems.append(f"{url}: {error}")
    raise DataError(f"cannot download {path.name}: {'; '.join(problems)}")


def _get(url: str, most: int) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            return bytes(response.read(most))
    except urllib.error.HTTPError as error:
        with error:  # It is also the open response.
            raise DataError(str(error)) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(str(error)) from None
