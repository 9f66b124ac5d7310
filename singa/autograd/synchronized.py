"""Batch normalization over the samples of all ranks."""

from typing import TYPE_CHECKING

import numpy as np

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kFloat32
from singa.autograd.normalization import EPSILON, BatchNorm, check_channels, gradients

if TYPE_CHECKING:
    from singa.dist.collectives import Collectives


class SyncBatchNorm(BatchNorm):
    """For training. The ranks' batches may differ in size."""

    def __init__(
        self, running_mean: Raw, running_var: Raw, momentum: float, collectives: "Collectives"
    ) -> None:
        super().__init__(running_mean, running_var, momentum)
        self._collectives = collectives

    def normalise(self, x: Raw, scale: Raw, bias: Raw, training: bool) -> tuple[Raw, Raw, Raw]:
        check_channels(x, scale, bias, self.running_mean, self.running_var)
        group, channels = self._collectives.group, x.dims[1]
        # Each rank fills its own row. Summing squares instead would lose a small variance.
        table = Raw((group.size, 3, channels), x.device())
        own = table.write()[group.rank]
        own[0][...] = x.size // channels
        own[1][...], own[2][...] = (each.read() for each in x.backend.channel_moments(x))
        self._collectives.sum([table], "synchronised batch norm")
        counts, means, variances = (table.read()[:, i].astype(np.float64) for i in range(3))
        self._count = count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        variance = (counts * (variances + (means - mean) * (means - mean))).sum(0) / count
        unbiased = variance * count / x.backend.xp.maximum(count - 1, 1)
        adopt = x.backend.adopt
        mean, variance, unbiased = (adopt(each, kFloat32) for each in (mean, variance, unbiased))
        for running, batch in (self.running_mean, mean), (self.running_var, unbiased):
            x.backend.track(running, batch, 1 - self.momentum, self.momentum)
        return x.backend.batch_norm(x, mean, variance, scale, bias, EPSILON), mean, variance

    def backward(self, dy: Raw) -> tuple[Raw, Raw, Raw]:
        x, mean, variance, scale = self.saved
        dx, dscale, dbias = gradients(dy, x, mean, variance, scale, EPSILON)
        totals = [each.AsType(kFloat32) for each in (dscale, dbias)]
        self._collectives.sum(totals, "the backward of synchronised batch norm")
        # dx has had this rank's means of the two taken out, where those of all ranks are due.
        gain = scale.read() / x.backend.xp.sqrt(variance.read() + EPSILON)
        count = x.size // x.dims[1]
        slope, offset = (
            x.backend.adopt(gain * (own.read() / count - total.read() / self._count), kFloat32)
            for own, total in zip((dscale, dbias), totals, strict=True)
        )
        dx += x.backend.batch_norm(x, mean, variance, slope, offset, EPSILON)
        return dx, dscale, dbias
