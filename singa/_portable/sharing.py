"""Giving all ranks the values that one rank's owners declare as shared."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from singa import state
from singa._portable.attributes import NotPortableError, Translator, put
from singa._portable.tree import Snapshot, arrays_in, decode
from singa.device import create_cpu_device
from singa.dist import objects
from singa.dist.collectives import Collectives, fingerprint
from singa.tensor import Tensor

_TOPIC = "catching up"


class Attribute(NamedTuple):
    owner: Any
    name: str


def shared_attributes(path: str, owner: state.Owner) -> dict[str, Attribute]:
    kinds = state.declared(owner, unsaved=True).items()
    return {
        f"{path}.{n}": Attribute(owner, n) for n, kind in kinds if isinstance(kind, state.Shared)
    }


def share(
    attributes: Mapping[str, Attribute],
    tensors: Sequence[Tensor],
    collectives: Collectives,
    root: int,
) -> None:
    """Only what differs travels. `tensors` are alike already, and in one order on all ranks."""
    device = tensors[0].device if tensors else create_cpu_device()
    translator = Translator({str(n): each for n, each in enumerate(tensors)}, {}, device)
    found = {path: rest for path, *rest in _portable(attributes, translator, set())}
    snapshot = Snapshot()
    snapshot.take({path: value for path, (_, value) in found.items()})
    trees = dict(snapshot.finish()["dict"])
    own = {path: fingerprint(tree) for path, tree in trees.items()}
    said = collectives.group.gather(_TOPIC, own)
    for path, digest in said[root].items():
        if all(theirs.get(path, digest) == digest for theirs in said):
            continue
        sent = None
        if collectives.group.rank == root:
            sent = trees[path], {key: snapshot.arrays[key] for key, *_ in arrays_in(trees[path])}
        tree, arrays = objects.share(collectives, objects.pack(sent), _TOPIC, root)[root]
        if own.get(path, digest) != digest:
            _assign(found[path][0], tree, arrays, translator)


def _portable(
    attributes: Mapping[str, Attribute], translator: Translator, seen: set[int]
) -> Iterator[tuple[str, Any, Any]]:
    """Each path with its attribute and value. One that holds owners gives way to theirs."""
    seen |= {id(each.owner) for each in attributes.values()}
    for path, attribute in attributes.items():
        inner: list[state.Owner] = []
        try:
            value = translator.portable(state.present(*attribute), inner.append)
        except NotPortableError as error:
            what = f"{type(attribute.owner).__name__}.{attribute.name}"
            warnings.warn(f"join() leaves {what} alone: it {error}", RuntimeWarning, stacklevel=1)
            continue
        if not inner:
            yield path, attribute, value
        for number, owner in enumerate(inner):
            if id(owner) not in seen:
                yield from _portable(shared_attributes(f"{path}.{number}", owner), translator, seen)


def _assign(
    attribute: Attribute, tree: Any, arrays: dict[str, Any], translator: Translator
) -> None:
    value = decode(tree, lambda entry: arrays[entry[0]].copy())
    put(*attribute, translator.live(value, state.present(*attribute)))
