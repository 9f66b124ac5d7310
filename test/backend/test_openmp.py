"""oneDNN under the settings that let OpenMP start fewer threads than it is asked for."""

import sys

import pytest
from support.jobs import run

PRODUCTS = """
import numpy as np
from singa import tensor
from singa.backend.settings import Window

draw = np.random.default_rng(0).standard_normal
arrays = [draw(dims, np.float32) for dims in ((256, 512), (8, 32, 16, 16), (8, 48, 16, 16))]
a, x, dy = (tensor.from_numpy(each).data for each in arrays)
product = a.backend.matmul(a, a.permuted()).to_array()
np.testing.assert_allclose(product, arrays[0] @ arrays[0].T, atol=1e-2)
dw = a.backend.conv2d_weight_grad(dy, x, (48, 32, 1, 1), Window((1, 1))).to_array()
np.testing.assert_allclose(dw[..., 0, 0], np.einsum("nihw,nohw->oi", *arrays[1:]), atol=1e-2)
"""


@pytest.mark.parametrize(
    "setting", [{"OMP_THREAD_LIMIT": "2"}, {"OMP_DYNAMIC": "true"}, {"OMP_MAX_ACTIVE_LEVELS": "0"}]
)
def test_no_work_is_left_to_threads_that_never_start(setting):
    status, output = run([sys.executable, "-c", PRODUCTS], OMP_NUM_THREADS="8", **setting)
    assert status == 0, output
