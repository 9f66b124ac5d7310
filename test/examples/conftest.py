import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.devices import missing

EXAMPLES = Path(__file__).parents[2] / "examples" / "autograd"
DEADLINE_SECONDS = 180


@pytest.fixture
def example(monkeypatch):
    """Imports an example as a module."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return __import__


@pytest.fixture(scope="session")
def run():
    def run_script(command, *more, mpi=False, stderr=subprocess.PIPE):
        """From the examples' folder, where no GPU is visible."""
        words = [sys.executable, *command.split(), *map(str, more)]
        if mpi:
            if not (mpiexec := Path(sys.executable).with_name("mpiexec")).exists():
                missing("mpiexec")
            words = [mpiexec, "--hostfile", "host_file", *words]
        environment = {name: os.environ[name] for name in os.environ if "SINGA_" not in name}
        environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(
            words,
            cwd=EXAMPLES,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=DEADLINE_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        return subprocess.CompletedProcess(words, process.returncode, *output)

    return run_script


@pytest.fixture
def cifar(tmp_path):
    """40 training and 8 test images of noise, in the binary format."""
    random = np.random.default_rng(0)
    for name in *(f"data_batch_{number}" for number in range(1, 6)), "test_batch":
        records = random.integers(256, size=(8, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(tmp_path / f"{name}.bin")
    return tmp_path
