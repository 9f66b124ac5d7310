"""The wire format of protocol buffers. Damage raises DataError, to which callers add the place."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from singa.errors import DataError

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
FIXED_BYTES = {FIXED64: 8, FIXED32: 4}

_LONGEST_VARINT = 10
_MORE = 0x80  # Set in each byte of a varint but the last.


def fields(message: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Each field's number, wire type and undecoded content."""
    position = 0
    while position < len(message):
        tag, start = _varint_at(message, position)
        number, kind = divmod(tag, 8)
        if not number or kind not in (VARINT, DELIMITED, *FIXED_BYTES):
            raise DataError(f"byte {position} of its value does not start a field")
        if kind == VARINT:
            _, position = _varint_at(message, start)
        elif kind == DELIMITED:
            length, start = _varint_at(message, start)
            position = start + length
        else:
            position = start + FIXED_BYTES[kind]
        if position > len(message):
            raise DataError(
                f"field {number} declares {position - start} bytes,"
                f" but {len(message) - start} are left"
            )
        yield number, kind, message[start:position]


def _varint_at(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + _LONGEST_VARINT]):
        value |= (byte & ~_MORE) << 7 * index
        if byte < _MORE:
            return value, start + index + 1
    raise DataError(f"the number at byte {start} of its value does not end")


def decode_varints(content: bytes | bytearray) -> NDArray[np.int64]:
    """A run of varints, as two's complement."""
    octets = np.frombuffer(content, np.uint8)
    ends = np.flatnonzero(octets < _MORE) + 1
    lengths = np.diff(ends, prepend=0)
    if lengths.sum() != octets.size or lengths.max(initial=0) > _LONGEST_VARINT:
        raise DataError("one of its numbers does not end")
    values, starts = np.zeros(ends.size, np.uint64), ends - lengths
    for index in range(lengths.max(initial=0)):
        longer = lengths > index
        digits = (octets[starts[longer] + index] % _MORE).astype(np.uint64)
        values[longer] |= digits << np.uint64(7 * index)
    return values.view(np.int64)


def encode_varints(numbers: ArrayLike) -> bytes:
    """A negative number takes ten bytes, as two's complement."""
    rest = np.array(numbers, np.int64).reshape(-1).view(np.uint64)
    octets = np.empty((rest.size, _LONGEST_VARINT), np.uint8)
    used = np.ones(octets.shape, bool)
    for index in range(_LONGEST_VARINT):
        if index:
            used[:, index] = rest != 0
        octets[:, index] = rest % _MORE + (rest >= _MORE) * np.uint8(_MORE)
        rest >>= 7
    return octets[used].tobytes()


def varint_field(number: int, value: int) -> bytes:
    return encode_varints([8 * number + VARINT, value])


def delimited_field(number: int, content: bytes) -> bytes:
    return encode_varints([8 * number + DELIMITED, len(content)]) + content
