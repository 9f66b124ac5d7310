import pytest
from support.devices import require_gpu

from singa import device


@pytest.fixture
def gpu():
    require_gpu()
    return device.create_cuda_gpu()
