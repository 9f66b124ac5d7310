"""The raw tensor: a dense, possibly permuted, window on a storage.

All access goes through `read` and `write`, which first settle what is pending on the storage.
"""

import operator

import numpy as np

cimport cython

from singa._core.storage cimport Storage, allocated, unallocated

from singa._core.storage import recording
from singa.errors import ArgumentError

kFloat32, kFloat16, kInt = FLOAT32, FLOAT16, INT32
NUMPY_TYPES = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(np.int32))

kBFloat16 = BFLOAT16  # Only backends see this type. Its array is of the bits.
cdef object BITS = np.dtype(np.uint16)

cdef tuple NUMPY_NUMBERS = (np.integer, np.floating)

FLATTEN = 9999  # As the axis of `Repeat`.

cdef object default_device = None


def use_as_default(device):
    """Name the device of the tensors that are made without one."""
    global default_device
    default_device = device


def default():
    return default_device


cdef inline Py_ssize_t item_size(int dtype) noexcept:
    return 2 if dtype == FLOAT16 or dtype == BFLOAT16 else 4


def checked_dtype(dtype):
    if not isinstance(dtype, int) or not 0 <= dtype < len(NUMPY_TYPES):
        raise TypeError(f"dtype {dtype!r} is not tensor.float32, tensor.float16 or tensor.int32")
    return dtype


def checked_shape(shape):
    try:
        dims = tuple([operator.index(length) for length in shape])
    except TypeError:
        raise ArgumentError(f"a shape is a sequence of integers, not {shape!r}") from None
    if min(dims, default=0) < 0:
        raise ArgumentError(f"shape {dims} has a negative length")
    return dims


cdef Py_ssize_t count(tuple dims) except -1:
    """SINGA has no 0-d tensors: the shape () is empty."""
    cdef Py_ssize_t size = 1 if dims else 0
    try:
        for length in dims:
            with cython.overflowcheck(True):
                size = size * <Py_ssize_t>length
    except OverflowError:
        size = 0 if 0 in dims else -1
    if size >> 60:
        raise MemoryError(f"a tensor of shape {dims} is too large")
    return size


cpdef tuple row_major(tuple dims):
    if len(dims) == 1:
        return (1,)
    if len(dims) == 2:
        return (dims[1], 1)
    cdef Py_ssize_t axis, stride = 1
    cdef list strides = [0] * len(dims)
    for axis in range(len(dims) - 1, -1, -1):
        strides[axis] = stride
        stride *= <Py_ssize_t>dims[axis]
    return tuple(strides)


cpdef tuple channels_last(tuple dims):
    """The strides that store an NCHW shape as NHWC. Other ranks are row-major."""
    if len(dims) != 4:
        return row_major(dims)
    cdef Py_ssize_t channels = dims[1], height = dims[2], width = dims[3]
    return (height * width * channels, 1, width * channels, channels)


cdef Tensor over(Storage storage, tuple dims, int dtype, tuple strides):
    cdef Tensor result = Tensor.__new__(Tensor)
    result.size = count(dims)
    result.dims = dims
    result.strides = row_major(dims) if strides is None else strides
    result.dtype = dtype
    result.storage = storage
    return result


cpdef Tensor empty(backend, tuple dims, int dtype, tuple strides=None):
    """Uninitialised; the caller vouches for the arguments."""
    cdef Tensor result = over(None, dims, dtype, strides)
    result.storage = allocated(backend, result.size * item_size(dtype))
    return result


cpdef Tensor result_for(backend, tuple dims, int dtype=FLOAT32, Tensor out=None):
    """Uninitialised, in the layout that kernels produce. It is `out` if that suits."""
    if (
        out is not None
        and out.storage.backend is backend
        and out.dtype == dtype
        and out.dims == dims
        and out.is_channels_last()
    ):
        return out
    return empty(backend, dims, dtype, channels_last(dims))


def tunable(*tensors):
    """Whether the tuned kernels take these tensors, or Nones: they are float32, and not empty."""
    cdef Tensor each
    for each in tensors:
        if each is not None and (each.dtype != FLOAT32 or not each.size):
            return False
    return True


def borrowed(backend, owner, tuple dims, int dtype, tuple strides):
    """A tensor over another library's memory, which starts at `owner.ptr`."""
    if (step := recording()) is not None:
        step.fall_back("it shares a tensor with another library")
    cdef Storage storage = unallocated(backend, count(dims) * item_size(dtype))
    storage.own(owner)
    storage.exported = True
    return over(storage, dims, dtype, strides)


def flat(Storage storage, int dtype):
    """All of a storage, as a vector."""
    return over(storage, (storage.nbytes // item_size(dtype),), dtype, None)


cpdef Tensor widened(Tensor bf16):
    """The float32 tensor with a new bfloat16 one's values. It takes no memory until it is read."""
    cdef Storage storage = unallocated(bf16.storage.backend, 4 * bf16.size)
    storage.bf16 = bf16.storage
    return over(storage, bf16.dims, FLOAT32, bf16.strides)


def from_array(array, device, dtype, tuple strides=None):
    result = empty(device.backend, np.shape(array) or (1,), checked_dtype(dtype), strides)
    result.copy_from_array(array)
    return result


@cython.freelist(64)
cdef class Tensor:
    """`Tensor(shape[, device][, dtype])` is zeros; `Tensor(raw)` shares `raw`'s storage."""

    def __init__(self, shape=(), device=None, dtype=kFloat32):
        if isinstance(shape, Tensor):
            self.become(shape)
            return
        if isinstance(device, int):
            device, dtype = None, device
        if device is None:
            device = default_device
        elif not hasattr(device, "backend"):
            raise ArgumentError(f"{device!r} is not a device; get one from singa.device")
        self.become(empty(device.backend, checked_shape(shape), checked_dtype(dtype)))
        self.SetFloatValue(0)
        self.storage.written = False

    def __reduce__(self):
        if not self.dims:
            return Tensor, ((), self.device(), self.dtype)
        return from_array, (self.to_array(), self.device(), self.dtype, self.strides)

    def __repr__(self):
        dtype = "bfloat16" if self.dtype == kBFloat16 else NUMPY_TYPES[self.dtype]
        return f"<raw tensor {self.dims} {dtype} on {self.device()}>"

    # The gate.

    cdef void* read_pointer(self) except? NULL:
        self.storage.settle()
        return self.storage.pointer + self.offset * item_size(self.dtype)

    cdef void* write_pointer(self) except? NULL:
        self.storage.prepare_write()
        return self.storage.pointer + self.offset * item_size(self.dtype)

    def read_address(self):
        return <size_t>self.read_pointer()

    def write_address(self):
        return <size_t>self.write_pointer()

    def read(self):
        """A NumPy or CuPy view, not to be written through or kept."""
        self.storage.settle()
        cdef Py_ssize_t item = item_size(self.dtype)
        return self.storage.backend.view(
            self.storage.owner,
            self.offset * item,
            self.dims or (0,),
            tuple([stride * item for stride in self.strides]) or None,
            BITS if self.dtype == kBFloat16 else NUMPY_TYPES[self.dtype],
        )

    def write(self):
        """A NumPy or CuPy view to write through, not to be kept."""
        self.write_pointer()
        return self.read()

    def export(self):
        """A NumPy or CuPy view that may be kept, and written through."""
        self.storage.export()
        return self.read()

    cpdef Tensor as_bf16(self):
        """These float32 values in bfloat16, not to be written. The copy lasts until they change."""
        cdef Storage storage = self.storage
        cdef Tensor result
        storage.compute()
        if storage.bf16 is not None:
            result = over(storage.bf16, self.dims, BFLOAT16, self.strides)
            result.offset = self.offset
            return result
        result = empty(storage.backend, self.dims, BFLOAT16, self.strides)
        storage.backend.convert(result, self)
        if self.is_whole() and not storage.exported:
            storage.bf16 = result.storage
        return result

    @property
    def recipe(self):
        """What this tensor will be, if it is deferred and is not a view of some other shape."""
        return self.own_recipe()

    cdef object own_recipe(self):
        recipe = self.storage.recipe
        if recipe is None or recipe.dims != self.dims:
            return None
        return recipe if self.is_channels_last() else None

    # Layout.

    @property
    def backend(self):
        return self.storage.backend

    cdef Tensor alias(self, tuple dims, tuple strides, Py_ssize_t offset):
        cdef Tensor result = Tensor.__new__(Tensor)
        result.storage = self.storage
        result.offset = self.offset + offset
        result.size = count(dims)
        result.dims = dims
        result.strides = strides
        result.dtype = self.dtype
        return result

    cdef Tensor handle(self):
        """The same view, safe from `ToDevice` and `ToType`, which change a tensor in place."""
        cdef Tensor result = Tensor.__new__(Tensor)
        result.become(self)
        return result

    cdef void become(self, Tensor other):
        self.storage = other.storage
        self.offset = other.offset
        self.size = other.size
        self.dims = other.dims
        self.strides = other.strides
        self.dtype = other.dtype
        self.transposed = other.transposed

    cpdef bint is_whole(self) except -1:
        return self.size * item_size(self.dtype) == self.storage.nbytes

    cpdef bint has_strides(self, tuple strides) except -1:
        """Whether these strides describe the same memory. Axes of length 1 have no say."""
        cdef Py_ssize_t axis
        if strides is self.strides:
            return True
        for axis in range(len(self.dims)):
            if not steps_by(self, axis, strides[axis]):
                return False
        return True

    def is_like(self, Tensor other not None, int dtype):
        """Whether it has this type, and the other's device, shape and layout."""
        return (
            self.dtype == dtype
            and self.storage.backend is other.storage.backend
            and self.dims == other.dims
            and self.has_strides(other.strides)
        )

    cpdef bint is_row_major(self) except -1:
        cdef Py_ssize_t axis, stride = 1
        for axis in range(len(self.dims) - 1, -1, -1):
            if not steps_by(self, axis, stride):
                return False
            stride *= <Py_ssize_t>self.dims[axis]
        return True

    cpdef bint is_channels_last(self) except -1:
        if len(self.dims) != 4:
            return self.is_row_major()
        cdef Py_ssize_t channels = self.dims[1], height = self.dims[2], width = self.dims[3]
        return (
            steps_by(self, 1, 1)
            and steps_by(self, 3, channels)
            and steps_by(self, 2, width * channels)
            and steps_by(self, 0, height * width * channels)
        )

    def empty_like(self):
        return empty(self.storage.backend, self.dims, self.dtype, self.strides)

    def with_strides(self, tuple strides):
        """This tensor if it is laid out so, otherwise a copy that is."""
        if self.has_strides(strides):
            return self
        result = empty(self.storage.backend, self.dims, self.dtype, strides)
        self.storage.backend.copy(result, self)
        return result

    def as_row_major(self):
        return self if self.is_row_major() else self.with_strides(row_major(self.dims))

    cpdef Tensor as_channels_last(self):
        return self if self.is_channels_last() else self.with_strides(channels_last(self.dims))

    def reshaped(self, tuple dims):
        """In logical order: a view of a row-major tensor, a copy of any other."""
        if count(dims) != self.size:
            raise ArgumentError(
                f"reshape: {self.dims} has {self.size} elements but {dims} has {count(dims)}"
            )
        return (<Tensor>self.as_row_major()).alias(dims, row_major(dims), 0)

    def as_rows(self):
        """A matrix whose columns are the last axis. A matrix stays as it is."""
        if len(self.dims) == 2:
            return self
        return self.reshaped((count((1,) + self.dims[:-1]), self.dims[-1]))

    def permuted(self, axes=None):
        """A view with the axes in this order, or reversed."""
        cdef Tensor result
        if axes is None:
            result = self.alias(self.dims[::-1], self.strides[::-1], 0)
        else:
            rank = len(self.dims)
            order = [a + rank if a < 0 else a for a in axes]
            if sorted(order) != list(range(rank)):
                raise ArgumentError(f"transpose: {axes} is not an order of the axes of {self.dims}")
            result = self.alias(
                tuple([self.dims[a] for a in order]), tuple([self.strides[a] for a in order]), 0
            )
        result.transposed = True
        return result

    def window(self, Py_ssize_t start, tuple dims, tuple strides=None):
        """A view of this tensor's memory from element `start`; the strides must be dense."""
        if start < 0 or start + count(dims) > self.size:
            raise ArgumentError(f"a window {dims} at {start} does not fit in {self.dims}")
        return self.alias(dims, row_major(dims) if strides is None else strides, start)

    # To and from the host's arrays.

    def to_array(self):
        return self.storage.backend.download(self)

    def copy_from_array(self, values):
        """Convert by value and copy in row-major order; only the sizes must agree."""
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise ArgumentError(f"copy_from_numpy: cannot copy {array.dtype} values into a tensor")
        if array.size != self.size:
            raise ArgumentError(
                f"copy_from_numpy: the array {array.shape} has {array.size} elements"
                f" but the tensor {self.dims} has {self.size}"
            )
        if self.size == 0:
            return
        if self.dtype == kInt and not np.can_cast(array.dtype, np.int32):
            low, high = float(array.min()), float(array.max())
            if not -2.0**31 <= low <= high < 2.0**31:
                raise ArgumentError(f"copy_from_numpy: values from {low} to {high} are not int32")
        self.storage.backend.upload(self, array.reshape(self.dims))

    # SINGA's interface.

    def shape(self, axis=None):
        return self.dims if axis is None else self.dims[axis]

    def nDim(self):
        return len(self.dims)

    def Size(self):
        return self.size

    def MemSize(self):
        return self.size * item_size(self.dtype)

    def data_type(self):
        return self.dtype

    def device(self):
        return self.storage.backend.device

    def transpose(self):
        return self.transposed

    def initialized(self):
        return self.storage.written

    def SetFloatValue(self, value):
        self.storage.backend.fill(self, value)

    def CopyFloatDataFromHostPtr(self, values):
        self.copy_from_array(values)

    def CopyHalfFloatDataFromHostPtr(self, values):
        self.copy_from_array(values)

    def CopyIntDataFromHostPtr(self, values):
        self.copy_from_array(values)

    def GetFloatValue(self, length):
        return first_values("GetFloatValue", self, length, np.float32)

    def GetHalfFloatValue(self, length):
        return first_values("GetHalfFloatValue", self, length, np.float16)

    def GetIntValue(self, length):
        return first_values("GetIntValue", self, length, np.int32)

    def L1(self):
        """The sum of the magnitudes, divided by the size."""
        return float(np.abs(self.to_array(), dtype=np.float64).sum()) / max(self.size, 1)

    def L2(self):
        """The Euclidean norm, divided by the size."""
        return float(np.linalg.norm(self.to_array().astype(np.float64))) / max(self.size, 1)

    def Repeat(self, counts, axis):
        """As `numpy.repeat`."""
        source, axis = (self.reshaped((self.size,)), 0) if axis == FLATTEN else (self, axis)
        if not -len(source.dims) <= operator.index(axis) < len(source.dims):
            raise ArgumentError(f"repeat: shape {self.dims} has no axis {axis}")
        indices = from_array(repeated_positions(source.dims[axis], counts), self.device(), kInt)
        return self.storage.backend.take(source, indices, axis % len(source.dims))

    def Clone(self):
        result = self.empty_like()
        self.storage.backend.copy(result, self)
        return result

    def AsType(self, dtype):
        result = empty(self.storage.backend, self.dims, checked_dtype(dtype), self.strides)
        self.storage.backend.copy(result, self)
        return result

    def CopyData(self, Tensor source not None):
        if source.size != self.size:
            raise ArgumentError(f"copy_data: {source.dims} and {self.dims} differ in size")
        if source.storage.backend is not self.storage.backend:
            self.copy_from_array(source.to_array())
            return
        if source.storage is self.storage:
            source = source.Clone()
        if source.dims != self.dims:
            source = source.reshaped(self.dims)
        self.storage.backend.copy(self, source)

    def ToDevice(self, device):
        if not hasattr(device, "backend"):
            raise ArgumentError(f"to_device: {device!r} is not a device; get one from singa.device")
        if device.backend is not self.storage.backend:
            moved = empty(device.backend, self.dims, self.dtype, self.strides)
            moved.CopyData(self)
            move_into(self, moved)

    def ToHost(self):
        self.ToDevice(self.device().host())

    def ToType(self, dtype):
        if dtype != self.dtype:
            move_into(self, self.AsType(dtype))

    def ResetLike(self, Tensor other not None):
        self.become(Tensor(other.dims, other.device(), other.dtype))

    def __iadd__(self, other):
        return combine("add", self, other, self)

    def __isub__(self, other):
        return combine("subtract", self, other, self)

    def __imul__(self, other):
        return combine("multiply", self, other, self)

    def __itruediv__(self, other):
        return combine("divide", self, other, self)


cdef inline bint steps_by(Tensor x, Py_ssize_t axis, Py_ssize_t stride) except -1:
    return <Py_ssize_t>x.strides[axis] == stride or <Py_ssize_t>x.dims[axis] == 1


cdef void move_into(Tensor tensor, Tensor copy):
    """The values are the same, so this does not count as a write."""
    copy.storage.last_write = tensor.storage.last_write
    tensor.become(copy)


def repeated_positions(length, counts):
    times = np.asarray(counts)
    whole = times.dtype.kind in "iu" and times.shape in ((), (1,), (length,))
    if not whole or (times < 0).any():
        raise ArgumentError(
            f"repeat: expected one count or {length}, each an integer from 0, not {counts!r}"
        )
    return np.repeat(np.arange(length), times)


cdef first_values(str what, Tensor source, length, dtype):
    if not 0 <= operator.index(length) <= source.size:
        raise ArgumentError(f"{what}: {source.dims} does not have {length} elements")
    return source.to_array().reshape(-1)[:length].astype(dtype, copy=False)


def combine(str name, left, right, Tensor out=None):
    """Check and run the NumPy function `name` on two raw tensors, or on one and a number."""
    operands = [each for each in (left, right, out) if isinstance(each, Tensor)]
    for each in left, right:
        if not (isinstance(each, (Tensor, int, float)) or isinstance(each, NUMPY_NUMBERS)):
            raise TypeError(f"{name}: expected a tensor or a number, not {type(each).__name__}")
    if not isinstance(left, Tensor) and not isinstance(right, Tensor):
        raise TypeError(f"{name}: one operand must be a tensor, but they are {left} and {right}")
    cdef Tensor first = operands[0], other
    dims = first.dims
    for other in operands:
        if other.storage.backend is not first.storage.backend:
            raise ArgumentError(
                f"{name}: one tensor is on {first.device()} and one on {other.device()};"
                " move one with to_device"
            )
        if other.dims != dims:
            try:
                dims = np.broadcast_shapes(dims or (0,), other.dims or (0,))
            except ValueError:
                raise ArgumentError(f"{name}: {dims} and {other.dims} do not broadcast") from None
    if out is not None and out.dims != dims:
        raise ArgumentError(f"{name}: a result of shape {dims} does not fit in {out.dims}")
    return first.storage.backend.binary(name, left, right, dims, out)
