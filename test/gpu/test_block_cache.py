"""The dropped memory that a GPU keeps for its next tensors."""

import weakref

import numpy as np
import pytest
from gpu.simulation import run_function
from gpu.training import Trainer

from singa import device, opt, tensor
from singa._core.block_cache import BlockCache, for_cupy

KIB = 1 << 10
CAPACITY = 1024 * KIB


class Memory:
    def __init__(self, ptr, nbytes):
        self.ptr, self.nbytes = ptr, nbytes


class Pool:
    def __init__(self):
        self.calls, self.lent = 0, weakref.WeakSet()

    def __call__(self, nbytes):
        self.calls += 1
        self.lent.add(memory := Memory(self.calls << 32, nbytes))
        return memory

    def lent_bytes(self):
        return sum(each.nbytes for each in self.lent)


@pytest.fixture
def pool():
    return Pool()


@pytest.fixture
def cache(pool):
    return BlockCache(pool, CAPACITY)


@pytest.mark.parametrize("nbytes", [1, 2 * KIB, 100 * KIB])
def test_memory_is_reused_once_it_is_dropped(cache, pool, nbytes):
    first, second = cache(nbytes), cache(nbytes)
    address = first.ptr
    assert second.ptr != address
    del first
    assert cache(nbytes + 512).ptr != address
    assert cache(nbytes).ptr == address
    assert pool.calls == 3


def test_memory_that_cupy_has_seen_is_not_reused(cache):
    memory = for_cupy(cache(KIB))
    assert isinstance(memory, Memory)
    assert for_cupy(memory) is memory
    assert cache(KIB).ptr != memory.ptr


def test_it_holds_no_more_than_its_capacity_and_old_sizes_go(cache, pool):
    held = []
    for nbytes in np.random.default_rng(0).integers(1, 128 * KIB, 500):
        cache(nbytes), cache(nbytes // 64 + 1)
        held.append(pool.lent_bytes())
    assert CAPACITY / 2 < max(held) <= CAPACITY
    cache(77 * KIB)
    calls = pool.calls
    cache(77 * KIB)
    assert pool.calls == calls
    cache.clear()
    assert pool.lent_bytes() == 0


def test_a_large_tensor_gets_the_room_of_all_but_small_blocks(cache, pool):
    for nbytes in KIB, 100 * KIB, CAPACITY:
        cache(nbytes)
    assert pool.lent_bytes() == KIB


def train_with_and_without():
    """The simulator turns the cache off, so that it notices the use of freed memory."""
    gpu, losses = device.create_cuda_gpu(), []
    for allocate in gpu.backend.allocate, BlockCache(gpu.backend.allocate, CAPACITY):
        gpu.backend.allocate = allocate
        trainer = Trainer(gpu, opt.SGD(0.1, momentum=0.9))
        losses.append([trainer.step() for _ in range(4)])
    return [[tensor.to_numpy(loss).item() for loss in each] for each in losses]


def test_reuse_changes_no_value(tmp_path):
    without, cached = run_function(tmp_path, train_with_and_without)
    assert cached == without
    assert np.isfinite(cached).all()
