"""These tests run only over the null driver, where ../test_real_cupy_suite.py starts them."""

import gc
import os
import sys
from types import ModuleType

import pytest

from singa import device


@pytest.fixture(scope="session")
def _watched_cupy(tmp_path_factory):
    """Leaves a file with the names that singa has taken from CuPy's modules."""
    if "NULL_DRIVER_BUILD" not in os.environ:
        pytest.skip("not over the null driver")
    import cupy

    used = set()

    class Watched(ModuleType):
        def __getattribute__(self, name):
            if sys._getframe(1).f_globals.get("__name__", "").startswith("singa."):
                used.add(name)
            return super().__getattribute__(name)

    for module in cupy, cupy.cuda, cupy.cuda.runtime:
        module.__class__ = Watched
    yield
    (tmp_path_factory.getbasetemp() / "used-names").write_text(" ".join(used))


@pytest.fixture
def driver(_watched_cupy):
    """The counters. See null_driver/site/null_gpu.py."""
    from null_gpu import state

    capacity, escaped = state.capacity, state.escaped
    yield state
    state.capacity, state.busy = capacity, 0
    assert state.escaped == escaped, "work was queued beside a capture, so replays would lack it"


@pytest.fixture
def gpu(driver):
    yield device.create_cuda_gpu()
    device.set_precision("fp32")


@pytest.fixture
def cupy(gpu):
    import cupy

    return cupy


@pytest.fixture
def held(driver, gpu, cupy):
    """Gives the bytes that the driver has lent, once all that is kept for reuse is given back."""

    def measure():
        gc.collect()
        gpu.Sync()
        gpu.backend.block_cache.clear()
        cupy.get_default_memory_pool().free_all_blocks()
        return driver.device_bytes

    gc.collect()
    gc.freeze()  # So that the test's many collections are quick.
    measure()
    plugs = _plug_gaps(driver, cupy.get_default_memory_pool())
    yield measure
    plugs.clear()
    gc.unfreeze()


def _plug_gaps(driver, pool):
    """Take what earlier tests have left free in split blocks, so that new memory is counted."""
    capacity, driver.capacity = driver.capacity, driver.device_bytes
    plugs, size = [], 1 << 30
    while pool.free_bytes():
        try:
            plugs.append(pool.malloc(size))
        except MemoryError:
            size //= 2
    driver.capacity = capacity
    return plugs
