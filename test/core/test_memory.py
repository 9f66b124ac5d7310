import gc

import numpy as np
import pytest
from support.arrays import normal

from singa import autograd, layer, opt, tensor
from singa._core.memory import HostBlock, pool_statistics


@pytest.mark.parametrize("size", [0, 1, 64, 1025, 1 << 20])
def test_a_block_is_aligned_and_returns_to_the_pool(size):
    block = HostBlock(size)
    address = block.ptr
    assert address % 64 == 0
    assert len(memoryview(block)) == size
    assert HostBlock(size).ptr != address
    del block
    assert HostBlock(size).ptr == address


def test_a_view_keeps_its_memory():
    view = tensor.ones((100,)).data.read()
    tensor.zeros((100,))
    assert view.all()


def test_too_large_a_tensor_is_a_memory_error():
    with pytest.raises(MemoryError, match="too large"):
        tensor.Tensor((1 << 40, 1 << 40))


def test_a_steady_step_takes_nothing_from_the_system():
    conv, norm, pool = layer.Conv2d(8, 3), layer.BatchNorm2d(), layer.MaxPool2d(2)
    inner, dense, sgd = layer.Conv2d(8, 3, padding=1), layer.Linear(3), opt.SGD(0.01, 0.9)
    x, labels = tensor.from_numpy(normal(4, 3, 10, 10)), tensor.from_numpy(np.arange(4) % 3)
    history = []
    gc.collect()
    gc.disable()  # A step must free its tensors without the cycle collector.
    try:
        for _ in range(20):
            y = pool(autograd.relu(norm(conv(x))))
            y = autograd.globalaveragepool(autograd.add(inner(y), y))
            sgd(autograd.softmax_cross_entropy(dense(autograd.flatten(y)), labels))
            history.append(pool_statistics())
    finally:
        gc.enable()
    assert history[2] == history[-1]
