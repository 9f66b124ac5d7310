"""Running scripts as real jobs, under a deadline."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support.devices import missing, require_module

TESTS = Path(__file__).resolve().parents[1]
DEADLINE = int(os.environ.get("SINGA_TEST_DEADLINE", "120"))


def mpiexec(ranks):
    beside_python = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    launcher = shutil.which("mpiexec", path=beside_python) or missing("mpiexec")
    return [launcher, "-n", str(ranks)]


def require_mpich(why):
    if "HYDRA" not in run([mpiexec(1)[0], "--version"])[1]:
        pytest.skip(why)


def start(command, **variables):
    """In a process group of its own, so that `stop` reaches the ranks too."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
    # A job that is stuck then says where, before the deadline.
    ours = {"PYTHONPATH": path, "SINGA_TIMEOUT": str(0.75 * DEADLINE)}
    open_mpi = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    return subprocess.Popen(
        list(map(str, command)),
        env=os.environ | open_mpi | ours | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def stop(process):
    """End a job that `start` began, and return its output."""
    for how in signal.SIGTERM, signal.SIGKILL:  # mpiexec passes the first on to its ranks.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, how)
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=5)[0]
    return "(the job could not be ended)"


@contextmanager
def side_by_side(function, cases):
    """For jobs that mostly wait: yields a function that gives `function(*case)` when it is done."""
    with ThreadPoolExecutor(4) as pool:
        running = {case: pool.submit(function, *case) for case in cases}
        yield lambda *case: running[case].result()


def python(code, *launcher, **variables):
    return run([*launcher, sys.executable, "-c", code], **variables)


def run(command, **variables):
    """The exit status and output. The output ends only when every rank has."""
    process = start(command, **variables)
    try:
        output = process.communicate(timeout=DEADLINE)[0]
    except subprocess.TimeoutExpired:
        pytest.fail(f"the job hangs:\n{stop(process)}")
    return process.returncode, output


def require_namespaces():
    if os.geteuid() or not shutil.which("ip") or run(["unshare", "--net", "true"])[0]:
        pytest.skip("making network namespaces takes root and iproute2")


def torchrun(*options, fork=True):
    """Forking its ranks saves each of them the seconds of importing PyTorch."""
    require_module("torch")
    forking = ["--run-path", "--start-method=fork"] * fork
    return [sys.executable, "-m", "torch.distributed.run", *forking, *options]


def offline():
    """Words that give a command a network of its own. torchrun listens on every interface."""
    require_namespaces()
    return ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
