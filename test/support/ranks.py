"""Real processes that run a test's function, each as one rank of a job."""

import inspect
import select
import socket
import sys
import tempfile
import time
from multiprocessing.connection import Connection

import cloudpickle
import pytest

from support import jobs
from support.devices import require_gpu

_SIZES = {"shm": (1, 2, 3), "mpi": (2, 3), "hosts": (3, 4), "nccl": (1, 2, 3)}
TRANSPORTS = *_SIZES, "gloo"
"""The last is slow to start, and shares all but four library calls with "hosts"."""


def worlds(*sizes, transports=tuple(_SIZES)):
    """Parametrizes the `ranks` fixture: each transport at these sizes, or at its usual ones."""
    cases = [
        pytest.param((name, size), id=f"{name}-{size}", marks=[pytest.mark.gpu] * (name == "nccl"))
        for name in transports
        for size in sizes or _SIZES.get(name, [3])
        if name not in ("hosts", "gloo") or size > 2
    ]
    return pytest.mark.parametrize("ranks", cases, indirect=True)


class Ranks:
    """`ranks(function)` is the list of what `function(rank)` returns on each. A raise ends them."""

    def __init__(self, transport, size):
        self.transport, self.size, self.alive = transport, size, True
        if transport == "nccl":
            require_gpu()
        with (
            tempfile.TemporaryDirectory(dir="/tmp") as folder,  # A socket's path must be short.
            socket.socket(socket.AF_UNIX) as listener,
        ):
            listener.bind(address := f"{folder}/test")
            listener.listen(size)
            command = [sys.executable, "-m", "support.rank", address, transport]
            if transport == "gloo":
                options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}"
                torchrun = jobs.torchrun(*options)
                command = [*jobs.offline(), *torchrun, jobs.TESTS / "support/rank.py", *command[3:]]
            elif transport in ("mpi", "hosts"):
                command = [*jobs.mpiexec(size), *command]
            else:
                command.append(size)
            self._process = jobs.start(
                command,
                SINGA_TRANSPORT="mpi" if transport == "mpi" else "auto",
                SINGA_SHARE_GPU="1",
                GLOO_SOCKET_IFNAME="lo",
            )
            self._lines = [None] * size
            for _ in range(size):
                line = Connection(self._ready(listener).accept()[0].detach())
                self._lines[self._ready(line).recv()] = line

    def __call__(self, function):
        cloudpickle.register_pickle_by_value(inspect.getmodule(function))
        for line in self._lines:
            line.send_bytes(cloudpickle.dumps(function))
        try:
            return [cloudpickle.loads(self._ready(line).recv_bytes()) for line in self._lines]
        except (EOFError, ConnectionError):
            time.sleep(1)  # For the traceback.
        pytest.fail(f"a rank has ended:\n{self.close()}", pytrace=False)

    def _ready(self, source):
        give_up = time.monotonic() + jobs.DEADLINE
        while not select.select([source], [], [], 0.2)[0]:
            if self._process.poll() is not None or time.monotonic() > give_up:
                pytest.fail(f"the ranks do not answer:\n{self.close()}", pytrace=False)
        return source

    def close(self):
        self.alive = False
        for line in filter(None, self._lines):
            line.close()
        return jobs.stop(self._process)
