"""Reading files and tar archives into memory, within limits, with errors that name the file."""

import gzip
import io
import os
import tarfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from singa.errors import DataError

LARGEST_BYTES = 512 << 20  # Of a file once it is unpacked. CIFAR's archives have 186 MB.
MOST_MEMBERS = 1000

_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def reading(what: str | os.PathLike[str]) -> Iterator[None]:
    """Whatever goes wrong inside becomes a DataError about `what`."""
    try:
        yield
    except EOFError:
        problem = "it is truncated"
    except (gzip.BadGzipFile, zlib.error) as error:
        problem = f"it is damaged ({error})"
    except OSError as error:
        problem = error.strerror or str(error)
    except DataError as error:
        problem = str(error)
    else:
        return
    raise DataError(f"cannot read {os.fspath(what)}: {problem}") from None


@contextmanager
def unzipped(path: str | os.PathLike[str]) -> Iterator[io.BufferedIOBase]:
    """A file's content says whether it is gzipped, since names often lie."""
    with reading(path), open(path, "rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file


def read_file(path: Path) -> bytes:
    with reading(path):
        _check_size(path.stat().st_size)
        return path.read_bytes()


def read_members(path: Path, names: Collection[str]) -> dict[str, bytes]:
    """The plain files with these names, from any folder of a tar archive, gzipped or not."""
    with unzipped(path) as file:
        _check_size(path.stat().st_size)
        whole = io.BytesIO()  # Unpacked first: that verifies it, and bounds what headers can claim.
        while piece := file.read(1 << 24):
            _check_size(whole.tell() + len(piece))
            whole.write(piece)
        whole.seek(0)
        try:
            with tarfile.open(fileobj=whole, mode="r:") as archive:
                return _members(archive, names)
        except DataError:
            raise
        except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
            raise DataError(f"it is not a whole tar archive ({error})") from None


def _members(archive: tarfile.TarFile, names: Collection[str]) -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    for index, member in enumerate(archive):
        if index == MOST_MEMBERS:
            raise DataError(f"it has more than the limit of {MOST_MEMBERS} members")
        name = PurePosixPath(member.name).name
        if name not in names or member.isdir():
            continue
        if name in found:
            raise DataError(f"it holds {name} twice")
        if not member.isfile() or member.issparse() or not (file := archive.extractfile(member)):
            raise DataError(f"its {name} is not a plain file")
        _check_size(member.size)
        found[name] = file.read()
    return found


def _check_size(size: int) -> None:
    if size > LARGEST_BYTES:
        raise DataError(f"it holds more than the limit of {LARGEST_BYTES >> 20} MiB")
