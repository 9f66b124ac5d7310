"""The tests that need a GPU, and the examples, on simulated GPUs."""

import re
import shutil
import struct
import sys
import sysconfig

import numpy as np
import pytest
from gpu import null
from gpu.cupy_calls import disagreements
from gpu.simulation import run_command
from support.devices import missing


@pytest.fixture(scope="module")
def cupy_calls(tmp_path_factory):
    """The file in which the first test has the simulator note what it stands in for."""
    return tmp_path_factory.mktemp("cupy") / "calls"


def test_the_gpu_tests_pass(tmp_path, cupy_calls):
    options = "-rfEs", "-p", "no:cacheprovider", "--basetemp", tmp_path / "pytest"
    command = sys.executable, "-m", "pytest", "-m", "gpu and not real_gpu", *options
    output = run_command(tmp_path, *command, timeout=1200, SIMULATOR_CUPY_CALLS=str(cupy_calls))
    assert " passed" in output
    assert ": no GPU" not in output
    assert "test/dist/test_collectives.py ." in output  # NCCL's are among them.


def test_the_real_cupy_agrees_on_all_their_operations(tmp_path, cupy_calls):
    if not cupy_calls.exists():
        missing("the record of test_the_gpu_tests_pass")
    tried, found = null.run_function(tmp_path, disagreements, SIMULATOR_CUPY_CALLS=str(cupy_calls))
    assert found == []
    assert {"add.at", "einsum", "ndarray.reshape", "ndarray.__setitem__", "where"} <= tried


MISTAKES = """
import cupy, numpy as np
cupy.cuda.Device(0).use()
x = cupy.ones((2, 3), np.float32)
x + x, x.reshape(-1)
cupy.concatenate([x] * 9)
cupy.add(x, x, subok=True)
x[0] = [1, 2, 3]
"""


def test_what_only_numpy_can_do_is_found(tmp_path):
    calls = {"SIMULATOR_CUPY_CALLS": str(tmp_path / "calls")}
    run_command(tmp_path, sys.executable, "-c", MISTAKES, **calls)
    _, found = null.run_function(tmp_path, disagreements, **calls)
    assert [each.split("'")[1] for each in found] == ["concatenate", "add", "ndarray.__setitem__"]


@pytest.fixture
def digits(tmp_path):
    """A few images, since the simulator is slow."""
    for prefix, count in ("train", 64), ("t10k", 16):
        images = np.random.default_rng(0).integers(256, size=(count, 28, 28), dtype=np.uint8)
        labels = np.arange(count, dtype=np.uint8) % 10
        for name, array in ("images-idx3", images), ("labels-idx1", labels):
            header = struct.pack(f">{1 + array.ndim}i", 0x800 + array.ndim, *array.shape)
            (tmp_path / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())
    return tmp_path


@pytest.mark.parametrize("start", ["mpiexec", "multiprocessing"])
def test_the_examples_train_on_two_gpus_as_on_the_cpu(digits, start):
    command = [sys.executable, "examples/autograd/mnist_multiprocess.py"]
    if start == "mpiexec":
        launcher = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or missing("mpiexec")
        hosts = "--hostfile", "examples/autograd/host_file"
        command = [launcher, *hosts, sys.executable, "examples/autograd/mnist_dist.py"]
    command += ["--data", digits, "--epochs", "2", "--batch-size", "8", "--lr", "0.002"]
    on_gpus, on_cpu = (
        run_command(digits, *command),
        run_command(digits, *command, "--device", "cpu"),
    )
    assert "Device: cuda:0, ranks: 2, transport: NCCL" in on_gpus
    losses, expected = (re.findall(r"loss = ([\d.]+)", output) for output in (on_gpus, on_cpu))
    assert len(losses) == 2
    np.testing.assert_allclose(np.double(losses), np.double(expected), rtol=1e-4)
