"""Runs commands, and the functions of test modules, in new processes under the simulator."""

import multiprocessing
import os
import pickle
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from gpu.simulator import run
from support.devices import missing

from singa import opt, singa_wrap

ROOT = run.ROOT


def require_compiler():
    if sys.platform != "linux" or not shutil.which("g++"):
        missing("g++ on Linux")


def environment(scratch):
    require_compiler()
    return run.environment(scratch)


def run_command(scratch, *command, timeout=120, **variables):
    """The output of a command, which must succeed."""
    return run_in(environment(scratch) | variables, command, timeout)


def run_in(environment, command, timeout):
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={"PYTHONFAULTHANDLER": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGABRT)  # Each Python says where it was stuck.
            output = f"no end after {timeout} s:\n{process.communicate()[0]}"
            raise AssertionError(output) from None
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, output
    return output


def command_for(scratch, function, ranks=None):
    where = function.__code__.co_filename, function.__name__, str(scratch), ranks
    script = f"""
import sys
sys.path.insert(0, "test")
from gpu.simulation import start
start(*{where!r})
"""
    return sys.executable, "-c", script


def run_function(scratch, function, ranks=None, **variables):
    """What `function()` returns; with `ranks`, what `function(sgd)` returns on each."""
    run_command(scratch, *command_for(scratch, function, ranks), **variables)
    results = [pickle.loads((scratch / f"result-{i}").read_bytes()) for i in range(ranks or 1)]
    return results if ranks else results[0]


def start(file, name, scratch, ranks):
    function, holder = runpy.run_path(file)[name], singa_wrap.NcclIdHolder()

    def run_rank(rank):
        sgd = opt.SGD(0.1, momentum=0.9)
        result = function(opt.DistOpt(sgd, holder, rank, ranks)) if ranks else function()
        Path(scratch, f"result-{rank}").write_bytes(pickle.dumps(result))

    if not ranks:
        return run_rank(0)
    for rank in range(ranks):  # The holder waits for them at exit.
        multiprocessing.get_context("fork").Process(target=run_rank, args=(rank,)).start()


def recording():
    import simulated  # Only a process under the simulator has it.

    return simulated.recording()


def named(calls, name):
    return [call for call in calls if call.name == name]


def launches(calls):
    return [call.kernel for call in named(calls, "cuLaunchKernel")]


def host_waits(calls):
    """The calls by which the host blocks on the GPU."""
    blocking = "cuStreamSynchronize", "cuEventSynchronize", "cuMemcpyDtoHAsync", "host_read"
    return [call for call in calls if call.name in blocking]
