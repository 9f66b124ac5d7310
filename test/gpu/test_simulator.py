"""The simulator notices the mistakes that the other tests rely on it to notice."""

import numpy as np
import pytest
from gpu.simulation import host_waits, recording, run_function

from singa import device, tensor
from singa._core.driver import Kernel
from singa._core.tensor import empty, kInt
from singa.backend.cuda import kernels
from singa.dist.transport import exchanges
from singa.dist.transport.base import Stats


def failure_of(action):
    try:
        action()
    except Exception as error:
        return str(error)
    return ""


def misuse_arrays():
    other = tensor.ones((1,), device.create_cuda_gpu_on(1)).data.read()
    array = tensor.ones((1,), device.create_cuda_gpu_on(0)).data.read()
    with recording() as calls:
        bool(array), float(array[0]), array[array > 0]
    actions = lambda: np.asarray(array), lambda: array + np.ones(1), lambda: array + other
    return [call.by for call in host_waits(calls)], [failure_of(each) for each in actions]


def test_arrays_keep_to_their_gpu(tmp_path):
    reads, (converted, mixed, crossed) = run_function(tmp_path, misuse_arrays)
    assert reads == ["__bool__", "__float__", "mask"]
    assert "Implicit conversion" in converted
    assert "Unsupported type" in mixed
    assert "GPU 1" in crossed


def write_out_of_bounds():
    dev = device.create_cuda_gpu()
    dev.backend.kernels.fill(5, tensor.ones((4,), dev).data, 5, 1.0)
    return failure_of(dev.Sync)


def pass_host_memory():
    fill = device.create_cuda_gpu().backend.kernels.fill
    return failure_of(lambda: fill(4, tensor.ones((4,)).data, 4, 1.0))


@pytest.mark.parametrize(
    ("misuse", "report"),
    [(write_out_of_bounds, "out of bounds"), (pass_host_memory, "not on its GPU")],
)
def test_a_misused_kernel_is_reported(tmp_path, misuse, report):
    assert report in run_function(tmp_path, misuse)


def use_a_buffer_in_flight(sgd):
    dev, job = device.create_cuda_gpu_on(sgd.local_rank), sgd.communicator.job
    x, transport = tensor.ones((3,), dev), job.transport(dev)
    work = transport.start(exchanges.dense, [x.data], job.group.propose("a sum"), Stats())
    early = tensor.to_numpy(x)
    x.set_value(5)
    return early, failure_of(work.wait)


def test_a_buffer_in_flight_is_garbage_and_may_not_be_written(tmp_path):
    for early, failure in run_function(tmp_path, use_a_buffer_in_flight, ranks=2):
        assert np.isnan(early).all()
        assert "written during its exchange" in failure


COOPERATING = """
KERNEL cooperate(int* out) {
  __shared__ int reversed[256];
  reversed[255 - threadIdx.x] = thread_index();
  __syncthreads();
  int value = __shfl_xor_sync(~0u, reversed[threadIdx.x], 1);
  out[thread_index()] = value;
  if (threadIdx.x >= 64) return;
  atomicAdd(out + 512, __popc(__ballot_sync(~0u, value % 4 == 0)));
}
"""


def cooperate():
    backend = device.create_cuda_gpu().backend
    module = backend.xp.RawModule(code=kernels.sources()["updates.cu"] + COOPERATING)
    out = empty(backend, (513,), kInt)
    out.SetFloatValue(0)
    Kernel(backend.context, "cooperate", module.get_function("cooperate").kernel, b"w")(512, out)
    return out.to_array()


def test_threads_cooperate(tmp_path):
    out = run_function(tmp_path, cooperate)
    np.testing.assert_array_equal(out[:512], np.arange(512) ^ 255 ^ 1)
    assert out[512] == 2 * 64 * 8
