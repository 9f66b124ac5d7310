"""How an object declares its state, so that checkpoints, `join()` and graph mode can serve it.

An owner has a method `declare_state`, which names attributes and gives the kind of each:

    def declare_state(self):
        return {"calls": state.Shared(), "errors": state.PerRank()}

The attributes are read and assigned in the usual way, so a property serves too. They may hold
numbers, text, tensors, arrays, NumPy generators, other owners, and containers of those.

An owner may also have `check_state(values)`. It gets what a checkpoint is about to assign, by name,
before anything changes, and raises `DataError` or returns a list of warnings.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from singa._core.tensor import empty
from singa._runtime.weak import WeakIdDict
from singa.errors import ArgumentError
from singa.tensor import Tensor, float32, from_raw_tensor
from singa.tensor.creation import laid_out_like

__all__ = ["Kind", "Owner", "PerParameter", "PerRank", "Shard", "Sharded", "Shared", "declared"]


@dataclass(frozen=True)
class Shared:
    """All ranks hold the same value. After `join()` they take it from the one that went on longest.

    If they have drifted apart, another number of ranks gets the mean of the tensors.
    Without `saved`, checkpoints leave it out: they have it by another name, or do not need it.
    """

    saved: bool = True


@dataclass(frozen=True)
class PerRank:
    """Each rank holds a value of its own. `resize` says what another number of ranks gets.

    "mean": the saved ranks' mean of floating-point tensors and arrays, and otherwise rank 0's.
    "own": each rank its own, and a new rank keeps what it has. "reset": all keep what they have.
    """

    resize: Literal["mean", "own", "reset"] = "mean"

    def __post_init__(self) -> None:
        if self.resize not in ("mean", "own", "reset"):
            raise ArgumentError(f"resize must be 'mean', 'own' or 'reset', not {self.resize!r}")


@dataclass(frozen=True)
class Sharded:
    """Each rank holds `Shard`s, alone or in a dict, and writes them to a checkpoint itself.

    Another number of ranks gets each whole tensor, on the host, and `Shard.of` cuts it anew.
    """


@dataclass(frozen=True)
class Undeclared:
    """An attribute of a program's own optimizer or schedule, which may or may not be state."""


Kind = Shared | PerRank | Sharded | Undeclared
UNSAVED = Shared(saved=False)


class Owner(Protocol):
    def declare_state(self) -> Mapping[str, Kind]: ...


def is_owner(value: object) -> bool:
    return hasattr(type(value), "declare_state")


def declared(owner: Owner, unsaved: bool = False) -> dict[str, Kind]:
    """The declarations of its class and all its bases, so that no subclass drops any."""
    kinds: dict[str, Kind] = {}
    for base in reversed(type(owner).__mro__):
        if "declare_state" in vars(base):
            if not isinstance(own := vars(base)["declare_state"](owner), Mapping):
                raise ArgumentError(
                    f"{base.__name__}.declare_state must return a dict of names and kinds,"
                    f" not {own!r:.80}"
                )
            kinds |= own
    for name, kind in kinds.items():
        if not isinstance(kind, Kind):
            raise ArgumentError(
                f"{type(owner).__name__}.declare_state: {name} must be state.Shared(),"
                f" state.PerRank() or state.Sharded(), not {kind!r}"
            )
    return {name: kind for name, kind in kinds.items() if unsaved or kind != UNSAVED}


def present(owner: Owner, name: str) -> Any:
    """A declared value, or None if it does not exist yet, or refuses to be saved just now."""
    try:
        return getattr(owner, name, None)
    except ArgumentError:
        return None


def is_ready(owner: Owner) -> bool:
    """Whether none of its declared properties refuses to be saved just now."""
    try:
        for name in declared(owner):
            getattr(owner, name)
    except ArgumentError:
        return False
    return True


class PerParameter(WeakIdDict[Tensor, Any]):
    """A value for each parameter, dropped along with it. A checkpoint has it by its path."""

    def zeros(self, parameter: Tensor) -> Tensor:
        """The parameter's entry: float32, on its device and in its layout, and at first zeros."""
        entry: Tensor | None = self.by_id.get(id(parameter))
        value = parameter.data
        if entry is None or entry.shape != parameter.shape:
            entry = self[parameter] = from_raw_tensor(laid_out_like(value, float32)).set_value(0)
        elif not entry.data.is_like(value, float32):
            entry.data = laid_out_like(value, float32, entry.data)
        return entry


@dataclass
class Shard:
    """The elements from `start` on, in memory order, of a tensor with this shape and strides."""

    values: Tensor
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, value: "Tensor | Shard | None", like: Tensor, start: int, stop: int) -> "Shard":
        """The float32 elements `start` to `stop` of a value that is laid out as `like`.

        `value` is the whole, a shard that has those elements, or None for zeros.
        """
        raw, size = like.data, stop - start
        if isinstance(value, Tensor):
            if value.shape != raw.dims:
                raise ArgumentError(f"{like.name} is {raw.dims}, but its state is {value.shape}")
            whole = value.data.with_strides(raw.strides).window(0, (raw.size,))
            value = cls(from_raw_tensor(whole), 0, raw.dims, raw.strides)
        values = None if value is None or not size else value.values.data
        if value is not None and values is not None:
            alike = value.shape == raw.dims and raw.has_strides(value.strides)
            if not (alike and value.start <= start <= stop <= value.start + values.size):
                raise ArgumentError(
                    f"this rank's shard of the state of {like.name} lacks the elements {start} to"
                    f" {stop}. With the same number of ranks, keep the buckets and the device."
                )
            if (values.size, values.backend, values.dtype) == (size, raw.backend, float32):
                return value
            values = values.window(start - value.start, (size,))
        part = empty(raw.backend, (size,), float32)
        part.SetFloatValue(0) if values is None else part.CopyData(values)
        return cls(from_raw_tensor(part), start, raw.dims, raw.strides)
