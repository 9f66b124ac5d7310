"""Named tensors in SINGA's pair of files: `<prefix>.bin`, and `<prefix>.desc` for people.

The .bin file is a run of records: a mark, then a name and a TensorProto, each after its length.
"""

from __future__ import annotations

import errno
import os
import shutil
import struct
import tempfile
import weakref
from multiprocessing.util import Finalize
from typing import BinaryIO

from singa._io.atomic import replacing
from singa.device import create_cpu_device
from singa.errors import ArgumentError, DataError
from singa.proto import tensor_message
from singa.tensor import Tensor, from_numpy, to_numpy
from singa.tensor.base import checked

_NAMED, _UNNAMED = b"sg\x01\x00", b"sg\x00\x00"
_LENGTH = struct.Struct("<Q")
_LONGEST_NAME = 65535
_HEADING = "SINGA VERSION: 5100\n"  # The release whose format this is.

_writers: weakref.WeakValueDictionary[str, Snapshot] = weakref.WeakValueDictionary()


class Snapshot:
    """Writes if `mode` is true, and otherwise reads. `f` is the prefix of the files' names.

    The files appear, each whole, when a writer is closed or dropped, when another Snapshot opens
    the same prefix, or at exit. Until then up to `buffer_size` megabytes wait in memory, and more
    in a temporary file. A `with` block closes the writer, or if it raises, leaves the old files.
    """

    def __init__(
        self, f: str | bytes | os.PathLike[str], mode: bool, buffer_size: int = 10
    ) -> None:
        if isinstance(mode, str) and mode and not mode.lower().startswith(("w", "true")):
            # As any text is true, "r" would replace the files with empty ones.
            raise ArgumentError(f"Snapshot: mode is True to write or False to read, not {mode!r}")
        self._prefix = os.path.abspath(os.fsdecode(f) + ".bin").removesuffix(".bin")
        self._draft: _Draft | None = None
        identity = os.path.realpath(self._prefix + ".bin")
        if (earlier := _writers.pop(identity, None)) is not None:
            earlier.close()
        if mode:
            self._draft = _Draft(self._prefix, buffer_size)
            # Unlike weakref's, this runs when a multiprocessing child ends, and not in a fork.
            self._commit = Finalize(self, self._draft.commit, exitpriority=0)
            _writers[identity] = self
        else:
            self._path = _find(self._prefix)

    def write(self, param_name: str | bytes, param_val: Tensor) -> None:
        """Add the values that the tensor has now."""
        if self._draft is None:
            raise ArgumentError(f"Snapshot.write: {self._prefix} was opened for reading")
        if not self._commit.still_active():
            raise ArgumentError(f"Snapshot.write: {self._prefix} has been closed, or opened again")
        try:
            self._draft.add(_checked_name(param_name), checked("Snapshot.write", param_val))
        except OSError:
            self._abandon()
            raise

    def read(self) -> dict[str, Tensor]:
        """New host tensors, in the file's order. An unnamed one goes by its position, from "0"."""
        if self._draft is not None:
            raise ArgumentError(f"Snapshot.read: {self._prefix} was opened for writing")
        try:
            with open(self._path, "rb") as file:
                return _read_records(file, self._path)
        except OSError as error:
            raise DataError(f"cannot read {self._path}: {error.strerror}") from error

    def close(self) -> None:
        """Put the files in place now, so that a failure is raised and not merely printed."""
        if self._draft is not None:
            self._commit()

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()

    def _abandon(self) -> None:
        if self._draft is not None:
            self._commit.cancel()
            self._draft.discard()


class _Draft:
    """The records written so far. They have no name on the disk, so a kill leaves nothing."""

    def __init__(self, prefix: str, megabytes: int) -> None:
        folder = os.path.dirname(prefix)
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            code = errno.EACCES if os.path.isdir(folder) else errno.ENOENT
            raise OSError(code, os.strerror(code), prefix + ".bin")
        self._prefix = prefix
        self._descriptions: dict[str, str] = {}
        limit = max(int(megabytes * 2**20), 1)
        self._records = tempfile.SpooledTemporaryFile(limit, dir=folder)  # noqa: SIM115

    def add(self, name: str, t: Tensor) -> None:
        if name in self._descriptions:
            raise ArgumentError(f"Snapshot.write: {self._prefix} already has {name!r}")
        key, value = name.encode(), tensor_message.encode(to_numpy(t), t.shape)
        self._records.write(_NAMED + _LENGTH.pack(len(key)) + key + _LENGTH.pack(len(value)))
        self._records.write(value)
        self._records.flush()  # Or a forked child would write the buffer again.
        self._descriptions[name] = _description(name, t)

    def commit(self) -> None:
        # Neither file is replaced until both have been written.
        with self._records, replacing(self._prefix + ".desc") as description:
            description.write("".join([_HEADING, *self._descriptions.values()]).encode())
            description.flush()
            with replacing(self._prefix + ".bin") as records:
                self._records.seek(0)
                shutil.copyfileobj(self._records, records)

    def discard(self) -> None:
        self._records.close()


def _checked_name(name: str | bytes) -> str:
    try:
        key = name.encode() if isinstance(name, str) else name
        if isinstance(key, bytes) and 0 < len(key) <= _LONGEST_NAME:
            return key.decode()
    except UnicodeError:
        pass
    raise ArgumentError(
        f"Snapshot.write: a name is text of 1 to {_LONGEST_NAME} bytes, not {name!r:.80}"
    )


def _description(name: str, t: Tensor) -> str:
    """One line of four fields, even if the name has tabs, line breaks or a terminal's escapes."""
    shown = "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)
    shape = "".join(f" {length}" for length in t.shape)
    return f"parameter name: {shown}\tdata type: {t.dtype}\tdim: {t.ndim()}\tshape:{shape}\n"


def _find(prefix: str) -> str:
    """Old releases wrote `.model`, and people give the file's whole name."""
    for path in prefix + ".bin", prefix + ".model", prefix:
        if os.path.isfile(path):
            return path
    raise DataError(f"there is no snapshot {prefix}.bin or {prefix}.model")


def _read_records(file: BinaryIO, path: str) -> dict[str, Tensor]:
    size, host = os.fstat(file.fileno()).st_size, create_cpu_device()
    if not size:
        raise DataError(f"{path} is empty: no tensor was written, or the file was cut short")
    tensors: dict[str, Tensor] = {}
    while (start := file.tell()) < size:
        entry = f"entry {len(tensors)}"
        try:
            name = _read_name(file, size) or str(len(tensors))
            entry += f" ({name!r:.200})"
            if name in tensors:
                raise DataError("an earlier entry has the same name")
            values = tensor_message.decode(_read_sized(file, size, "value", size))
        except DataError as error:
            raise DataError(f"{path}: {entry} at byte {start} is bad: {error}") from None
        tensors[name] = Tensor((), host) if values is None else from_numpy(values, host)
    return tensors


def _read_name(file: BinaryIO, size: int) -> str:
    mark = file.read(len(_NAMED))
    if mark == _UNNAMED:
        return ""
    if mark != _NAMED:
        if _NAMED.startswith(mark):
            raise DataError("the file is cut short")
        hint = "; Model.load_states reads a zip" if mark.startswith(b"PK") else ""
        raise DataError(f"it starts with {mark!r}, as no record of a snapshot does{hint}")
    try:
        return _read_sized(file, size, "name", _LONGEST_NAME).decode()
    except UnicodeDecodeError:
        raise DataError("its name is not UTF-8") from None


def _read_sized(file: BinaryIO, size: int, what: str, longest: int) -> bytes:
    header = file.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        raise DataError("the file is cut short")
    (length,), left = _LENGTH.unpack(header), size - file.tell()
    if length > left:
        raise DataError(f"its {what} declares {length} bytes, but the file ends after {left}")
    if length > longest:
        raise DataError(f"its {what} declares an absurd {length} bytes")
    return file.read(length)
