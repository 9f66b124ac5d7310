"""The argument checks that every step of a network repeats. singa/ops/checks.py has the others."""

from singa._core.tensor cimport INT32, Tensor

from singa._core.tensor import NUMPY_TYPES
from singa.errors import ArgumentError


def tensors(what, *operands):
    """They are raw tensors, on one device."""
    for each in operands:
        if raw(what, each).storage.backend is not (<Tensor>operands[0]).storage.backend:
            raise ArgumentError(
                f"{what}: one tensor is on {operands[0].device()} and one on {each.device()};"
                " move one with to_device"
            )


cdef inline Tensor raw(what, x):
    if isinstance(x, Tensor):
        return <Tensor>x
    if isinstance(getattr(x, "data", None), Tensor):
        raise ArgumentError(f"{what}: expected a raw tensor; pass the Tensor's data")
    raise ArgumentError(f"{what}: expected a tensor, not {type(x).__name__}")


def same_floats(what, first, *others):
    """Kernels take one floating type, on one device."""
    cdef Tensor model = raw(what, first), other
    cdef bint mixed = False
    for each in others:
        if each is not None:
            other = raw(what, each)
            mixed = mixed or other.dtype != model.dtype
            if other.storage.backend is not model.storage.backend:
                if other.device().id() != model.device().id():
                    tensors(what, model, other)
    if mixed or model.dtype == INT32:
        types = ", ".join([NUMPY_TYPES[x.dtype].name for x in (first, *others) if x is not None])
        raise ArgumentError(
            f"{what}: the inputs must be all float32 or all float16, not {types};"
            " convert with as_type"
        )


def rank(what, role, x, *ranks):
    """x has elements, and one of these ranks if any is given."""
    cdef Tensor given = raw(what, x)
    if ranks and len(given.dims) not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ArgumentError(f"{what}: the {role} must have {expected} axes, not shape {x.dims}")
    if not given.size:
        raise ArgumentError(f"{what}: the {role} is empty, with shape {x.dims}")


def one_per_channel(what, role, values, channels, of=None):
    """`of` is the shape of the input, for the message."""
    cdef Tensor given = raw(what, values)
    if given.size != channels or channels not in given.dims:
        role = role if of is None else f"{role} for {of}"
        raise ArgumentError(f"{what}: the {role} must have shape ({channels},), not {given.dims}")


def gradient_of(what, dy, dims, kept):
    """Programs call `backward` by hand too, and kernels trust shapes and devices."""
    cdef Tensor given = raw(what, dy)
    if given.dims != dims or given.storage.backend is not raw(what, kept).storage.backend:
        raise ArgumentError(
            f"{what}: the gradient is {dy.dims} on {dy.device()},"
            f" but the output was {dims} on {kept.device()}"
        )
