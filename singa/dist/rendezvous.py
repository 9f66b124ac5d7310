"""How processes that one parent started find each other, with no MPI.

They meet in a folder that only their user can read. It holds a socket for each rank that is
waiting for others, and the markers `started-PID` and `joined-PID`.
"""

import os
import select
import selectors
import socket
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from singa import _settings
from singa.dist import supervisor
from singa.dist.group import POLL_SECONDS, Channel, Deadline
from singa.errors import DistributedError

_LONGEST_PARENT = 64  # A socket's whole path may have little more than 100 bytes.


class NcclIdHolder:
    """Made by the parent and handed to each child. It starts nothing, and can be pickled.

    When the parent exits it waits for those children, and fails if one of them did.
    """

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        short = len(os.fsencode(parent)) <= _LONGEST_PARENT
        self.folder = Path(tempfile.mkdtemp(prefix="singa-", dir=parent if short else "/tmp"))
        supervisor.watch(self, self.folder)


class SocketChannel(Channel):
    """A connection between every two ranks. One that closes tells of a rank's end at once."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._sockets = _Meeting(folder, rank, size).hold()
        self._unread = dict.fromkeys(self._sockets, b"")
        self._selector = selectors.PollSelector()
        for peer, connection in self._sockets.items():
            self._selector.register(connection, selectors.EVENT_READ, peer)

    def send(self, peer: int, message: bytes) -> None:
        with suppress(OSError):  # What became of the peer shows on the receiving side.
            self._sockets[peer].sendall(message + b"\n")

    def receive(self, timeout: float) -> list[tuple[int, bytes | None]]:
        arrived: list[tuple[int, bytes | None]] = []
        for key, _ in self._selector.select(timeout):
            peer, data = key.data, b""
            with suppress(ConnectionError):
                data = self._sockets[peer].recv(1 << 16)
            *messages, self._unread[peer] = (self._unread[peer] + data).split(b"\n")
            arrived += [(peer, message) for message in messages]
            if not data:
                self._selector.unregister(key.fileobj)
                arrived.append((peer, None))
        return arrived

    def close(self) -> None:
        for connection in self._sockets.values():
            connection.close()


class _Meeting:
    """Each rank connects to those below it and accepts those above."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        self._folder, self._rank, self._size = folder, rank, size
        self._deadline = Deadline(rank, "start-up")
        self._met: dict[int, socket.socket] = {}

    def hold(self) -> dict[int, socket.socket]:
        if not self._folder.is_dir():
            raise DistributedError(
                "this NcclIdHolder was made on another host, or by a process that has exited"
            )
        with socket.socket(socket.AF_UNIX) as listener, ExitStack() as cleanup:
            address = self._folder / f"rank-{self._rank}"
            try:
                listener.bind(str(address))
            except OSError as error:
                raise DistributedError(
                    f"cannot be rank {self._rank}: {error.strerror}. Was it given to two processes?"
                ) from None
            cleanup.callback(address.unlink, missing_ok=True)
            listener.listen(self._size)
            # Having greeted all below it, a rank answers those above, so rank 0 answers first.
            for peer in range(self._rank):
                self._greet(self._connect(peer))
            while len(self._met) < self._size - 1:
                self._await(listener)
                self._greet(listener.accept()[0])
        (self._folder / f"joined-{os.getpid()}").touch()
        return self._met

    def _connect(self, peer: int) -> socket.socket:
        while True:
            connection = socket.socket(socket.AF_UNIX)
            if connection.connect_ex(str(self._folder / f"rank-{peer}")) == 0:
                return connection
            connection.close()
            self._check()
            time.sleep(POLL_SECONDS / 4)

    def _greet(self, connection: socket.socket) -> None:
        answer = b""
        with suppress(ConnectionError):
            connection.sendall(f"{self._rank:8} {self._size:8}".encode())
            self._await(connection)
            answer = connection.recv(17, socket.MSG_WAITALL)
        if not answer:
            raise DistributedError(f"another rank ended while rank {self._rank} was meeting it")
        peer, size = map(int, answer.split())
        if size != self._size:
            raise DistributedError(
                f"rank {self._rank} was given a world of {self._size}, but rank {peer} of {size}"
            )
        if peer in self._met:
            raise DistributedError(f"two processes were given rank {peer}")
        connection.settimeout(min(_settings.timeout(), 1e6))
        self._met[peer] = connection

    def _await(self, connection: socket.socket) -> None:
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        while not poller.poll(1000 * POLL_SECONDS):
            self._check()

    def _check(self) -> None:
        missing = set(range(self._size)) - {self._rank, *self._met}
        for marker in self._folder.glob("started-*"):
            pid = int(marker.name.removeprefix("started-"))
            if _has_ended(pid) and not (self._folder / f"joined-{pid}").exists():
                raise DistributedError(
                    f"process {pid} ended before it had joined the job, so rank {self._rank}"
                    " stops waiting"
                )
        absent = {peer for peer in missing if not (self._folder / f"rank-{peer}").exists()}
        self._deadline.check(absent or missing)


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return True
    with suppress(OSError, IndexError):  # It lingers as a zombie until its parent waits for it.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    return False
