"""Reading pickles of arrays and plain data, whoever wrote them.

The opcodes are interpreted here. Even with `find_class` restricted, `pickle` lets a file allocate
without bound, overflow the stack in a hash, or hand NumPy pointers as an array of objects.
"""

import codecs
import functools
import io
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from singa.errors import DataError

MOST_OPCODES = 2_000_000  # CIFAR-100's training set has 200,000.

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "NONE",
    "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES", "BYTEARRAY8",
}  # fmt: skip
_NUMBER_TYPE = re.compile(r"b1|[iu][1248]|f[248]")


def unpickle(data: bytes) -> Any:
    """Python 2's strings come as bytes. Keys are strings or bytes, and arrays hold numbers."""
    try:
        return _Machine().run(io.BytesIO(data))
    except DataError:
        raise
    # A bad escape in a string is a warning, which the program may have made an error.
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, DeprecationWarning):
        raise DataError("it is a damaged or truncated pickle") from None


@dataclass
class _Unbuilt:
    """A NumPy object, whose state follows it in the pickle."""

    build: Callable[..., Any]
    built: Any = None


def _text(value: str | bytes) -> str:
    if not isinstance(value, str | bytes) or len(value) > 100:
        raise TypeError
    return value if isinstance(value, str) else value.decode("latin-1")


def _dtype(code: str | bytes, *_: object) -> _Unbuilt:
    if not _NUMBER_TYPE.fullmatch(name := _text(code)):
        raise DataError(f"it holds an array of type {name!r}, and only numbers are read")
    return _Unbuilt(lambda _, order, *rest: np.dtype((">" if _text(order) == ">" else "<") + name))


def _array(buffer: bytes, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any = "C") -> Any:
    if not isinstance(dtype, np.dtype) or not all(isinstance(length, int) for length in shape[:65]):
        raise TypeError
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)


def _array_from_state(_: int, shape: Any, dtype: Any, fortran: bool, buffer: bytes) -> Any:
    return _array(buffer, dtype, shape, "F" if fortran else "C")


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        encode = functools.cache(lambda text: text.encode("latin-1"))  # One copy, however often.
        self.functions: dict[str, Any] = {
            "numpy.ndarray": None,  # Only ever an argument.
            "numpy.dtype": _dtype,
            "numpy.core.multiarray._reconstruct": lambda *_: _Unbuilt(_array_from_state),
            "numpy.core.multiarray.scalar": lambda dtype, buffer: _array(buffer, dtype, ()).item(),
            "numpy.core.numeric._frombuffer": _array,
            # Python 3 spells bytes in these two ways for the protocols of Python 2.
            "_codecs.encode": lambda text, _: encode(text if isinstance(text, str) else None),
            "__builtin__.bytes": lambda: b"",
        }

    def run(self, file: io.BytesIO) -> Any:
        for _ in range(MOST_OPCODES):
            opcode = _OPCODES[file.read(1)]
            if opcode.name == "STOP":
                return self.stack.pop()
            if opcode.name == "STRING":  # pickletools insists on ASCII here.
                self.stack.append(codecs.escape_decode(file.readline()[1:-2])[0])
            else:
                self.execute(opcode.name, opcode.arg.reader(file) if opcode.arg else None)
        raise DataError(f"it has more than the limit of {MOST_OPCODES} pickle opcodes")

    def execute(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case "BINSTRING" | "SHORT_BINSTRING":
                stack.append(argument.encode("latin-1"))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument & 0xFFFFFFFF] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                value = self.memo[argument]
                stack.append(value.built if isinstance(value, _Unbuilt) else value)
            case "PROTO" | "FRAME":
                pass
            case "MARK":
                self.marks.append(len(stack))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE":
                stack.append(tuple(self.operands(name)))
            case "EMPTY_LIST" | "LIST":
                stack.append(self.operands(name))
            case "APPEND" | "APPENDS":
                items = self.operands(name)
                list.extend(stack[-1], items)
            case "EMPTY_DICT" | "DICT":
                stack.append(_pairs(self.operands(name)))
            case "SETITEM" | "SETITEMS":
                pairs = _pairs(self.operands(name))
                dict.update(stack[-1], pairs)
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ") if argument else self.operands(name)
                stack.append(self.function(".".join(map(_text, parts))))
            case "REDUCE":
                function, arguments = self.operands(name)
                stack.append(function(*arguments[:6]))
            case "BUILD":
                unbuilt, state = self.operands(name)
                unbuilt.built = unbuilt.build(*state[:9])
                stack.append(unbuilt.built)
            case _:
                raise DataError(f"it is not a pickle of arrays and plain data (opcode {name})")

    def operands(self, name: str) -> list[Any]:
        """Take an opcode's operands off the stack: a fixed number, or those since the mark."""
        count = 0 if name.startswith("EMPTY_") else _OPERAND_COUNTS.get(name)
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        taken = self.stack[start:]
        del self.stack[start:]
        return taken

    def function(self, name: str) -> Any:
        known = name.replace("numpy._core.", "numpy.core.")
        if known not in self.functions:
            raise DataError(f"it asks for {name!r}, and only arrays and plain data are read")
        return self.functions[known]


_OPERAND_COUNTS = {
    "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2,
    "STACK_GLOBAL": 2, "REDUCE": 2, "BUILD": 2,
}  # fmt: skip


def _pairs(items: list[Any]) -> dict[str | bytes, Any]:
    if not all(isinstance(key, str | bytes) for key in items[::2]):
        raise DataError("it has a dict whose keys are not strings")
    return dict(zip(items[::2], items[1::2], strict=True))
