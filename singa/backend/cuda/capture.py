"""CUDA graphs: the capture of a step that has been rehearsed, and its replay."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np

from singa._core.storage import Storage, start_recording, stop_recording
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, flat, kBFloat16, kFloat32, kInt
from singa.backend.array import ArrayBackend
from singa.backend.cuda.graph_pool import GraphPool
from singa.backend.cuda.memory import CupyBackend
from singa.backend.cuda.recording import Action, Recording
from singa.errors import DeviceError

_PATIENCE_SECONDS = 60


class Executable:
    """The only reference to a graph of CuPy's, so that `destroy` takes effect at once."""

    def __init__(self, backend: CupyBackend, graph: Any) -> None:
        self.graph = graph
        backend.executables.add(self)

    def destroy(self) -> None:
        """CUDA lets a launch that has been queued finish, and does not wait for it."""
        self.graph = None


class _Work(NamedTuple):
    executable: Executable
    memory: list[Any]
    """The private pool, the pinned sources of uploads, and cuDNN's plans."""
    used: list[Storage]
    written: list[Storage]
    twins_before: list[tuple[Storage, Storage]]
    """The storages whose bfloat16 copy the graph uses, each with that copy."""
    twins_after: list[tuple[Storage, Storage]]
    """Those that it writes together with their copy."""
    actions: list[Action]
    table: Raw
    launched: list[Callable[[], None]]


class Graph:
    """It holds all the memory that it uses, until it is released."""

    def __init__(self, backend: CupyBackend, work: _Work) -> None:
        self._backend = backend
        self._work: _Work | None = work
        self._table = b""
        self.tensors: Any = None
        """Its caller's inputs and results, which go when it is released."""
        backend.graphs.add(self)

    @property
    def released(self) -> bool:
        return self._work is None or self._work.executable.graph is None

    def release(self) -> None:
        work, self._work, self.tensors = self._work, None, None
        if work is not None:
            self._backend.hold(work)  # It may be running.

    def replay(self) -> None:
        """Pass all its storages through the gate, do the step's host work, and queue the rest."""
        work, backend = self._work, self._backend
        assert work is not None
        for storage in work.used:
            storage.settle()
        for storage, twin in work.twins_before:
            if storage.bf16 is not twin:  # The program has written to it.
                backend.convert(flat(twin, kBFloat16), flat(storage, kFloat32))
                _pair(storage, twin)
        for storage in work.written:
            storage.prepare_write()
        self.launch(work, b"".join([action() or b"" for action in work.actions]))

    def launch(self, work: _Work, table: bytes) -> None:
        if table != self._table:
            words = np.frombuffer(table, np.int32)
            self._backend.upload(work.table.window(0, words.shape), words)
            self._table = table
        self._backend.launch(work.executable.graph)
        for storage, twin in work.twins_after:
            _pair(storage, twin)
        for each in work.launched:
            each()


def _pair(storage: Storage, twin: Storage) -> None:
    if not storage.exported:
        storage.bf16 = twin


class CaptureFailed(DeviceError):
    """Nothing of the step has run on the GPU."""


class Capture(Recording):
    """To fall back it launches what it has so far, and the step goes on eagerly from there."""

    def __init__(
        self, rehearsal: Recording, known: Iterable[Storage], changes: Callable[[], str | None]
    ) -> None:
        """`known` are storages that the step may use, beside those that the rehearsal met."""
        super().__init__(rehearsal.backend, changes)
        assert rehearsal.backend is not None
        self._gpu, self._uploads_due = rehearsal.backend, rehearsal.uploads
        self._table = empty(self._gpu, (len(rehearsal.live_table) // 4,), kInt)
        # What is pending is no part of the step, and must not be repeated with it.
        for storage in list(rehearsal.used):
            storage.settle()
        for storage in list(rehearsal.written):
            storage.compute_readers()
        storages = {*rehearsal.used, *rehearsal.created, *known, self._table.storage}
        self._twins = {each: each.bf16 for each in storages if each.bf16 is not None}
        self._expected = storages.union(self._twins.values())
        self._memory: list[Any] = []
        self._finishers: list[Callable[[], None]] = []
        self._launched: list[Callable[[], None]] = []
        self._undoers: list[Callable[[], None]] = []
        self._redirections, self._over = ExitStack(), threading.Event()
        self.graph: Graph | None = None

    def begin(self) -> bool:
        """False if another thread is recording."""
        gpu, cupy = self._gpu, self._gpu.xp
        stream = gpu.capture_stream
        if not start_recording(self):
            return False
        with ExitStack() as stack:
            stack.callback(self._over.set)
            stack.callback(stop_recording, self)
            stack.enter_context(stream)
            self._memory.append(pool := GraphPool(cupy.cuda, gpu.device.id()))
            stack.enter_context(cupy.cuda.using_allocator(pool.allocate))
            if gc.isenabled():  # It might free a dropped graph's memory, which waits for the GPU.
                gc.disable()
                stack.callback(gc.enable)
            gpu.context.use_stream(stream.ptr)
            stack.callback(gpu.context.use_stream, gpu.stream.ptr)
            stream.begin_capture()
            self.capturing, self._redirections = True, stack.pop_all()
        return True

    def finish(self) -> None:
        """End the capture, and launch it: that is the step."""
        work = self._end()
        self.graph = Graph(self._gpu, work)
        self.graph.launch(work, bytes(self.live_table))

    def abandon(self) -> None:
        """Leave the GPU and the host as they were before the step."""
        if self.capturing:
            with suppress(CaptureFailed):
                self._end()
        self._memory.clear()
        while self._undoers:
            self._undoers.pop()()

    def _end(self) -> _Work:
        self.capturing = False
        stop_recording(self)
        used, written, stream = list(self.used), list(self.written), self._gpu.capture_stream
        try:
            with self._redirections:
                try:
                    for finish in self._finishers:
                        finish()
                finally:  # Otherwise the stream would go on capturing.
                    self._gpu.context.activate()
                    executable = Executable(self._gpu, stream.end_capture())
        except RuntimeError as error:
            raise CaptureFailed(str(error)) from error
        finally:
            for storage in self._expected:
                if storage.bf16 in self.created:  # It is in memory that replays write over.
                    storage.bf16 = None
        before = [(each, twin) for each, twin in self._twins.items() if twin in self.used]
        after = [(each, each.bf16) for each in written if each.bf16 is not None]
        used += [each for each, _ in before if each not in self.used]
        memory, self._memory = self._memory, []
        self._expected, self._twins = set(), {}
        return _Work(
            executable, memory, used, written, before, after,
            self.actions, self._table, self._launched,
        )  # fmt: skip

    def fall_back(self, reason: str) -> None:
        super().fall_back(reason)
        if self.capturing:
            self.finish()
            assert self.graph is not None
            self.graph.release()

    def _meet(self, storage: Storage) -> None:
        if storage not in self._expected or not storage.settled:
            self.fall_back("it uses other tensors at each call")
        super()._meet(storage)

    def keep_out(self, backend: ArrayBackend) -> None:
        """Its work would become part of the graph."""
        if backend is self._gpu and not self._over.wait(_PATIENCE_SECONDS):
            raise DeviceError(
                f"this thread has waited {_PATIENCE_SECONDS} s to use {backend.device}, on which"
                " another is capturing a step. A step in graph mode cannot wait for such a thread."
            )

    def keep(self, resource: object) -> None:
        self._memory.append(resource)

    def note_upload(self, pinned: Any, nbytes: int) -> None:
        super().note_upload(pinned, nbytes)
        if self.uploads != self._uploads_due[: len(self.uploads)]:
            self.fall_back("it uploads host data that changes")
        elif self.capturing:
            self._memory.append(pinned)

    def note_exchange(
        self, agreement: object, join: Callable[[], None], launched: Callable[[], None]
    ) -> None:
        super().note_exchange(agreement, join, launched)
        if join not in self._finishers:
            self._finishers.append(join)
            self._launched.append(launched)

    def before_end(self, finish: Callable[[], None]) -> None:
        self._finishers.append(finish)

    def on_rollback(self, undo: Callable[[], None]) -> None:
        self._undoers.append(undo)

    def _place(self, start: int, nbytes: int) -> Raw | None:
        if start + nbytes > self._table.MemSize():
            self.fall_back("it does other work at each call")
        return self._table.window(start // 4, (nbytes // 4,)) if self.capturing else None
