"""The host's top-K, which searches only what a sample suggests, against a sort."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.exchange import normal, selected

from singa.dist.transport.codec import HostCodec

SIZE = 50_021
(NORMAL,) = normal([SIZE], 0)
SAMPLED = np.arange(SIZE) % 61 == 0
VECTORS = {
    "normal": NORMAL,
    "many ties": np.round(4 * NORMAL),
    "nearly all zeros": NORMAL * (np.abs(NORMAL) > 3),
    "a sample too large": NORMAL * (1 + 99 * SAMPLED),
    "a sample too small": NORMAL * ~SAMPLED,
    "sorted": np.sort(np.abs(NORMAL)),
    "infinities": np.where(NORMAL > 3.5, -np.inf, NORMAL),
}


@pytest.mark.parametrize("name", VECTORS)
def test_top_k_is_exact_whatever_the_sample_holds(name):
    codec, vector = HostCodec(), VECTORS[name].astype(np.float32)
    for share in 1e-5, 0.01, 0.05, 0.5, 1:
        values, residual = vector.copy(), np.empty_like(vector)
        codec.select(values, residual, codec.cut_top(values, int(np.ceil(share * SIZE))), None)
        assert_array_equal(values, selected(vector, share, top=True))
        assert_array_equal(values + residual, vector)
