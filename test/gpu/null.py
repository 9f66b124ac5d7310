"""Runs commands, and the functions of test modules, with the real CuPy over the null driver."""

import importlib.util
import pickle
import shutil
import sys

from gpu import simulation
from gpu.null_driver import run
from support.devices import missing


def environment():
    if sys.platform != "linux" or not shutil.which("cc"):
        missing("a C compiler on Linux")
    if not (importlib.util.find_spec("cupy") and all(each.exists() for each in run.INCLUDES)):
        missing("the vendor-checks extra")
    return run.environment()


def run_command(*command, timeout=300, **variables):
    """The output of a command, which must succeed."""
    return simulation.run_in(environment() | variables, command, timeout)


def run_function(scratch, function, **variables):
    """What `function()` returns in a new process, where it can `import null_gpu`."""
    run_command(*simulation.command_for(scratch, function), **variables)
    return pickle.loads((scratch / "result-0").read_bytes())
