"""Getting the rest of a gzipped file from one URL, with progress, over connections that break."""

import gzip
import http.client
import os
import sys
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from typing import Any, BinaryIO

from singa.errors import DataError

_TIMEOUT_SECONDS = 60
_MOST_CONNECTIONS = 20
_LOG_SECONDS, _TERMINAL_SECONDS = 10, 0.2  # Between two reports of progress.
_PIECE_BYTES = 1 << 18


class _CutError(DataError):
    pass


def complete(file: BinaryIO, url: str, most: int, report: Callable[[str], None]) -> None:
    """Append what `file` lacks, up to about `most` bytes. Reconnect for as long as that gains any.

    The network's failures are DataErrors, and the disk's are OSErrors.
    """
    for remaining in reversed(range(_MOST_CONNECTIONS)):
        start = file.seek(0, os.SEEK_END)
        try:
            return _receive(file, url, most, report)
        except _CutError as error:
            if not remaining or file.seek(0, os.SEEK_END) <= start:
                raise
            report(f"Resuming, as {error}")


def _receive(file: BinaryIO, url: str, most: int, report: Callable[[str], None]) -> None:
    if (response := _open(url, file.tell())) is None:
        return
    with response, closing(_Progress(report)) as progress:
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            file.truncate(file.seek(0))
        length = response.headers.get("Content-Length", "")
        total = file.tell() + int(length) if length.isdecimal() else None
        while file.tell() < most:
            with _naming_a_cut(file.tell(), total):
                piece = response.read1(_PIECE_BYTES)
                if not piece and (_ends_early(file) if total is None else file.tell() < total):
                    raise EOFError
            if not piece:
                return
            file.write(piece)
            file.flush()
            progress.update(file.tell(), total)


def _open(url: str, start: int) -> Any:
    """The response, or None if the server has nothing from `start` on."""
    try:
        request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
        return urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        with error:  # It is also the open response.
            if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return None
            raise DataError(str(error)) from None
    except ConnectionError:  # One that cannot be made at all is a URLError.
        raise _CutError("the connection was cut before the server answered") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(str(error)) from None


@contextmanager
def _naming_a_cut(received: int, total: int | None) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, http.client.HTTPException) as error:
        stalled = isinstance(error, TimeoutError)
        what = f"stalled for {_TIMEOUT_SECONDS} s" if stalled else "was cut"
        of = "" if total is None else f" of {total:,}"
        raise _CutError(f"the connection {what} after {received:,}{of} bytes") from None


def _ends_early(file: BinaryIO) -> bool:
    """If a server gives no length, only the gzip stream can tell a cut from the end."""
    file.seek(0)
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as unzipped:
            unzipped.seek(0, os.SEEK_END)
    except EOFError:
        return True
    except (gzip.BadGzipFile, zlib.error):
        return False
    return not file.tell()


class _Progress:
    """A line that is redrawn on a terminal. A log, or a program's own `report`, gets a few."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report, self._redraws = report, report is print and sys.stdout.isatty()
        self._started = self._shown = time.monotonic()
        self._first: int | None = None
        self._width = 0

    def update(self, received: int, total: int | None) -> None:
        from tqdm import tqdm  # Only its format: a bar starts a thread, and programs fork later.

        now, self._first = time.monotonic(), self._first or received
        if now - self._shown < (_TERMINAL_SECONDS if self._redraws else _LOG_SECONDS):
            return
        self._shown = now
        line = tqdm.format_meter(
            received, total, now - self._started, ascii=True, unit="B", unit_scale=True,
            initial=self._first,
        )  # fmt: skip
        if self._redraws:
            self._width = max(self._width, len(line))
            print(f"\r{line:{self._width}}", end="", flush=True)
        else:
            self._report(line)

    def close(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", flush=True)
