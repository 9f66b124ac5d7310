import pytest
from support.devices import require_gpu

from singa import device
from singa.backend.cuda.capture import Graph


@pytest.fixture
def gpu():
    require_gpu()
    yield device.create_cuda_gpu()
    device.set_precision("fp32")


@pytest.fixture
def mixed(gpu, monkeypatch):
    if gpu.backend.capability < 80:
        pytest.skip("this GPU has no bfloat16")
    monkeypatch.setattr(gpu.backend, "precision", "bf16")
    return gpu


@pytest.fixture
def replays(monkeypatch):
    made, replay = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: (made.append(None), replay(graph)))
    return made
