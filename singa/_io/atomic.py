"""Writing a file so that a crash, or another writer, leaves the old one or a whole new one."""

import errno
import fcntl
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str], exclusive: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, on the disk, once the block has ended well.

    Of several writers the last wins. With `exclusive` the first does, and the others get a
    FileExistsError.
    """
    target = os.path.realpath(path)  # A link stays a link.
    folder, name = os.path.split(target)
    prefix = os.path.join(folder, f".{name[:40]}.{zlib.crc32(os.fsencode(name)):08x}.")
    _remove_abandoned_drafts(prefix)
    try:
        with _draft(prefix) as file:
            with suppress(FileNotFoundError):
                os.chmod(file.name, os.stat(target).st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
            _create(file.name, target) if exclusive else os.replace(file.name, target)
    except OSError as error:
        if isinstance(error.filename, str) and error.filename.startswith(prefix):
            error.filename = os.fspath(path)
        raise
    with suppress(OSError):  # Not every file system can flush a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _draft(prefix: str) -> Iterator[BinaryIO]:
    """A new file, with a lock that shows that its writer lives."""
    while True:
        with open(f"{prefix}{os.urandom(6).hex()}.part", "xb") as file:
            try:
                with suppress(OSError):  # Where there are no locks, no draft is ever removed.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if os.path.exists(file.name):  # Or it was taken for abandoned, before the lock.
                    yield file
                    return
            finally:
                with suppress(OSError):
                    os.unlink(file.name)


def _remove_abandoned_drafts(prefix: str) -> None:
    """Those of writers that were killed."""
    folder, start = os.path.split(prefix)
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(start) and name.endswith(".part"):
                with suppress(OSError), open(os.path.join(folder, name), "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(file.name)


def _create(draft: str, target: str) -> None:
    try:
        os.link(draft, target)
    except OSError:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        os.replace(draft, target)  # The file system has no hard links.


@contextmanager
def taking_turns(folder: str) -> Iterator[None]:
    """One process at a time, for files in the folder that must be changed in place."""
    with ExitStack() as stack:
        with suppress(OSError):  # Not every file system can lock a folder.
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
