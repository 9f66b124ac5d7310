"""Operators that rearrange elements and change no value."""

import math
from collections.abc import Sequence

from singa._core.tensor import Tensor as Raw
from singa.autograd.operator import Builtin, either_keyword
from singa.backend.settings import Shape
from singa.errors import ArgumentError
from singa.ops import checks
from singa.tensor import Tensor

__all__ = [
    "DepthToSpace", "Flatten", "Reshape", "SpaceToDepth", "Squeeze", "Transpose", "Unsqueeze",
    "depth_to_space", "flatten", "reshape", "space_to_depth", "squeeze", "transpose", "unsqueeze",
]  # fmt: skip


class _Reshaping(Builtin):
    gives_view = True

    def new_shape(self, x: Raw) -> Shape:
        raise NotImplementedError

    def forward(self, x: Raw) -> Raw:
        self.input_shape = x.dims
        return x.reshaped(self.new_shape(x))

    def backward(self, dy: Raw) -> Raw:
        return self.checked(dy).reshaped(self.input_shape)


class Reshape(_Reshaping):
    """A length of 0 keeps that of the input, and one of -1 is inferred."""

    what = "reshape"

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = checks.integers(self.what, "shape", shape)

    def new_shape(self, x: Raw) -> Shape:
        dims = [x.dims[i] if n == 0 and i < len(x.dims) else n for i, n in enumerate(self.shape)]
        if dims.count(-1) == 1 and (others := -math.prod(dims)) > 0:
            dims[dims.index(-1)] = x.size // others
        if min(dims, default=0) < 0 or math.prod(dims) != x.size:
            raise ArgumentError(f"reshape: {x.dims} cannot become {self.shape}")
        return tuple(dims) or (1,)


class Flatten(_Reshaping):
    """A matrix whose rows are the axes before `axis`, which classic programs call `start_axis`."""

    what = "flatten"

    def __init__(self, axis: int = 1, *, start_axis: int | None = None) -> None:
        super().__init__()
        self.axis = axis if start_axis is None else start_axis

    def new_shape(self, x: Raw) -> Shape:
        axis = checks.axis_of("flatten", self.axis, x, len(x.dims) + 1)
        return math.prod(x.dims[:axis]), math.prod(x.dims[axis:])


class Squeeze(_Reshaping):
    """Drops these axes of length 1, or all of them, but leaves at least one axis."""

    what = "squeeze"

    def __init__(self, axis: int | Sequence[int] = ()) -> None:
        super().__init__()
        self.axis = checks.integers(self.what, "axes", axis)

    def new_shape(self, x: Raw) -> Shape:
        checks.rank(self.what, "input", x)
        units = [axis for axis, length in enumerate(x.dims) if length == 1]
        dropped = checks.axes_of(self.what, self.axis, x) or units
        if not set(dropped) <= set(units):
            raise ArgumentError(f"squeeze: the axes {self.axis} of {x.dims} must have length 1")
        return tuple(n for axis, n in enumerate(x.dims) if axis not in dropped) or (1,)


class Unsqueeze(_Reshaping):
    """Inserts axes of length 1 at these positions of the result. Those past its end append."""

    what = "unsqueeze"

    def __init__(self, axis: int | Sequence[int]) -> None:
        super().__init__()
        self.axis = checks.integers(self.what, "axes", axis)

    def new_shape(self, x: Raw) -> Shape:
        dims, rank = list(x.dims), len(x.dims) + len(self.axis)
        positions = sorted({axis + rank * (axis < 0) for axis in self.axis})
        if len(positions) < len(self.axis) or min(positions, default=0) < 0:
            raise ArgumentError(f"unsqueeze: {x.dims} cannot take the new axes {self.axis}")
        for position in positions:
            dims.insert(position, 1)
        return tuple(dims)


class Transpose(Builtin):
    """Axis i of the result is axis `perm[i]` of the input. None reverses them."""

    what, gives_view = "transpose", True

    def __init__(self, perm: Sequence[int] | None) -> None:
        super().__init__()
        self.perm = None if perm is None else checks.integers(self.what, "axes", perm)

    def forward(self, x: Raw) -> Raw:
        return x.permuted(self.perm)

    def backward(self, dy: Raw) -> Raw:
        return self.checked(dy).permuted(None if self.perm is None else _inverse(self.perm))


def _inverse(order: Shape) -> list[int]:
    return sorted(range(len(order)), key=lambda position: order[position] % len(order))


class _Blocks(Builtin):
    """Trades channels for square blocks of pixels.

    In mode DCR the channels of one pixel of a block are adjacent; in CRD, a channel's pixels are.
    """

    def __init__(self, blocksize: int, mode: str = "DCR") -> None:
        super().__init__()
        size = checks.integer(self.what, "blocksize", blocksize)
        (self.blocksize,) = checks.counts(self.what, "blocksize", size, 1)
        self.mode = checks.choice(self.what, "mode", mode, "DCR", "CRD")

    @property
    def _order(self) -> Shape:
        """From the deep image's axes to (batch, channel, y, y in block, x, x in block)."""
        return (0, 3, 4, 1, 5, 2) if self.mode == "DCR" else (0, 1, 4, 2, 5, 3)

    def to_space(self, x: Raw) -> Raw:
        checks.rank(self.what, "input", x, 4)
        (batch, depth, height, width), size = x.dims, self.blocksize
        channels, rest = divmod(depth, size * size)
        if rest:
            raise ArgumentError(f"{self.what}: {size * size} must divide the channels of {x.dims}")
        parts = (size, size, channels) if self.mode == "DCR" else (channels, size, size)
        blocks = x.reshaped((batch, *parts, height, width)).permuted(self._order)
        return blocks.reshaped((batch, channels, height * size, width * size))

    def to_depth(self, x: Raw) -> Raw:
        checks.rank(self.what, "input", x, 4)
        (batch, channels, height, width), size = x.dims, self.blocksize
        if height % size or width % size:
            raise ArgumentError(f"{self.what}: {size} must divide the height and width of {x.dims}")
        height, width = height // size, width // size
        blocks = x.reshaped((batch, channels, height, size, width, size))
        return blocks.permuted(_inverse(self._order)).reshaped(
            (batch, channels * size * size, height, width)
        )


class DepthToSpace(_Blocks):
    what = "depth_to_space"

    def forward(self, x: Raw) -> Raw:
        return self.to_space(x)

    def backward(self, dy: Raw) -> Raw:
        return self.to_depth(self.checked(dy))


class SpaceToDepth(_Blocks):
    what = "space_to_depth"

    def forward(self, x: Raw) -> Raw:
        return self.to_depth(x)

    def backward(self, dy: Raw) -> Raw:
        return self.to_space(self.checked(dy))


def reshape(
    x: Tensor | None = None, shape: Sequence[int] = (), *, a: Tensor | None = None
) -> Tensor:
    return Reshape(shape)(either_keyword("reshape", x, a))[0]


def flatten(x: Tensor, axis: int = 1, *, start_axis: int | None = None) -> Tensor:
    return Flatten(axis, start_axis=start_axis)(x)[0]


def squeeze(x: Tensor, axis: int | Sequence[int] = ()) -> Tensor:
    return Squeeze(axis)(x)[0]


def unsqueeze(x: Tensor, axis: int | Sequence[int] = -1) -> Tensor:
    return Unsqueeze(axis)(x)[0]


def transpose(x: Tensor, shape: Sequence[int] | None) -> Tensor:
    """`shape` is the order of the axes."""
    return Transpose(shape)(x)[0]


def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    return DepthToSpace(blocksize, mode)(x)[0]


def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    return SpaceToDepth(blocksize, mode)(x)[0]
