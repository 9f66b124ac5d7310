"""Fetching a file whose content is known, from several mirrors and by several processes at once."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from singa._io.atomic import replacing
from singa.datasets.transfer import complete
from singa.errors import ArgumentError, DataError


class Content(Protocol):
    @property
    def size(self) -> int:
        """Roughly, in bytes. A download stops at twice this."""

    def is_in(self, path: Path) -> bool: ...


class _ChecksumError(DataError):
    pass


def make_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"cannot make the folder {path}: {error.strerror}") from None
    return path


def fetch(
    path: Path, content: Content, mirrors: Sequence[str], report: Callable[[str], None]
) -> None:
    """Unless `path` has this content, get the file of its name from the first mirror that works."""
    if isinstance(mirrors, str) or not mirrors:
        raise ArgumentError(f"mirrors must be a list of URLs, not {mirrors!r}")
    urls = [f"{mirror.rstrip('/')}/{path.name}" for mirror in mirrors]
    if not content.is_in(path):
        with _writing(path), _partial_file(path, report) as partial:
            if not content.is_in(path):  # Another process may have fetched it meanwhile.
                _fetch_from_any(urls, path, content, partial, report)
                return
            partial.truncate(0)
    report(f"Already Downloaded: {urls[0]}")


def unpack(folder: Path, files: Mapping[str, bytes]) -> None:
    """A new folder appears whole. In an existing one, the files that differ are replaced."""
    with _writing(folder):
        if not os.path.lexists(folder):
            with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as outer:
                _update(draft := make_folder(Path(outer, folder.name)), files)
                with suppress(OSError):  # Another process was first.
                    draft.rename(folder)
        _update(make_folder(folder), files)


def _update(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        path = folder / name
        if not (path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data):
            with replacing(path) as file:
                file.write(data)


def _fetch_from_any(
    urls: list[str], path: Path, content: Content, partial: BinaryIO, report: Callable[[str], None]
) -> None:
    problems = []
    for url in urls:
        report(f"Downloading {url}")
        resumes = _size(partial) > 0
        try:
            try:
                _fetch_from(url, path, content, partial, report)
            except _ChecksumError:
                if not resumes:
                    raise
                # The first bytes may be of another mirror's copy, which is packed differently.
                _fetch_from(url, path, content, partial, report)
            return
        except DataError as error:
            problems.append(f"{url}: {error}")
    if kept := _size(partial):
        problems.append(f"{kept:,} bytes are kept, so run it again to resume")
    raise DataError(f"cannot download {path.name}: {'; '.join(problems)}")


def _fetch_from(
    url: str, path: Path, content: Content, partial: BinaryIO, report: Callable[[str], None]
) -> None:
    complete(partial, url, 2 * content.size + 1024, report)
    with replacing(path) as draft:
        partial.seek(0)
        shutil.copyfileobj(partial, draft)
        draft.flush()
        partial.truncate(0)
        if not content.is_in(Path(draft.name)):
            raise _ChecksumError("the checksum is wrong")


@contextmanager
def _partial_file(path: Path, report: Callable[[str], None]) -> Iterator[BinaryIO]:
    """The bytes that have come so far, for one process at a time. It is kept unless it is empty."""
    # Each user has their own, as none may write or delete another's in /tmp.
    name = path.with_name(f".{path.name}.{os.getuid()}.partial")
    while True:
        with open(os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                report(f"Waiting for another process to download {path.name}")
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:  # Clusters' file systems may have no locks. Then nothing is shared.
                name.unlink(missing_ok=True)
                with tempfile.TemporaryFile(dir=path.parent) as private:
                    yield private
                return
            if not (name.exists() and os.path.samestat(name.stat(), os.fstat(file.fileno()))):
                continue  # The process that held the lock has deleted it.
            try:
                yield file
            finally:
                if not _size(file):
                    name.unlink()
            return


def _size(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror}") from None
