import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.devices import require_gpu

from singa import device, tensor
from singa._runtime import cores as _cores
from singa.backend.cuda import libraries as cuda
from singa.errors import ArgumentError, DeviceError


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in "SINGA_DEVICE", "SINGA_SHARE_GPU", "OMP_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)


def python(source, **environment):
    command, env = [sys.executable, "-c", source], os.environ | environment
    return subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=120, check=False
    )


def test_there_is_one_host():
    host = device.create_cpu_device()
    assert host is device.get_default_device() is host.host() is pickle.loads(pickle.dumps(host))
    assert host.id() == -1


def test_the_default_device_takes_new_tensors(dev):
    device.set_default_device(dev)
    assert tensor.Tensor((1,)).device is dev
    with pytest.raises(ArgumentError, match="'cpu' is not a device"):
        device.set_default_device("cpu")


def test_a_missing_gpu_names_the_way_out(monkeypatch):
    def no_driver():
        raise DeviceError("there is no driver")

    monkeypatch.setattr(cuda, "count_gpus", no_driver)
    assert device.get_gpu_ids() == []
    with pytest.raises(
        AssertionError, match=r"no usable GPU: there is no driver.*SINGA_DEVICE=cpu"
    ):
        device.create_cuda_gpu()


@pytest.mark.parametrize(("wanted", "complaint"), [(2, "host has 2 GPUs"), (-1, "ids start at 0")])
def test_a_gpu_beyond_those_present(monkeypatch, wanted, complaint):
    monkeypatch.setattr(cuda, "count_gpus", lambda: 2)
    with pytest.raises(DeviceError, match=f"no GPU {wanted}: .*{complaint}"):
        device.create_cuda_gpu_on(wanted)


def test_a_gpu_program_can_be_sent_to_the_cpu(monkeypatch):
    monkeypatch.setattr(cuda, "count_gpus", lambda: pytest.fail("CUDA was started"))
    monkeypatch.setenv("SINGA_DEVICE", "cpu")
    assert device.create_cuda_gpus_on([0, 7]) == [device.create_cpu_device()] * 2
    assert device.get_num_gpus() == 0
    monkeypatch.setenv("SINGA_DEVICE", "tpu")
    with pytest.raises(ArgumentError, match="SINGA_DEVICE='tpu' is not one of cuda, cpu"):
        device.create_cuda_gpu()


def test_the_graph_flag_is_stored_until_a_reset(dev):
    assert dev.graph_enabled() is False
    dev.EnableGraph("True")
    dev.RunGraph(serial=True)
    dev.ResetGraph()
    assert dev.graph_enabled() is True
    dev.Reset()
    assert dev.graph_enabled() is False


def test_the_classic_wrapper_is_the_device_itself(dev):
    backend, wrapper = dev.backend, device.Device(dev.id(), dev)
    assert wrapper is dev
    assert dev.backend is backend
    assert (wrapper.get_id(), wrapper.get_host()) == (dev.id(), device.default_device)
    wrapper.set_rand_seed(3)
    first = dev.random.random()
    dev.SetRandSeed(3)
    assert dev.random.random() == first


@pytest.mark.parametrize(
    "name", ["create_opencl_device", "get_num_opencl_platforms", "get_num_opencl_devices"]
)
def test_there_is_no_opencl(name):
    with pytest.raises(AssertionError, match="no OpenCL back end"):
        getattr(device, name)()


def test_queries_pass_on_what_cuda_says(monkeypatch):
    properties = {"name": b"H100", "major": 9, "minor": 0, "totalGlobalMem": 80}
    properties |= {"multiProcessorCount": 132, "warpSize": 32, "uuid": b"\xff"}
    runtime = SimpleNamespace(memGetInfo=lambda: (70, 80), getDeviceProperties={1: properties}.get)
    backend = SimpleNamespace(xp=SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
    monkeypatch.setattr(cuda, "count_gpus", lambda: 2)
    monkeypatch.setattr(device, "_gpu", lambda id: device.Device(id, lambda _: backend))
    assert device.get_gpu_mem_size(1) == (70, 80)
    brief, verbose = device.device_query(1), device.device_query(1, verbose=True)
    assert brief.startswith("Device id: 1\nName: H100\nCompute capability: 9.0\n")
    assert "warpSize: 32" in verbose.removeprefix(brief)
    for query in device.get_gpu_mem_size, device.device_query:
        with pytest.raises(AssertionError, match="there is no GPU 2"):
            query(2)


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_a_gpu_describes_itself():
    require_gpu()
    free, total = device.get_gpu_mem_size(0)
    assert 0 < free <= total
    assert f"Total global memory: {total}\n" in device.device_query(0, verbose=True)


def test_queries_describe_the_host_when_a_program_is_sent_there(monkeypatch):
    monkeypatch.setenv("SINGA_DEVICE", "cpu")
    free, total = device.get_gpu_mem_size(0)
    assert 0 < free <= total
    assert "CPU (SINGA_DEVICE=cpu)" in device.device_query(0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_importing_and_building_start_nothing():
    result = python("""
import pickle, sys, threading
from singa import autograd, opt, singa_wrap
pickle.loads(pickle.dumps((opt.SGD(0.1, 0.9), singa_wrap.NcclIdHolder(), autograd.Conv2d(1, 2, 3))))
loaded = open("/proc/self/maps").read()
print([name for name in ("libcuda", "libmpi", "libnccl", "libdnnl") if name in loaded])
print([name for name in ("cupy", "mpi4py.MPI") if name in sys.modules], threading.active_count())
""")
    assert result.stdout == "[]\n[] 1\n", result.stderr


def test_a_child_forked_after_threaded_work_can_do_its_own():
    result = python(
        """
import os, signal
from singa import layer, tensor
def work():
    return layer.BatchNorm2d()(layer.Conv2d(16, 3)(tensor.ones((8, 8, 32, 32))))
work()
if not os.fork():
    signal.alarm(60)
    work()
    os._exit(0)
print(os.wait()[1])
""",
        OMP_NUM_THREADS="2",
    )
    assert result.stdout == "0\n", result.stderr


EIGHT = list(range(8))


@pytest.mark.parametrize(
    ("ranks", "quota", "asked", "threads"),
    [
        ([EIGHT], 99, "", 8),
        ([EIGHT] * 3, 99, "", 2),
        ([EIGHT] * 16, 99, "", 1),
        ([EIGHT, [8, 9]], 99, "", 8),
        ([EIGHT] * 2, 4, "", 2),
        ([EIGHT] * 2, 4, "5,1", 5),
    ],
)
def test_ranks_divide_the_cores(monkeypatch, ranks, quota, asked, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda *_, **__: None)
    monkeypatch.setattr(_cores, "_threads", 0)
    monkeypatch.setattr(_cores, "local_ranks", 1)
    limits = [{"cores": cores, "quotas": {"container": quota}} for cores in ranks]
    _cores.share_with(limits[0], limits)
    assert _cores.threads() == threads
