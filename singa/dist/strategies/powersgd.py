"""PowerSGD, by Vogels, Karimireddy and Jaggi (arXiv 1905.13727)."""

import math
from collections.abc import Sequence
from itertools import accumulate
from numbers import Integral

import numpy as np

from singa import dist, state, tensor
from singa.errors import ArgumentError
from singa.tensor import Tensor


class PowerSGD(dist.Strategy):
    """A gradient M, as a matrix, travels as two factors with `rank` columns.

    The ranks sum P = M Q, make its columns orthonormal, sum Q = M' P, and apply P Q'. Each adds
    what it has left out to its next M, and Q starts the next step. Vectors travel whole, and so do
    matrices whose factors would be more than half their size.
    """

    joinable = True
    rank: int
    errors: state.PerParameter
    factors: state.PerParameter

    def __init__(self, rank: int = 4) -> None:
        if isinstance(rank, bool) or not (isinstance(rank, Integral) and rank > 0):
            raise ArgumentError(f"PowerSGD: rank must be a positive integer, not {rank!r}")
        self.rank = int(rank)
        self.errors, self.factors = state.PerParameter(), state.PerParameter()

    def declare_state(self) -> dict[str, state.Kind]:
        return {"errors": state.PerRank(), "factors": state.Shared()}

    def describe(self, buckets: Sequence[dist.Bucket]) -> str:
        return f"a step of PowerSGD(rank={self.rank})"

    def send(self, bucket: dist.Bucket, step: dist.Step) -> list[Tensor]:
        return _start_sums(
            [self._left_factor(p, g) if self._gains(p) else g for p, g in bucket.pairs]
        )

    def finish(self, step: dist.Step) -> None:
        second_rounds = [self._send_right_factors(each, step.sent[each]) for each in step.buckets]
        for matrices in second_rounds:
            for parameter, gradient, left, right in matrices:
                gradient.copy_data((left @ right.transpose()).reshape(gradient.shape))
                # Unscaled, the next P would grow as the gradient's square, and might overflow.
                # A column of zeros would stay one for good, as after a gradient of zeros.
                sizes = tensor.sum(tensor.abs(right), 0)
                is_zero = tensor.eq(sizes, 0)
                kept = is_zero * self.factors[parameter]
                self.factors[parameter] = right / (sizes + is_zero) + kept
        step.update(step.buckets)

    def _gains(self, parameter: Tensor) -> bool:
        if parameter.ndim() < 2 or not parameter.size():
            return False
        return 2 * self.rank * sum(_as_matrix(parameter)) <= parameter.size()

    def _left_factor(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        shape, device = _as_matrix(parameter), parameter.device
        error, right = self.errors.get(parameter), self.factors.get(parameter)
        if error is None or error.shape != shape:
            error = self.errors[parameter] = Tensor(shape, device)
        if right is None or right.shape != (shape[1], self.rank):
            drawn = np.random.default_rng(0).standard_normal((shape[1], self.rank), np.float32)
            right = self.factors[parameter] = tensor.from_numpy(drawn, device)
        error.to_device(device)
        right.to_device(device)
        error += gradient.reshape(shape)
        return tensor.mult(error, right)

    def _send_right_factors(
        self, bucket: dist.Bucket, sums: list[Tensor]
    ) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Each matrix's parameter, gradient and two factors."""
        matrices, rights = [], []
        for (parameter, gradient), total in zip(bucket.pairs, sums, strict=True):
            if not self._gains(parameter):
                gradient.copy_data(total)
                continue
            # Householder's method gives orthonormal columns even if the gradient's rank is lower.
            left = tensor.from_numpy(np.linalg.qr(np.asarray(total))[0], parameter.device)
            error = self.errors[parameter]
            rights.append(error.transpose() @ left)
            error -= left @ rights[-1].transpose()
            matrices.append((parameter, gradient, left))
        return [(*each, right) for each, right in zip(matrices, _start_sums(rights), strict=True)]


def _as_matrix(parameter: Tensor) -> tuple[int, int]:
    return parameter.shape[0], math.prod(parameter.shape[1:])


def _start_sums(terms: list[Tensor]) -> list[Tensor]:
    """The ranks' sums of these, in one exchange."""
    if not terms:
        return []
    starts = [0, *accumulate(each.size() for each in terms)]
    vector = Tensor((starts[-1],), terms[0].device)
    sums = [dist.view(vector, at, each.shape) for each, at in zip(terms, starts, strict=False)]
    for total, term in zip(sums, terms, strict=True):
        total.copy_data(term)
    dist.all_reduce(vector)
    return sums
