"""Losses. Each is a mean, of shape (1,). A target gets a gradient only in `record()`."""

from typing import Any

from numpy.typing import ArrayLike

from singa._core import mode
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine, from_array, kFloat32
from singa.autograd.lost_gradients import check_constant, setting
from singa.autograd.operator import Builtin, bring_together, either_keyword
from singa.backend.base import result_type
from singa.backend.settings import Weighing
from singa.errors import ArgumentError
from singa.ops import checks, sampling
from singa.tensor import history
from singa.tensor.base import Tensor, raw_of, unwrap

__all__ = [
    "BinaryCrossEntropy", "CrossEntropy", "MeanSquareError", "RankingLoss", "SoftMaxCrossEntropy",
    "binary_cross_entropy", "cross_entropy", "mse_loss", "ranking_loss", "softmax_cross_entropy",
]  # fmt: skip

_MARGIN = 1e-4  # What SINGA adds to a probability before it takes the logarithm.


class _Loss(Builtin):
    """The gradient is computed with the value, so the target may be refilled at once."""

    takes_number_at_root = True

    def scaled(self, dx: Raw, dy: Raw | float) -> Raw:
        if isinstance(dy, Raw):
            return combine("multiply", dx, self.checked(dy))
        return self.unshared(dx) if dy == 1.0 else combine("multiply", dx, dy)


class _Supervised(_Loss):
    """Called as `Loss(t)(x)`, or by classic programs as `Loss()(x, t)`."""

    _target: Tensor | None = None
    _target_learns = False

    def __init__(self, t: Tensor | Raw | None = None) -> None:
        super().__init__()
        self.t: Raw | None = unwrap(t)
        if not isinstance(self.t, Raw | None):
            raise ArgumentError(f"{self.what}: the target must be a Tensor, not {type(t).__name__}")
        if isinstance(t, Tensor) and (t.origin or t._cut or t._stores_grad):
            self._target = t

    def __call__(self, *xs: Tensor) -> tuple[Tensor, ...]:
        target = xs[1] if len(xs) == 2 else self._target
        self._target_learns = False
        if target is not None and history.has_history(target):
            if mode.records():
                xs, self._target_learns = (xs[0], target), True
            else:
                check_constant(self.what, "target", target)
                xs = xs if len(xs) == 1 else (xs[0], target.detach())
        return super().__call__(*xs)

    def once(self, x: Tensor) -> Tensor:
        """A loss that is kept for a log must not keep its target."""
        (loss,) = self(x)
        self._target = self.t = None
        return loss

    def loss_and_gradient(self, x: Raw, t: Raw) -> tuple[Raw, Raw]:
        raise NotImplementedError

    def target_gradient(self, x: Raw, t: Raw, dx: Raw) -> Raw:
        raise NotImplementedError

    def forward(self, x: Raw, t: Raw | None = None) -> Raw:
        target = self.t or t
        if target is None or (self.t and t and t is not self.t):
            raise ArgumentError(f"{self.what}: give the target once, to the class or to the call")
        checks.rank(self.what, "input", x)
        checks.same_floats(self.what, x)
        bring_together(self.what, x, target)
        loss, dx = self.loss_and_gradient(x, target)
        dt = self.target_gradient(x, target, dx) if self._target_learns else None
        self.save(dx, dt) if dt or self.t is None else self.save(dx)
        return loss

    def backward(self, dy: Raw | float = 1.0) -> Raw | tuple[Raw | None, ...]:
        dx, *dt = (each and self.scaled(each, dy) for each in self.saved)
        return (dx, *dt) if dt else dx


class SoftMaxCrossEntropy(_Supervised):
    """The classes are the last axis. `t` holds a class per row, or rows of weights, each of which
    is divided by its sum.

    `label_smoothing` is the share of each row's target that is spread evenly over all classes.
    Rows whose class is `ignore_index` do not count. `weight` says how much each class counts.
    """

    what = "softmax_cross_entropy"
    # For subclasses that skip `__init__`.
    label_smoothing = 0.0
    _ignored: int | None = None
    _weights: Any = None

    def __init__(
        self,
        t: Tensor | Raw | None = None,
        *,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
        weight: Tensor | ArrayLike | None = None,
    ) -> None:
        super().__init__(t)
        if label_smoothing != 0:
            sampling.probability(self.what, "label_smoothing", label_smoothing)
            self.label_smoothing = float(label_smoothing)
        if ignore_index is not None:
            self._ignored = checks.integer(self.what, "ignore_index", ignore_index)
        if weight is not None:
            check_constant(self.what, "weight", weight)
            self._weights = unwrap(weight)

    def loss_and_gradient(self, x: Raw, t: Raw) -> tuple[Raw, Raw]:
        rows, t = self._as_rows(x, t)
        if self._ignored is not None and t.size != rows.dims[0]:
            raise ArgumentError(f"{self.what}: ignore_index needs class indices, not {t.dims}")
        if self.label_smoothing or self._ignored is not None or self._weights is not None:
            how = Weighing(self._class_weights(rows), self._ignored, self.label_smoothing)
            loss, dx = x.backend.weighted_softmax_cross_entropy(rows, t, how)
        else:
            loss, dx = x.backend.softmax_cross_entropy(rows, t)
        return loss, dx if rows is x else dx.reshaped(x.dims)

    def _as_rows(self, x: Raw, t: Raw) -> tuple[Raw, Raw]:
        if len(x.dims) <= 2:
            check_classes(self.what, x, t)
            return x, t
        if t.dims not in (x.dims[:-1], (*x.dims[:-1], 1), x.dims):
            raise ArgumentError(
                f"{self.what}: the classes of the input {x.dims} are its last axis, so the target"
                f" must be {x.dims[:-1]} class indices or {x.dims} weights, not {t.dims}"
            )
        return x.as_rows(), t.as_rows() if t.dims == x.dims else t.reshaped((t.size,))

    def _class_weights(self, rows: Raw) -> Raw | None:
        weights = self._weights
        if weights is None:
            return None
        if not (isinstance(weights, Raw) and weights.backend is rows.backend):
            weights = from_array(
                checks.numbers(self.what, "weight", weights), rows.device(), kFloat32
            )
        if weights.dims != rows.dims[1:]:
            raise ArgumentError(
                f"{self.what}: the weight must be {rows.dims[1:]}, one for each class,"
                f" not {weights.dims}"
            )
        return weights if weights.dtype == kFloat32 else weights.AsType(kFloat32)

    def target_gradient(self, x: Raw, t: Raw, dx: Raw) -> Raw:
        def gradient(xp: Any, x: Any, t: Any, weights: Any = None) -> Any:
            if weights is not None:  # Otherwise what softmax subtracts from a whole row cancels.
                x = x - x.max(1, keepdims=True)
                x = (x - xp.log(xp.exp(x).sum(1, keepdims=True))) * weights
            mass = t.sum(1, keepdims=True)
            mean = xp.where(t != 0, t * x, 0).sum(1, keepdims=True) / mass
            return xp.where(mass != 0, (mean - x) / mass, 0) * factor

        rows, targets = self._as_rows(x, t)
        if t.size == rows.dims[0]:  # Classes.
            return Raw(t.dims, t.device(), t.dtype)
        factor, weights = (1 - self.label_smoothing) / rows.dims[0], self._class_weights(rows)
        operands = (rows, targets) if weights is None else (rows, targets, weights)
        return x.backend.evaluate(gradient, *operands, dtype=result_type(x, t)).reshaped(t.dims)


def check_classes(what: str, x: Raw, t: Raw) -> None:
    checks.rank(what, "input", x, 2)
    rows = x.dims[0]
    if t.dims not in ((rows,), (rows, 1), (1, rows), x.dims):
        raise ArgumentError(
            f"{what}: for an input {x.dims} the target must be ({rows},) class indices"
            f" or {x.dims} weights, not {t.dims}"
        )


class CrossEntropy(_Supervised):
    """The input holds probabilities, and `t` their weights. The mean is over the rows."""

    what = "cross_entropy"

    def loss_and_gradient(self, x: Raw, t: Raw) -> tuple[Raw, Raw]:
        return x.backend.cross_entropy(x, _one_each(self.what, x, t))

    def target_gradient(self, x: Raw, t: Raw, dx: Raw) -> Raw:
        return x.backend.evaluate(lambda xp, p: -xp.log(p) / x.dims[0], x)


def _one_each(what: str, x: Raw, t: Raw) -> Raw:
    """The target in x's shape; a vector serves for a column."""
    if not checks.alike(x.dims, t.dims):
        raise ArgumentError(f"{what}: the input is {x.dims} but the target {t.dims}")
    return t if t.dims == x.dims else t.reshaped(x.dims)


class BinaryCrossEntropy(_Supervised):
    """The input holds probabilities. The mean is over the rows, and the columns are summed."""

    what = "binary_cross_entropy"

    def loss_and_gradient(self, x: Raw, t: Raw) -> tuple[Raw, Raw]:
        def loss(xp: Any, p: Any, t: Any) -> Any:
            return -(t * xp.log(p + margin) + (1 - t) * xp.log(1 - p + margin)).sum() / rows

        def gradient(xp: Any, p: Any, t: Any) -> Any:
            return ((1 - t) / (1 - p + margin) - t / (p + margin)) / rows

        margin, rows, t = _MARGIN, x.dims[0], _one_each(self.what, x, t)
        evaluate = x.backend.evaluate
        return evaluate(loss, x, t, dtype=x.dtype), evaluate(gradient, x, t, dtype=x.dtype)

    def target_gradient(self, x: Raw, t: Raw, dx: Raw) -> Raw:
        return x.backend.evaluate(
            lambda xp, p: (xp.log(1 - p + _MARGIN) - xp.log(p + _MARGIN)) / x.dims[0], x
        )


class MeanSquareError(_Supervised):
    """Over all elements; but in the classic form of the call, half the mean over the rows."""

    what = "mse_loss"

    def loss_and_gradient(self, x: Raw, t: Raw) -> tuple[Raw, Raw]:
        checks.fits(self.what, "target", t.dims, x.dims)
        count, evaluate = 2 * x.dims[0] if self.t is None else x.size, x.backend.evaluate
        return (
            evaluate(lambda xp, x, t: xp.square(x - t).sum() / count, x, t, dtype=x.dtype),
            evaluate(lambda xp, x, t: (x - t) * (2 / count), x, t, dtype=x.dtype),
        )

    def target_gradient(self, x: Raw, t: Raw, dx: Raw) -> Raw:
        return dx.backend.sum_to(combine("multiply", dx, -1), t.dims)


class RankingLoss(_Loss):
    """By how much `pos` fails to lead `neg` by the margin M. The mean is over the rows."""

    what = "ranking_loss"

    def __init__(self, M: float = 0.2) -> None:
        super().__init__()
        self.M = setting(self.what, "margin", M)

    def forward(self, pos: Raw, neg: Raw) -> Raw:
        checks.rank(self.what, "input", pos)
        checks.same_shape(self.what, pos, neg)
        checks.same_floats(self.what, pos, neg)
        margin, rows, evaluate = self.M, pos.dims[0], pos.backend.evaluate
        self.save(evaluate(lambda xp, pos, neg: (margin - pos + neg > 0) / rows, pos, neg))
        return evaluate(lambda xp, a, b: xp.maximum(margin - a + b, 0).sum() / rows, pos, neg)

    def backward(self, dy: Raw | float = 1.0) -> tuple[Raw, Raw]:
        dneg = self.scaled(self.saved[0], dy)
        return combine("multiply", dneg, -1), dneg


def softmax_cross_entropy(
    x: Tensor,
    t: Tensor,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    weight: Tensor | ArrayLike | None = None,
) -> Tensor:
    return SoftMaxCrossEntropy(
        t, label_smoothing=label_smoothing, ignore_index=ignore_index, weight=weight
    ).once(x)


def cross_entropy(
    x: Tensor | None = None, t: Tensor | None = None, *, y: Tensor | None = None
) -> Tensor:
    return CrossEntropy(t).once(either_keyword("cross_entropy", x, y))


def binary_cross_entropy(x: Tensor, t: Tensor) -> Tensor:
    return BinaryCrossEntropy(t).once(x)


def mse_loss(x: Tensor, t: Tensor) -> Tensor:
    """Unlike the class, it refuses to broadcast, which is rarely meant."""
    checks.same_shape("mse_loss", raw_of("mse_loss", x), raw_of("mse_loss", t))
    return MeanSquareError(t).once(x)


def ranking_loss(pos: Tensor, neg: Tensor, M: float = 0.2) -> Tensor:
    return RankingLoss(M)(pos, neg)[0]
