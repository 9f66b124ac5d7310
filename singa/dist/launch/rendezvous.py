"""How processes that one parent started find each other, with no MPI.

They meet in a folder that only their user can read. It holds a socket for each rank that is
waiting for others, and the markers `started-PID`, `came-RANK` and `joined-PID`.
"""

import os
import selectors
import shutil
import signal
import socket
import struct
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from singa.dist.control.channel import Channel
from singa.dist.control.history import naming
from singa.dist.control.processes import has_ended, parent_has_ended, peer_pid
from singa.dist.control.waiting import POLL_SECONDS, Deadline
from singa.dist.launch import supervisor
from singa.errors import DistributedError

_LONGEST_PARENT = 64  # A socket's whole path may have little more than 100 bytes.
_PLACE = struct.Struct("2q")
_SPARE_CONNECTIONS = 64
_LATECOMER_SECONDS = 3
_RETRY_SECONDS = 0.001


class NcclIdHolder:
    """Made by the parent and handed to each child. It starts nothing, and can be pickled.

    When the parent exits it waits for those children, and fails if one of them did.
    """

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        short = len(os.fsencode(parent)) <= _LONGEST_PARENT
        self.folder = Path(tempfile.mkdtemp(prefix="singa-", dir=parent if short else "/tmp"))
        self.token = os.urandom(16)
        supervisor.watch(self, self.folder)


class SocketChannel(Channel):
    """A connection between every two ranks. One that closes tells of a rank's end at once.

    What a socket cannot take is kept for later. If two ranks waited to send, neither would read.
    """

    def __init__(self, holder: NcclIdHolder, rank: int, size: int) -> None:
        self.rank, self.size, self._folder = rank, size, holder.folder
        try:
            self._sockets = _Meeting(holder, rank, size).hold()
        except DistributedError:
            for pid in _started(holder.folder):  # One that is stopped would never end.
                with suppress(OSError):
                    os.kill(pid, signal.SIGCONT)
            raise
        self._unread = {peer: bytearray() for peer in self._sockets}
        self._unsent: dict[int, bytearray] = {}
        self._writing = threading.Lock()
        self._selector = selectors.PollSelector()
        for peer, connection in self._sockets.items():
            self._selector.register(connection, selectors.EVENT_READ, peer)

    def send(self, peer: int, message: bytes) -> None:
        with self._writing:
            self._unsent.setdefault(peer, bytearray()).extend(message + b"\n")
            self._write(peer)

    def backlog(self) -> set[int]:
        with self._writing:
            return set(self._unsent)

    def _write(self, peer: int) -> None:
        unsent = self._unsent[peer]
        try:
            del unsent[: self._sockets[peer].send(unsent)]
        except BlockingIOError:
            pass
        except OSError:  # What became of the peer shows on the receiving side.
            unsent.clear()
        if not unsent:
            del self._unsent[peer]

    def receive(self, timeout: float) -> list[tuple[int, bytes | None]]:
        with self._writing:
            for peer in list(self._unsent):
                self._write(peer)
                timeout = min(timeout, _RETRY_SECONDS)
        arrived: list[tuple[int, bytes | None]] = []
        for key, _ in self._selector.select(timeout):
            peer, data = key.data, b""
            with suppress(ConnectionError):
                data = self._sockets[peer].recv(1 << 16)
            self._unread[peer] += data
            if b"\n" in data:
                *messages, self._unread[peer] = self._unread[peer].split(b"\n")
                arrived += [(peer, bytes(message)) for message in messages]
            if not data:
                self._selector.unregister(key.fileobj)
                arrived.append((peer, None))
        return arrived

    def close(self) -> None:
        for connection in self._sockets.values():
            connection.close()

    def signal(self, peer: int, number: int) -> None:
        """The parent may be a rank too. Nobody waits for it, and it may be a notebook."""
        with suppress(OSError):
            if (pid := peer_pid(self._sockets[peer])) and pid != os.getppid():
                os.kill(pid, number)

    def orphaned(self) -> bool:
        return _orphaned(self._folder)


def _orphaned(folder: Path) -> bool:
    if ended := parent_has_ended():
        shutil.rmtree(folder, ignore_errors=True)
    return ended


def _started(folder: Path) -> list[int]:
    return [int(each.name.removeprefix("started-")) for each in folder.glob("started-*")]


class _Meeting:
    """Each rank connects to those below it and accepts those above.

    A greeting is the holder's token, a rank and a size. Whoever sends another is ignored.
    """

    def __init__(self, holder: NcclIdHolder, rank: int, size: int) -> None:
        self._folder, self._token, self._rank, self._size = holder.folder, holder.token, rank, size
        self._greeting = self._token + _PLACE.pack(rank, size)
        self._deadline = Deadline(rank, "start-up")
        self._give_up: float | None = None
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
            (self._folder / f"came-{self._rank}").touch()
            listener.listen(self._size + _SPARE_CONNECTIONS)
            # Having greeted all below it, a rank answers those above, so rank 0 answers first.
            for peer in range(self._rank):
                self._call(peer)
            self._answer(listener)
        (self._folder / f"joined-{os.getpid()}").touch()
        return self._met

    def _call(self, peer: int) -> None:
        while (line := socket.socket(socket.AF_UNIX)).connect_ex(f"{self._folder}/rank-{peer}"):
            line.close()
            self._check()
            time.sleep(POLL_SECONDS / 4)
        answer = b""
        with suppress(ConnectionError):
            line.sendall(self._greeting)
            self._readable([line])
            answer = line.recv(len(self._greeting), socket.MSG_WAITALL)
        if not answer:
            raise DistributedError(f"rank {peer} ended while rank {self._rank} was meeting it")
        self._admit(line, answer)

    def _answer(self, listener: socket.socket) -> None:
        callers: list[socket.socket] = []
        try:
            while len(self._met) < self._size - 1:
                line = self._readable([*callers, listener])
                if line is listener:
                    callers.append(listener.accept()[0])
                    continue
                callers.remove(line)
                with suppress(ConnectionError):
                    greeting = line.recv(len(self._greeting))
                    if len(greeting) == len(self._greeting) and greeting.startswith(self._token):
                        line.sendall(self._greeting)
                        self._admit(line, greeting)
                        continue
                line.close()
        finally:
            for line in callers:
                line.close()

    def _admit(self, line: socket.socket, greeting: bytes) -> None:
        peer, size = _PLACE.unpack_from(greeting, len(self._token))
        if size != self._size:
            raise DistributedError(
                f"rank {self._rank} was given a world of {self._size}, but rank {peer} of {size}"
            )
        if peer in self._met:
            raise DistributedError(f"two processes were given rank {peer}")
        line.setblocking(False)
        self._met[peer] = line

    def _readable(self, lines: list[socket.socket]) -> socket.socket:
        with selectors.PollSelector() as selector:
            for line in lines:
                selector.register(line, selectors.EVENT_READ, line)
            while not (ready := selector.select(POLL_SECONDS)):
                self._check()
        first: socket.socket = ready[0][0].data
        return first

    def _check(self) -> None:
        if _orphaned(self._folder):
            raise DistributedError("the process that started the job has ended")
        missing = set(range(self._size)) - {self._rank, *self._met}
        absent = {peer for peer in missing if not (self._folder / f"came-{peer}").exists()}
        pids = _started(self._folder)
        lost = [
            pid for pid in pids if has_ended(pid) and not (self._folder / f"joined-{pid}").exists()
        ]
        if lost:
            # It never said which rank it was. That shows once the others have come.
            self._give_up = self._give_up or time.monotonic() + _LATECOMER_SECONDS
            if len(absent) <= len(lost) or time.monotonic() > self._give_up:
                raise DistributedError(
                    f"process {lost[0]} ended before it had joined the job, so rank {self._rank}"
                    f" stops waiting for {naming(absent or missing)}"
                )
        self._deadline.check(absent or missing)
