import os

import pytest
from hypothesis import settings
from support.devices import require_gpu

from singa import autograd, device
from singa.backend.cpu.backend import NumpyBackend

pytest_plugins = ["support.fixtures"]

os.environ["SINGA_PRECISION"] = "fp32"  # The tolerances are those of float32, not of TF32.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_PLAIN_HOST = device.Device(-1, NumpyBackend)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    longest = "test/gpu/test_simulated_suite.py", "test/dist/", "test/examples/", "test/benchmarks/"
    items.sort(key=lambda item: [not item.nodeid.startswith(each) for each in longest])


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def dev(request):
    """Each back end in turn: plain NumPy, the tuned CPU one, and a GPU."""
    if request.param == "cuda":
        require_gpu()
        return device.create_cuda_gpu()
    return _PLAIN_HOST if request.param == "numpy" else device.create_cpu_device()


@pytest.fixture(autouse=True)
def _training():
    autograd.training = True
    yield
    autograd.training = False
    device.set_default_device(device.create_cpu_device())
