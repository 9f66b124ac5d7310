import gc
import subprocess
import sys
from itertools import pairwise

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


def test_live_blocks_never_overlap():
    random, live = np.random.default_rng(0), {}
    used = pool_statistics()["used"]
    for _ in range(3000):
        live[random.integers(60)] = HostBlock(int(2 ** random.uniform(12, 25)))
        ranges = sorted((each.ptr, each.ptr + each.nbytes) for each in live.values())
        assert all(end <= start for (_, end), (start, _) in pairwise(ranges))
    live.clear()
    assert pool_statistics()["used"] <= used


def held_after(program):
    """In a process of its own, whose pool is empty."""
    script = f"""
from singa._core.memory import HostBlock, pool_statistics
{program}
print(pool_statistics()["used"] + pool_statistics()["cached"])"""
    return int(subprocess.check_output([sys.executable, "-c", script]))


def test_dropped_blocks_make_room_for_other_sizes():
    program = "for n in 64, 4, 16, 1, 32: [HostBlock((64 << 20) // n) for _ in range(n)]"
    assert held_after(program) == 64 << 20


def test_sizes_that_keep_growing_leave_nothing_behind():
    assert held_after("for n in range(300, 400, 10): HostBlock(n << 20)") == 390 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_process_that_is_short_of_addresses_gets_what_it_asks_for():
    program = """
import resource
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (64 << 20),) * 2)
block = HostBlock(32 << 20)
try:
    other = HostBlock(48 << 20)
except MemoryError:
    del block
    block = HostBlock(48 << 20)"""
    assert held_after(program) == 48 << 20
