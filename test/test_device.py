import os
import pickle
import subprocess
import sys

import pytest

from singa import _host, device, tensor
from singa.backend import cuda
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
    monkeypatch.setattr(_host, "cores", lambda: EIGHT)
    monkeypatch.setattr(_host, "_container_quota", lambda: quota)
    monkeypatch.setattr(_host.threadpoolctl, "threadpool_limits", lambda *_, **__: None)
    monkeypatch.setattr(_host, "_threads", 0)
    monkeypatch.setattr(_host, "local_ranks", 1)
    _host.share_with(ranks)
    assert _host.threads() == threads
