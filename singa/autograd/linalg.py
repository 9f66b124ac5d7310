"""Products of matrices, and the bias that follows one."""

import string
from collections.abc import Sequence
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.autograd.lost_gradients import setting
from singa.autograd.operator import Builtin
from singa.errors import ArgumentError
from singa.ops import checks, linalg, reduction
from singa.tensor import Tensor

__all__ = ["AddBias", "CosSim", "Gemm", "Matmul", "add_bias", "cossim", "gemm", "matmul"]


class Matmul(Builtin):
    what, is_product = "matmul", True

    def product(self, x: Raw, w: Raw) -> Raw:
        any_rank = isinstance(x, Raw) and len(x.dims) > 4 and len(w.dims) == 2
        checks.rank("matmul", "left factor", x, *(() if any_rank else (2, 3, 4)))
        checks.rank("matmul", "right factor", w, 2, 3, 4)
        checks.same_floats("matmul", x, w)
        linalg.check_factors("matmul", x, w)
        if len(w.dims) == 2 < len(x.dims):
            return x.backend.project(x.as_rows(), w).reshaped((*x.dims[:-1], w.dims[1]))
        return x.backend.matmul(x, w)

    def forward(self, x: Raw, w: Raw) -> Raw:
        y = self.product(x, w)
        self.save(x, w)
        self.output_shape = y.dims
        return y

    def backward(self, dy: Raw) -> tuple[Raw | None, Raw | None]:
        (x, w), backend = self.saved, dy.backend
        checks.gradient_of("matmul", dy, self.output_shape, x)
        if len(w.dims) == 2:
            return self._through_matrix(dy.as_rows(), x, w)
        dx = dw = None
        if self.wants(0):
            dx = backend.sum_to(backend.matmul(dy, _transposed(w), self.destination(0)), x.dims)
        if self.wants(1):
            dw = backend.sum_to(backend.matmul(_transposed(x), dy, self.destination(1)), w.dims)
        return dx, dw

    def _through_matrix(self, dy: Raw, x: Raw, w: Raw) -> tuple[Raw | None, Raw | None]:
        """All of x's leading axes are rows of one product."""
        dx = dw = None
        if self.wants(0) and len(x.dims) == 2:
            dx = dy.backend.matmul(dy, w.permuted(), self.destination(0))
        elif self.wants(0):
            dx = dy.backend.project(dy, w.permuted()).reshaped(x.dims)
        if self.wants(1) and w.is_row_major():
            dw = dy.backend.matmul(x.as_rows().permuted(), dy, self.destination(1))
        elif self.wants(1):  # The transpose of a parameter, such as a tied embedding.
            dw = dy.backend.matmul(dy.permuted(), x.as_rows()).permuted()
        return dx, dw


def _transposed(matrices: Raw) -> Raw:
    rank = len(matrices.dims)
    return matrices.permuted(None if rank == 2 else (*range(rank - 2), -1, -2))


class Product(Matmul):
    """With the bits of `a @ b`, and any number of leading axes."""

    def product(self, x: Raw, w: Raw) -> Raw:
        return linalg.matmul(self.what, x, w)


class Einsum(Builtin):
    what, is_product = "einsum", True

    def __init__(self, subscripts: str) -> None:
        super().__init__()
        self.subscripts = subscripts

    def forward(self, *operands: Raw) -> Raw:
        y = linalg.einsum(self.subscripts, *operands)
        self.save(*operands)
        return y

    def backward(self, dy: Raw) -> tuple[Raw | None, ...]:
        dy = self.checked(dy)
        return tuple(self._gradient(dy, index) if self.wants(index) else None for index in (0, 1))

    def _gradient(self, dy: Raw, index: int) -> Raw:
        """Another einsum, in which ones stand for a summed axis and an identity for a diagonal."""
        x, other = self.saved[index], self.saved[1 - index]
        unused = [letter for letter in string.ascii_letters if letter not in self.subscripts]
        *inputs, output = spelled_out(
            self.subscripts, [len(each.dims) for each in self.saved], unused
        )
        terms, shapes, result = [output, inputs[1 - index]], [], ""
        for letter, length in zip(inputs[index], x.dims, strict=True):
            is_diagonal = length > 1 and letter in result
            result += unused.pop() if is_diagonal or length == 1 else letter
            terms.append(letter * is_diagonal + result[-1])
            shapes.append((length, is_diagonal))

        def gradient(xp: Any, dy: Any, other: Any) -> Any:
            fillers = ((xp.eye if square else xp.ones)(n, dtype=dy.dtype) for n, square in shapes)
            dy = dy if output else dy.reshape(())
            return xp.einsum(f"{','.join(terms)}->{result}", dy, other, *fillers, optimize=True)

        return dy.backend.evaluate(gradient, dy, other)


def spelled_out(subscripts: str, ranks: Sequence[int], unused: list[str]) -> list[str]:
    """The operands' terms and then the result's, with letters from `unused` for the dots."""
    terms = subscripts.replace(" ", "").replace("->", ",").split(",")
    spans = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms, strict=False)]
    letters = "".join(unused.pop() for _ in range(max(spans)))
    return [
        term.replace("...", letters[len(letters) - span :])
        for term, span in zip(terms, [*spans, len(letters)], strict=True)
    ]


class AddBias(Builtin):
    """Adds `b` to every row, along the last axis, or with `axis=1` to every column of a matrix."""

    what = "add_bias"

    def __init__(self, axis: int = 0) -> None:
        super().__init__()
        if axis not in (0, 1):
            raise ArgumentError(f"add_bias: axis must be 0 or 1, not {axis!r}")
        self.axis = axis

    def forward(self, x: Raw, b: Raw) -> Raw:
        any_rank = isinstance(x, Raw) and len(x.dims) > 2 and not self.axis
        checks.rank("add_bias", "input", x, *(() if any_rank else (2,)))
        checks.same_floats("add_bias", x, b)
        checks.one_per_channel("add_bias", "bias", b, x.dims[-1 - self.axis], x.dims)
        self.bias_shape = b.dims
        if self.axis:
            return x.backend.add_bias(x.permuted(), b).permuted().reshaped(x.dims)
        y = x.backend.add_bias(x.as_rows(), b)
        return y if len(x.dims) == 2 else y.reshaped(x.dims)

    def backward(self, dy: Raw) -> tuple[Raw, Raw | None]:
        dy = self.checked(dy)
        if not self.wants(1):
            return dy, None
        rows = dy.permuted() if self.axis else dy.as_rows()
        db = dy.backend.channel_sum(rows, self.destination(1))
        return dy, db if db.dims == self.bias_shape else db.reshaped(self.bias_shape)


class Gemm(Builtin):
    """alpha * A @ B + beta * C, either factor transposed first. C broadcasts, and is optional."""

    what = "gemm"

    def __init__(
        self, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
    ) -> None:
        super().__init__()
        self.alpha = setting(self.what, "alpha", alpha)
        self.beta = setting(self.what, "beta", beta)
        self.transA = transA
        self.transB = transB

    def forward(self, A: Raw, B: Raw, C: Raw | None = None) -> Raw:
        checks.rank(self.what, "left factor", A, 2)
        checks.rank(self.what, "right factor", B, 2)
        checks.same_floats(self.what, A, B, C)
        a, b = A.permuted() if self.transA else A, B.permuted() if self.transB else B
        linalg.check_factors(self.what, a, b)
        self.output_shape = a.dims[0], b.dims[1]
        if C is not None:
            checks.fits(self.what, "addend", C.dims, self.output_shape)
        self.save(a, b, None if C is None else C.dims)
        y = _scaled(a.backend.matmul(a, b), self.alpha)
        return y if C is None else combine("add", y, _scaled(C, self.beta), y)

    def backward(self, dy: Raw) -> tuple[Raw | None, ...]:
        dy, (a, b, c_dims) = self.checked(dy), self.saved
        checks.gradient_of(self.what, dy, self.output_shape, a)
        scaled = _scaled(dy, self.alpha)
        dA = self._product(0, scaled, b.permuted(), self.transA)
        dB = self._product(1, a.permuted(), scaled, self.transB)
        if c_dims is None:
            return dA, dB
        return dA, dB, _scaled(dy.backend.sum_to(dy, c_dims), self.beta)

    def _product(self, index: int, left: Raw, right: Raw, transposed: int) -> Raw | None:
        if not self.wants(index):
            return None
        if transposed:
            left, right = right.permuted(), left.permuted()
        return left.backend.matmul(left, right, self.destination(index))


def _scaled(x: Raw, factor: float) -> Raw:
    return x if factor == 1 else combine("multiply", x, factor)


class CosSim(Builtin):
    """The cosine of the angle between each row of a and that of b."""

    what = "cossim"

    @classmethod
    def dot(cls, a: Raw, b: Raw) -> Raw:
        """Row by row."""
        return reduction.total(combine("multiply", a, b), (1,))

    def forward(self, a: Raw, b: Raw) -> Raw:
        checks.rank(self.what, "input", a, 2)
        checks.same_shape(self.what, a, b)
        checks.same_floats(self.what, a, b)
        self.save(a, b)
        return a.backend.evaluate(
            lambda xp, a, b: (a / _lengths(xp, a) * (b / _lengths(xp, b))).sum(axis=1), a, b
        )

    def backward(self, dy: Raw) -> tuple[Raw, Raw]:
        def gradient(xp: Any, a: Any, b: Any, dy: Any) -> Any:
            length = _lengths(xp, a)
            a, b = a / length, b / _lengths(xp, b)
            return (b - a * (a * b).sum(axis=1, keepdims=True)) * dy.reshape(-1, 1) / length

        dy, (a, b) = self.checked(dy), self.saved
        return dy.backend.evaluate(gradient, a, b, dy), dy.backend.evaluate(gradient, b, a, dy)


def _lengths(xp: Any, rows: Any) -> Any:
    return xp.sqrt((rows * rows).sum(axis=1, keepdims=True))


def matmul(x: Tensor, w: Tensor) -> Tensor:
    return Matmul()(x, w)[0]


def add_bias(x: Tensor, b: Tensor, axis: int = 0) -> Tensor:
    return AddBias(axis)(x, b)[0]


def gemm(
    A: Tensor,
    B: Tensor,
    C: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    operator = Gemm(alpha, beta, transA, transB)
    return (operator(A, B) if C is None else operator(A, B, C))[0]


def cossim(a: Tensor, b: Tensor) -> Tensor:
    return CosSim()(a, b)[0]
