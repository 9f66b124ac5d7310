"""A GPU's calls beside other threads: the watchdog needs the GIL, and launches share memory."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu import null, simulation
from gpu.simulation import recording
from gpu.training import Trainer

from singa import autograd, device, model, opt, tensor

# None of these queues, waits, allocates or frees on a GPU.
NEVER_BLOCK = {
    "cuCtxSetCurrent", "cudaGetDevice", "cudaSetDevice", "cuGetProcAddress_v2",
    "cuDriverGetVersion", "cudaGetDeviceCount", "cudaDeviceGetAttribute", "cudaDeviceGetPCIBusId",
    "cudaMemGetInfo", "cudaPointerGetAttributes",
    "cudnnBackendCreateDescriptor", "cudnnBackendSetAttribute",
}  # fmt: skip


def use_everything():
    import cupy
    import null_gpu

    with null_gpu.watching_the_gil() as (held, released):
        gpu = device.create_cuda_gpu()
        trainer = Trainer(gpu, opt.SGD(0.1, momentum=0.9))
        for precision in "tf32", "bf16":
            device.set_precision(precision)
            tensor.to_numpy(trainer.step())
        large = tensor.Tensor((1 << 20,), gpu)
        step = model.graph(lambda x: tensor.exp(x) + 1)
        null_gpu.state.busy = 1
        for _ in range(70):  # Until the pinned memory runs out.
            large.copy_from_numpy(np.broadcast_to(np.float32(0), large.shape))
            step(large)
        stack = tensor.ones((2, 3, 3), gpu)
        tensor.mult(stack, stack).l2()
        cupy.from_dlpack(large).sum()
        gpu.backend.release_graphs()
        del trainer, step, large
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
    return held, released


def test_no_call_that_may_block_holds_the_gil(tmp_path):
    held, released = null.run_function(tmp_path, use_everything)
    assert "cuCtxSetCurrent" in held
    assert held <= NEVER_BLOCK
    assert released >= {
        "cuLaunchKernel", "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoDAsync_v2", "cuMemcpyDtoHAsync_v2",
        "cuEventCreate", "cuEventRecord", "cuEventQuery", "cuEventSynchronize", "cuEventDestroy_v2",
        "cuStreamWaitEvent", "cuStreamSynchronize", "cuModuleLoadData",
        "cudaMalloc", "cudaFree", "cudaHostAlloc",
        "cudaGraphInstantiate", "cudaGraphLaunch", "cudaGraphExecDestroy",
        "cublasCreate_v2", "cublasSgemm_v2", "cublasGemmEx",
        "cudnnCreate", "cudnnBackendFinalize", "cudnnBackendExecute",
    }  # fmt: skip


def launchers(gpu):
    """A call of each library that launches work. None passes the gate of a recording."""
    x, convolution = tensor.ones((1, 4, 5, 5), gpu), autograd.Conv2d(4, 4, 3, bias=False)
    matrix = tensor.ones((4, 4), gpu).data
    calls = {
        "cuLaunchKernel": lambda: autograd.relu(x),
        "cublasSgemm": lambda: gpu.backend.matmul(matrix, matrix),
        "cudnnBackendExecute": lambda: convolution(x),
    }
    x.data = x.data.as_channels_last()
    for call in calls.values():
        call()
    return calls


def launch_as_a_capture_begins():
    """The other thread is past the gate already, so only the choice of stream keeps it out."""
    gpu = device.create_cuda_gpu()
    calls, context, streams = launchers(gpu), gpu.backend.context, {}
    context.use_stream(context.beside().stream)
    with ThreadPoolExecutor(1) as other:
        for name, call in calls.items():
            with recording() as made:
                call()
                other.submit(call).result()
                call()
            streams[name] = [each.stream for each in made if each.name == name]
    return streams


def test_a_capture_takes_only_its_own_threads_launches(tmp_path):
    streams = simulation.run_function(tmp_path, launch_as_a_capture_begins)
    assert list(streams.values()) == [[1, 0, 1]] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuLaunchKernel", "cublasSgemm", "cudnnBackendExecute"])
def test_launches_take_turns(gpu, name):
    thread, overtook = threading.Thread(target=launchers(gpu)[name]), []

    def slow_launch():
        thread.start()
        thread.join(0.1)
        overtook.append(not thread.is_alive())

    gpu.backend.context.in_turn(slow_launch)
    thread.join(60)
    assert overtook == [False]
    assert not thread.is_alive()
