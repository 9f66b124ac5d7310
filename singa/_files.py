"""Writing a file so that a crash leaves either the old one or the whole new one."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, on the disk, once the block has ended well."""
    target = os.path.realpath(path)  # A link stays a link.
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f"{_draft_prefix(name)}{os.urandom(6).hex()}.part")
    try:
        with open(draft, "xb") as file:
            with suppress(FileNotFoundError):
                os.chmod(draft, os.stat(target).st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.filename == draft:
            error.filename = os.fspath(path)
        raise
    finally:
        with suppress(OSError):
            os.unlink(draft)
    with suppress(OSError):  # Not every file system can flush a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_drafts(path: str | os.PathLike[str]) -> None:
    """Delete what writers of `path` left behind when they were killed."""
    folder, name = os.path.split(os.path.realpath(path))
    with suppress(OSError):
        for each in os.listdir(folder):
            if each.startswith(_draft_prefix(name)) and each.endswith(".part"):
                os.unlink(os.path.join(folder, each))


def _draft_prefix(name: str) -> str:
    return f".{name[:40]}.{zlib.crc32(os.fsencode(name)):08x}."
