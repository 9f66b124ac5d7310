"""Copies to a GPU: their values, their overlap with computation, and their pinned memory."""

import numpy as np
import pytest
from gpu import null, simulation
from gpu.simulation import host_waits, named, recording

from singa import device, model, tensor
from singa._core.tensor import NUMPY_TYPES, empty
from singa.backend.cuda import uploads

MIB = 1 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [tensor.float32, tensor.float16, tensor.int32])
@pytest.mark.parametrize(
    ("dims", "axes"),
    [
        ((3, 5), (0, 1)),
        ((70_001,), (0,)),
        ((2_200_000,), (0,)),
        ((9, 300, 301, 3), (0, 3, 1, 2)),
        ((2, 1, 1500, 1501), (3, 1, 0, 2)),  # One step along its first axis is more than a block.
    ],
)
def test_every_element_arrives_in_its_place(gpu, dims, axes, dtype):
    target = empty(gpu.backend, dims, dtype).permuted(axes)
    values = np.random.default_rng(0).integers(2000, size=target.dims, dtype=np.int16)
    expected = values.astype(NUMPY_TYPES[dtype])
    target.copy_from_array(values)
    values[...] = -1  # The array is free at once.
    np.testing.assert_array_equal(target.to_array(), expected)


@pytest.mark.gpu
def test_an_upload_does_not_overtake_the_work_that_reads_its_tensor(gpu):
    x, total = tensor.Tensor((MIB // 4,), gpu), tensor.Tensor((MIB // 4,), gpu)
    for value in range(1, 10):  # More than a block holds.
        x.copy_from_numpy(np.full(x.shape, value, np.float32))
        total += x
    assert set(tensor.to_numpy(total)) == {45}


@pytest.mark.gpu
def test_a_graph_reads_each_large_upload_and_repeats_its_own(gpu, replays):
    x, sums = tensor.Tensor((MIB // 4,), gpu), []
    step = model.graph(lambda x: x + tensor.from_numpy(np.full(x.shape, 100, np.float32), gpu))
    for value in range(5):
        x.copy_from_numpy(np.full(x.shape, value, np.float32))
        sums.append(set(tensor.to_numpy(step(x))))
    assert sums == [{100 + value} for value in range(5)]
    assert replays


def upload_between_kernels():
    gpu = device.create_cuda_gpu()
    x, small = tensor.Tensor((MIB // 4,), gpu), tensor.Tensor((64,), gpu)
    with recording() as large_calls:
        for _ in range(2):
            x += 1
            x.copy_from_numpy(np.zeros(x.shape))
        x += 1
    with recording() as small_calls:
        small.copy_from_numpy(np.zeros(small.shape))
    return large_calls, small_calls


def predecessors(calls):
    """For each kernel and copy, in order, the numbers of those that its stream puts before it."""
    streams, events, found = {}, {}, []
    for call in calls:
        if call.name == "cuEventRecord":
            events[call.event] = set(streams.get(call.stream, ()))
        elif call.name == "cuStreamWaitEvent":
            streams.setdefault(call.stream, set()).update(events[call.event])
        elif call.name in ("cuLaunchKernel", "cuMemcpyHtoDAsync", "cuMemcpyDtoDAsync"):
            found.append((call.name, set(streams.setdefault(call.stream, set()))))
            streams[call.stream].add(len(found) - 1)
    return found


def test_a_large_upload_crosses_the_bus_while_earlier_kernels_run(tmp_path):
    large, small = simulation.run_function(tmp_path, upload_between_kernels)
    assert predecessors(large) == [
        ("cuLaunchKernel", set()),
        ("cuMemcpyHtoDAsync", {0}),  # Its new buffer may have been that kernel's.
        ("cuMemcpyDtoDAsync", {0, 1}),
        ("cuLaunchKernel", {0, 1, 2}),
        ("cuMemcpyHtoDAsync", {0, 1, 2}),  # The buffer has been read, but the kernel may run on.
        ("cuMemcpyDtoDAsync", {0, 1, 2, 3, 4}),
        ("cuLaunchKernel", {0, 1, 2, 3, 4, 5}),
    ]
    assert host_waits(large) == host_waits(small) == []
    assert predecessors(small) == [("cuMemcpyHtoDAsync", set())]
    assert named(small, "cuMemcpyHtoDAsync")[0].stream == 0


def run_ahead_of_the_gpu():
    """The pinned bytes, the host's waits and the watched ones, after each stage."""
    from null_gpu import state

    gpu, watched, seen = device.create_cuda_gpu(), [], []
    gpu.backend.wait_for, before = watched.append, state.pinned_bytes

    def upload(nbytes, times):
        target = empty(gpu.backend, (nbytes // 4,), tensor.float32)
        for _ in range(times):
            target.copy_from_array(np.broadcast_to(np.float32(1), target.dims))
        seen.append((state.pinned_bytes - before, state.waits, len(watched)))

    upload(16 * MIB, 3)
    state.busy = 1
    upload(256, 2000)
    upload(16 * MIB, 15)
    upload(300 * MIB, 1)
    return seen


def test_pinned_memory_is_bounded(tmp_path):
    keeping_up, small, within, beyond = null.run_function(tmp_path, run_ahead_of_the_gpu)
    assert keeping_up == (uploads.BLOCK_BYTES, 0, 0)
    assert small[0] <= 2 * uploads.BLOCK_BYTES
    assert within[0] >= 240 * MIB
    assert within[1:] == (0, 0)
    assert beyond[0] == 256 * MIB
    assert beyond[1] == beyond[2] > 0  # A stuck exchange ends each wait, as it does any other.


def upload_to_a_full_gpu():
    from null_gpu import state

    gpu = device.create_cuda_gpu()
    target = empty(gpu.backend, (16 * MIB,), tensor.float32)
    values = np.broadcast_to(np.float32(1), target.dims)
    state.capacity, before = state.device_bytes + MIB, state.copies
    target.copy_from_array(values)
    direct = state.copies - before
    state.capacity += 64 * MIB
    target.copy_from_array(values)
    overlapped = state.copies - before - direct
    return direct, overlapped, empty(gpu.backend, target.dims, tensor.float32).size


def test_the_buffer_for_overlap_never_takes_a_tensors_room(tmp_path):
    assert null.run_function(tmp_path, upload_to_a_full_gpu) == (16, 32, 16 * MIB)
