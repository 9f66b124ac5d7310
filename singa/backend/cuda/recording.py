"""What a step does, as the gate and the parts with host state report it while it runs.

A plain `Recording` is a rehearsal: the step runs eagerly, and shows whether a CUDA graph could
stand for it. `capture.Capture` then makes that graph.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from weakref import WeakSet

import numpy as np

from singa._core.storage import CREATE, WRITE, Storage
from singa._core.tensor import Tensor as Raw
from singa.backend.cuda.memory import CupyBackend

if TYPE_CHECKING:
    from singa.backend.array import ArrayBackend

_Value = TypeVar("_Value")

Action = Callable[[], bytes | None]
"""Host work that every replay repeats. What it returns is the next entry of the live table."""


class _Live(NamedTuple):
    value: Any
    place: Raw | None


class Recording:
    capturing = False

    def __init__(self, backend: CupyBackend | None, changes: Callable[[], str | None]) -> None:
        """`changes` says what the step has changed on the host so far, if anything."""
        self.backend = backend
        """The step's GPU. Without tensors as arguments, that is the first one that it uses."""
        self.fallback_reason: str | None = None
        """The first reason why no graph can stand for the step."""
        self.created: WeakSet[Storage] = WeakSet()
        self.used: WeakSet[Storage] = WeakSet()
        """The storages from before the step that it read or wrote."""
        self.written: WeakSet[Storage] = WeakSet()
        self.uploads: list[bytes] = []
        """A digest of each."""
        self.optimizers: list[object] = []
        self.agreements: list[object] = []
        """The rounds in which the ranks agreed on its exchanges."""
        self.actions: list[Action] = []
        self.live_table = bytearray()
        self._lives: dict[Hashable, _Live] = {}
        self._changes = changes
        self._aside = False

    def fall_back(self, reason: str) -> None:
        """Call this before doing what a graph cannot. The step then goes on eagerly."""
        self.fallback_reason = self.fallback_reason or reason

    # From the gate and the backend.

    def note(self, storage: Storage, access: int) -> None:
        backend = storage.backend
        if not isinstance(backend, CupyBackend):
            if access == CREATE:
                self.created.add(storage)
            elif not self._aside and storage not in self.created:
                self.fall_back("it uses a tensor that is on the host")
            return
        self.backend = self.backend or backend
        if backend is not self.backend:
            self.fall_back("it uses more than one GPU")
        elif self._aside:
            self.fall_back("its optimizer's step_counter or lr_value is on the GPU")
        elif access == CREATE:
            self.created.add(storage)
        elif storage not in self.created:
            if storage not in self.used:
                self._meet(storage)
            if access == WRITE:
                self.written.add(storage)

    def _meet(self, storage: Storage) -> None:
        self.used.add(storage)

    def keep_out(self, backend: ArrayBackend) -> None:
        """Another thread is about to use this device."""

    def keep(self, resource: object) -> None:
        """The work being queued needs this for as long as it may be replayed."""

    def note_upload(self, pinned: Any, nbytes: int) -> None:
        self.uploads.append(hashlib.blake2b(np.frombuffer(pinned, np.uint8, nbytes).data).digest())

    # From the parts that keep state on the host.

    def note_update(self, optimizer: object) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def note_exchange(
        self, agreement: object, join: Callable[[], None], launched: Callable[[], None]
    ) -> None:
        """A stream is about to fork. A capture calls `join` at its end, and a graph `launched`."""
        if agreement not in self.agreements:
            self.agreements.append(agreement)

    def before_end(self, finish: Callable[[], None]) -> None:
        """Have this called while the stream still captures."""

    def on_rollback(self, undo: Callable[[], None]) -> None:
        """Have this called if the capture is given up and the step begun again."""

    def on_host(self, action: Callable[[], None], undo: Callable[[], None] | None = None) -> None:
        """Do this now, and at every replay."""
        if undo:
            self.on_rollback(undo)
        with self._setting_aside():
            action()
        self.actions.append(action)

    def live(
        self,
        make: Callable[[], _Value],
        pack: Callable[[_Value], bytes],
        purpose: Hashable | None = None,
    ) -> tuple[_Value, Raw | None]:
        """A value that every replay makes anew, and in a capture its place on the device.

        Calls with one `purpose` share a value. Packed, it is a multiple of 8 bytes.
        """
        with self._setting_aside():
            value = make()
            change = None if purpose is None or purpose in self._lives else self._changes()
        if change:
            self.fall_back(f"it changes {change}")
        if purpose not in self._lives:
            packed = pack(value)
            live = _Live(value, self._place(len(self.live_table), len(packed)))
            self.live_table += packed
            self.actions.append(lambda: pack(make()))
            if purpose is None:
                return live
            self._lives[purpose] = live
        elif self._lives[purpose].value != value:
            self.fall_back("it changes its optimizer's settings")
        return value, self._lives[purpose].place if self.capturing else None

    def _place(self, start: int, nbytes: int) -> Raw | None:
        return None

    @contextmanager
    def _setting_aside(self) -> Iterator[None]:
        """Around work that replays repeat on the host, which may use the host's tensors."""
        self._aside = True
        try:
            yield
        finally:
            self._aside = False
