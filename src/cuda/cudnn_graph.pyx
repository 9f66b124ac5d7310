"""Describes a graph of small operations, which cuDNN matches with one of its fused kernels.

Every tensor has four axes, and arithmetic is in float32.
"""

from array import array

from singa._core.cudnn import Descriptor, Plan
from singa._core.tensor import kBFloat16, kFloat16, kFloat32, kInt, row_major

cdef extern from "singa/cudnn.h":
    enum:
        CUDNN_DATA_FLOAT, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16, CUDNN_DATA_INT32, CUDNN_DATA_INT64
        CUDNN_DATA_BOOLEAN, CUDNN_POINTWISE_ADD, CUDNN_POINTWISE_SUB, CUDNN_POINTWISE_MUL
        CUDNN_POINTWISE_DIV, CUDNN_POINTWISE_EXP, CUDNN_POINTWISE_LOG, CUDNN_POINTWISE_IDENTITY
        CUDNN_POINTWISE_CMP_GE, CUDNN_POINTWISE_GEN_INDEX, CUDNN_POINTWISE_BINARY_SELECT
        CUDNN_REDUCE_TENSOR_ADD, CUDNN_REDUCE_TENSOR_MAX, CUDNN_RNG_DISTRIBUTION_BERNOULLI
        CUDNN_TYPE_DATA_TYPE, CUDNN_TYPE_BOOLEAN, CUDNN_TYPE_INT64, CUDNN_TYPE_DOUBLE
        CUDNN_TYPE_POINTWISE_MODE, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, CUDNN_TYPE_RNG_DISTRIBUTION
        CUDNN_TYPE_BACKEND_DESCRIPTOR
        CUDNN_BACKEND_TENSOR_DESCRIPTOR, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT
        CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_ATTR_TENSOR_STRIDES
        CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_ATTR_TENSOR_IS_BY_VALUE
        CUDNN_BACKEND_POINTWISE_DESCRIPTOR, CUDNN_ATTR_POINTWISE_MODE, CUDNN_ATTR_POINTWISE_AXIS
        CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR
        CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, CUDNN_ATTR_OPERATION_POINTWISE_XDESC
        CUDNN_ATTR_OPERATION_POINTWISE_BDESC, CUDNN_ATTR_OPERATION_POINTWISE_TDESC
        CUDNN_ATTR_OPERATION_POINTWISE_YDESC
        CUDNN_BACKEND_MATMUL_DESCRIPTOR, CUDNN_ATTR_MATMUL_COMP_TYPE
        CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, CUDNN_ATTR_OPERATION_MATMUL_DESC
        CUDNN_ATTR_OPERATION_MATMUL_ADESC, CUDNN_ATTR_OPERATION_MATMUL_BDESC
        CUDNN_ATTR_OPERATION_MATMUL_CDESC
        CUDNN_BACKEND_REDUCTION_DESCRIPTOR, CUDNN_ATTR_REDUCTION_OPERATOR
        CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR
        CUDNN_ATTR_OPERATION_REDUCTION_DESC, CUDNN_ATTR_OPERATION_REDUCTION_XDESC
        CUDNN_ATTR_OPERATION_REDUCTION_YDESC
        CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, CUDNN_ATTR_OPERATION_RESHAPE_XDESC
        CUDNN_ATTR_OPERATION_RESHAPE_YDESC
        CUDNN_BACKEND_RNG_DESCRIPTOR, CUDNN_ATTR_RNG_DISTRIBUTION
        CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY, CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR
        CUDNN_ATTR_OPERATION_RNG_DESC, CUDNN_ATTR_OPERATION_RNG_SEED
        CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC, CUDNN_ATTR_OPERATION_RNG_YDESC

cdef enum:
    FIRST_VIRTUAL_ID = 1000

INT64 = -1
cdef object BOOLEAN = -2
cdef dict ELEMENTS = {
    kFloat32: CUDNN_DATA_FLOAT, kFloat16: CUDNN_DATA_HALF, kBFloat16: CUDNN_DATA_BFLOAT16,
    kInt: CUDNN_DATA_INT32, INT64: CUDNN_DATA_INT64, BOOLEAN: CUDNN_DATA_BOOLEAN,
}
cdef dict FUNCTIONS = {
    "add": CUDNN_POINTWISE_ADD, "subtract": CUDNN_POINTWISE_SUB, "multiply": CUDNN_POINTWISE_MUL,
    "divide": CUDNN_POINTWISE_DIV, "exp": CUDNN_POINTWISE_EXP, "log": CUDNN_POINTWISE_LOG,
    "copy": CUDNN_POINTWISE_IDENTITY,
}
cdef dict REDUCTIONS = {"sum": CUDNN_REDUCE_TENSOR_ADD, "max": CUDNN_REDUCE_TENSOR_MAX}
cdef tuple OPERANDS = (
    CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
    CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
)


cdef class Value:
    """A tensor of a graph."""

    cdef readonly tuple dims
    cdef tuple strides
    cdef object descriptor


cdef tuple part(name, each):
    descriptor = (<Value>each).descriptor if type(each) is Value else each
    return name, CUDNN_TYPE_BACKEND_DESCRIPTOR, [descriptor]


cdef tuple in_float32(name):
    return name, CUDNN_TYPE_DATA_TYPE, [CUDNN_DATA_FLOAT]


cdef tuple swapped(tuple axes):
    return *axes[:2], axes[3], axes[2]


cdef class Graph:
    """An operation's result is `out`, or else a new float32 value that is never in memory."""

    cdef list operations, names
    cdef dict numbers
    cdef int virtuals
    cdef object cudnn, plan

    def __init__(self, cudnn not None):
        self.cudnn, self.operations, self.names, self.numbers = cudnn, [], [], {}

    cdef Value value(self, name, tuple dims, tuple strides, dtype):
        cdef Value result = Value.__new__(Value)
        if name is None:
            uid = FIRST_VIRTUAL_ID + self.virtuals
            self.virtuals += 1
        else:
            uid = len(self.names)
            self.names.append(name)
        result.dims, result.strides = dims, strides or row_major(dims)
        result.descriptor = Descriptor(
            CUDNN_BACKEND_TENSOR_DESCRIPTOR,
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, [16]),
            (CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, [ELEMENTS[dtype]]),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, dims),
            (CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, result.strides),
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, [uid]),
            (CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, [name is None]),
            (CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, [name in self.numbers]),
        )
        return result

    cdef add(self, kind, tuple attributes):
        self.operations.append(Descriptor(kind, *attributes))

    def tensor(self, str name not None, tuple dims, tuple strides=None, dtype=kFloat32):
        """In the GPU's memory, at the address that `launch` is given under this name."""
        return self.value(name, dims, strides, dtype)

    def virtual(self, tuple dims, dtype=kFloat32):
        return self.value(None, dims, None, dtype)

    def number(self, float number):
        name = len(self.names)
        self.numbers[name] = array("f", [number])  # cuDNN reads it at each launch.
        return self.value(name, (1, 1, 1, 1), None, kFloat32)

    cdef Value pointwise(self, mode, tuple operands, Value out, precision=kFloat32, axis=-1):
        function = Descriptor(
            CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
            (CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, [mode]),
            (CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, [ELEMENTS[precision]]),
            *[(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, [axis])] * (axis >= 0),
        )
        self.add(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, (
            part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function),
            *[part(name, each) for name, each in zip(OPERANDS, operands)],
            part(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out),
        ))
        return out

    def apply(self, str function, Value x not None, Value other=None, Value out=None):
        """`other` is broadcast to x's shape."""
        operands = (x,) if other is None else (x, other)
        return self.pointwise(FUNCTIONS[function], operands, out or self.virtual(x.dims))

    def lower_triangle(self, Value x not None, float elsewhere):
        rows, columns = [
            self.pointwise(CUDNN_POINTWISE_GEN_INDEX, (x,), self.virtual(x.dims, kInt), kFloat32, i)
            for i in (2, 3)
        ]
        kept = self.virtual(x.dims, BOOLEAN)
        self.pointwise(CUDNN_POINTWISE_CMP_GE, (rows, columns), kept, BOOLEAN)
        operands = x, self.number(elsewhere), kept
        return self.pointwise(CUDNN_POINTWISE_BINARY_SELECT, operands, self.virtual(x.dims))

    def matmul(self, Value a not None, Value b not None, Value out=None):
        """If b has fewer heads than a, each serves a run of a's."""
        out = out or self.virtual((*a.dims[:3], b.dims[3]))
        how = Descriptor(CUDNN_BACKEND_MATMUL_DESCRIPTOR, in_float32(CUDNN_ATTR_MATMUL_COMP_TYPE))
        self.add(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, (
            part(CUDNN_ATTR_OPERATION_MATMUL_DESC, how),
            part(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a),
            part(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b),
            part(CUDNN_ATTR_OPERATION_MATMUL_CDESC, out),
        ))
        return out

    def reduce(self, str function, Value x not None, Value out=None):
        """Over the axes along which `out` is shorter, and by default the last."""
        out = out or self.virtual((*x.dims[:3], 1))
        how = Descriptor(
            CUDNN_BACKEND_REDUCTION_DESCRIPTOR,
            (CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
             [REDUCTIONS[function]]),
            in_float32(CUDNN_ATTR_REDUCTION_COMP_TYPE),
        )
        self.add(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, (
            part(CUDNN_ATTR_OPERATION_REDUCTION_DESC, how),
            part(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x),
            part(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out),
        ))
        return out

    def transposed(self, Value x not None, dtype=kFloat32):
        out = self.value(None, swapped(x.dims), swapped(x.strides), dtype)
        self.add(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, (
            part(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x),
            part(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, out),
        ))
        return out

    def bernoulli(self, double chance, tuple dims, Value seed not None, Value offset not None):
        """Ones with this chance, and otherwise zeros."""
        out = self.virtual(dims)
        how = Descriptor(
            CUDNN_BACKEND_RNG_DESCRIPTOR,
            (CUDNN_ATTR_RNG_DISTRIBUTION, CUDNN_TYPE_RNG_DISTRIBUTION,
             [CUDNN_RNG_DISTRIBUTION_BERNOULLI]),
            (CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY, CUDNN_TYPE_DOUBLE, [chance]),
        )
        self.add(CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR, (
            part(CUDNN_ATTR_OPERATION_RNG_DESC, how),
            part(CUDNN_ATTR_OPERATION_RNG_SEED, seed),
            part(CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC, offset),
            part(CUDNN_ATTR_OPERATION_RNG_YDESC, out),
        ))
        return out

    def build(self, str problem):
        """It raises if cuDNN has no plan for it."""
        self.plan = Plan(self.cudnn, self.operations, problem)
        self.plan.build()

    def launch(self, dict addresses not None):
        self.plan.launch(tuple([
            self.numbers[name].buffer_info()[0] if name in self.numbers else addresses[name]
            for name in self.names
        ]))
