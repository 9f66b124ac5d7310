"""PyTorch's torchrun. The ranks meet in its store and talk over gloo. It ends a job that fails."""

import ctypes
import os
import queue
import secrets
import struct
import threading
import time
import warnings
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from typing import Any

from singa._runtime import environment
from singa.dist.control.channel import Channel
from singa.dist.control.waiting import POLL_SECONDS, Deadline
from singa.dist.launch.base import RANK_PID, Launcher, number
from singa.errors import DistributedError

FOREVER = timedelta(days=3650)
"""For gloo, whose timeouts break every connection. The control group keeps the deadlines."""

_FRAME_BYTES = 1 << 14
_HEADER = struct.Struct("<I?")  # The length of a frame's content, and whether it ends a message.
_MESSAGES, _UNUSED = 0, 1  # Tags.
_CLOSING_SECONDS = 1


class Torchrun(Launcher):
    name = "torchrun"

    def __init__(self) -> None:
        self.rank, self.size = number("RANK"), number("WORLD_SIZE")
        self.local_rank = number("LOCAL_RANK")

    def meet(self) -> "GlooChannel":
        os.environ[RANK_PID] = str(os.getpid())
        try:
            return GlooChannel()
        except DistributedError:
            raise
        except ImportError as error:
            raise DistributedError(
                f"torchrun started this process, but PyTorch does not load in it ({error})"
            ) from None
        except (RuntimeError, ValueError) as error:
            raise DistributedError(
                f"rank {self.rank} cannot reach the other ranks of torchrun's job: {error}\nIf a"
                " host's name does not resolve to an address that the others can reach, name the"
                " network interface in GLOO_SOCKET_IFNAME"
            ) from None


def _this_attempt(store: Any, rank: int, size: int) -> str:
    """Wait for all ranks, and return a prefix for keys that no earlier attempt has used.

    The store outlives a restart, and the agents' counts of restarts differ. So rank 0 draws a name
    and keeps rewriting it. A value that changes was written by a rank that is alive.
    """
    deadline, key = Deadline(rank, "start-up"), "singa/attempt"
    attempt, missing, beats = secrets.token_hex(8), set(range(size)), 0
    if rank:
        stale = store.compare_set(key, "", "none")
        while (latest := store.get(key)) == stale:
            deadline.check([0])
            time.sleep(POLL_SECONDS)
        attempt = latest.decode().split()[0]
    came = f"singa/{attempt}/came"
    store.append(came, f"{rank} ")
    while missing := missing - set(map(int, store.get(came).split())):
        if rank == 0:
            store.set(key, f"{attempt} {(beats := beats + 1)}")
        deadline.check(missing)
        time.sleep(POLL_SECONDS)
    return f"singa/{attempt}"


def keep_forever(value: object) -> None:
    """Gloo's destructors wait for its threads, which may be stuck, and which a fork lacks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class GlooChannel(Channel):
    """Gloo can only block for a message, so each peer has a thread. It sees the peer's end too."""

    lingers = True

    def __init__(self) -> None:
        self._agent = os.getppid()
        with warnings.catch_warnings():  # PyTorch's import changes the program's filters.
            self.torch: Any = import_module("torch")
        self._timeout = min(timedelta(seconds=min(environment.timeout(), 1e9)), FOREVER)
        distributed = self.torch.distributed
        store, self.rank, self.size = next(distributed.rendezvous("env://", timeout=self._timeout))
        self._store = distributed.PrefixStore(_this_attempt(store, self.rank, self.size), store)
        self._groups = 0
        self._gloo = self.new_group(list(range(self.size)))
        self._arrived: queue.Queue[tuple[int, bytes | None]] = queue.Queue()
        self._sends: queue.Queue[Any] = queue.Queue()
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._sender = _start(self._finish_sends)
        self._receivers = [_start(self._receive_from, peer) for peer in self._peers]

    def new_group(self, members: list[int]) -> Any:
        """All ranks call this together. The members get a gloo process group."""
        self._groups += 1
        if self.rank not in members:
            return None
        distributed = self.torch.distributed
        store = distributed.PrefixStore(str(self._groups), self._store)
        place = members.index(self.rank), len(members)
        keep_forever(gloo := distributed.ProcessGroupGloo(store, *place, self._timeout))
        return gloo

    def send(self, peer: int, message: bytes) -> None:
        with suppress(RuntimeError):  # What became of the peer shows on the receiving side.
            for start in range(0, len(message) or 1, _FRAME_BYTES):
                content = message[start : start + _FRAME_BYTES]
                header = _HEADER.pack(len(content), start + len(content) == len(message))
                frame = self._tensors(bytearray(header + content))
                self._sends.put(self._gloo.send(frame, peer, _MESSAGES))

    def receive(self, timeout: float) -> list[tuple[int, bytes | None]]:
        arrived: list[tuple[int, bytes | None]] = []
        with suppress(queue.Empty):
            while True:
                arrived.append(self._arrived.get(timeout=0 if arrived else timeout))
        return arrived

    def orphaned(self) -> bool:
        return os.getppid() != self._agent

    def close(self) -> None:
        """A thread that returns from PyTorch while Python shuts down aborts the process."""
        self._sends.put(None)
        self._sender.join(_CLOSING_SECONDS)
        for peer in self._peers:  # A timeout is the only way to close gloo's connections.
            with suppress(RuntimeError):
                never = self._gloo.recv(self._tensors(bytearray(1)), peer, _UNUSED)
                never.wait(timedelta(milliseconds=1))
        for thread in self._sender, *self._receivers:
            thread.join(_CLOSING_SECONDS)

    def _tensors(self, buffer: bytearray) -> list[Any]:
        return [self.torch.frombuffer(buffer, dtype=self.torch.uint8)]

    def _finish_sends(self) -> None:
        """A send must be kept until it has finished, which only waiting for it tells."""
        while send := self._sends.get():
            with suppress(RuntimeError):
                send.wait(FOREVER)

    def _receive_from(self, peer: int) -> None:
        frame, message = bytearray(_HEADER.size + _FRAME_BYTES), bytearray()
        tensors = self._tensors(frame)
        with suppress(RuntimeError):
            while True:
                self._gloo.recv(tensors, peer, _MESSAGES).wait(FOREVER)
                length, is_last = _HEADER.unpack_from(frame)
                message += frame[_HEADER.size : _HEADER.size + length]
                if is_last:
                    self._arrived.put((peer, bytes(message)))
                    message.clear()
        self._arrived.put((peer, None))


def _start(target: Any, *arguments: int) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="singa-control", daemon=True)
    thread.start()
    return thread
