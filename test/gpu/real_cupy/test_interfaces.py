"""Sharing memory with the real CuPy, and what it tells of a GPU."""

import os

import numpy as np
import pytest

from singa import device, tensor
from singa.doctor import gpus
from singa.errors import ArgumentError, DeviceError


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
@pytest.mark.parametrize("way", ["from_dlpack", "asarray"])
def test_cupy_views_a_tensor(driver, gpu, cupy, way, dtype):
    t, waits = tensor.from_numpy(np.ones((2, 3), dtype), gpu).transpose(), driver.waits
    array = getattr(cupy, way)(t)
    assert (array.shape, array.dtype, array.data.ptr) == ((3, 2), dtype, t.data.read_address())
    assert array.strides == np.ones((2, 3), dtype).T.strides
    assert driver.waits == waits or way == "asarray"  # CuPy itself may wait for our stream.


def test_a_tensor_views_cupys_array_and_keeps_it_alive(cupy, held):
    start, array = held(), cupy.zeros((1024, 255), np.float32)
    t, address = tensor.from_dlpack(array[1:].T, copy=False), array[1:].data.ptr
    del array
    assert (t.shape, t.data.strides, t.data.read_address()) == ((255, 1023), (1, 255), address)
    assert t.data.storage.owner.ptr % 16 == 0
    assert held() > start
    del t
    assert held() == start


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint8, np.bool_])
def test_other_types_and_arrays_with_gaps_are_copied(gpu, cupy, dtype):
    array = cupy.zeros((4, 6), dtype)[:, ::2]
    t = tensor.from_dlpack(array)
    assert (t.shape, t.device) == ((4, 3), gpu)
    with pytest.raises(ArgumentError):
        tensor.from_dlpack(array, copy=False)


def test_a_consumers_stream_does_none_of_our_work(driver, gpu, cupy):
    t, escaped = tensor.ones((8,), gpu).as_type(tensor.float16), driver.escaped
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        theirs.begin_capture()  # So the driver counts the work that goes to another stream.
        t.__dlpack__(stream=-1, copy=True)
        theirs.end_capture()
        assert cupy.cuda.get_current_stream() is theirs
    assert driver.escaped == escaped + 1
    driver.escaped = escaped


def test_a_gpu_describes_itself(driver, gpu):
    assert device.get_gpu_mem_size(0) == (driver.capacity - driver.device_bytes, driver.capacity)
    brief, verbose = device.device_query(0), device.device_query(0, verbose=True)
    assert brief.startswith("Device id: 0\nName: Null H100\nCompute capability: 9.0\n")
    assert "warpSize: 32" in verbose.removeprefix(brief)
    with pytest.raises(DeviceError, match="there is no GPU 1"):
        device.device_query(1)


def test_the_doctor_reads_the_versions_and_notices_that_nothing_is_computed(cupy):
    found = {each.topic: each.text for each in gpus.check(0)}
    assert found["CuPy"] == f"{cupy.__version__}, on CUDA 12.9; the driver runs up to 12.9"
    assert found["GPUs"] == "1 x Null H100 (80 GB, compute capability 9.0)"
    assert found["cuDNN"].startswith(f"9.29.0, {os.environ['NULL_DRIVER_BUILD']}")
    assert found["GPU kernels"] == "a convolution on cuda:0 is wrong"
