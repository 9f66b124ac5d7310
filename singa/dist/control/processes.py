"""What the system tells of other processes."""

import multiprocessing
import os
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

_CREDENTIALS = struct.Struct("3i")


def peer_pid(line: socket.socket) -> int | None:
    """The process that made the other end of a Unix socket, where the system tells."""
    if sys.platform != "linux":
        return None
    said = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(said)[0] or None  # It is 0 if that is in another namespace.


def parent_has_ended() -> bool:
    """Of a `multiprocessing` child. A launcher of MPI sees to its own ranks."""
    parent = multiprocessing.parent_process()
    return parent is not None and parent.pid is not None and has_ended(parent.pid)


def has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return False
    except OSError:
        return True
    with suppress(OSError, IndexError):  # It lingers as a zombie until its parent waits for it.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    return False
