"""The parameters that every rank holds a copy of."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from singa._runtime import serials
from singa._runtime.weak import WeakIdDict
from singa.dist.collectives import Collectives, fingerprint
from singa.dist.control.group import Group
from singa.dist.control.history import naming
from singa.tensor import Tensor, to_numpy


class Network(NamedTuple):
    """Tensors of a layer and all in it, by their paths."""

    kind: str
    shared: dict[str, Tensor]
    """What all ranks must have alike."""
    statistics: dict[str, Tensor]
    """What each rank gathers from its own data. They are copied only along with parameters."""

    def tensors(self) -> list[Tensor]:
        return [*self.shared.values(), *self.statistics.values()]

    def without(self, tensors: Container[Tensor]) -> "Network":
        parts = self.shared, self.statistics
        shared, statistics = ({k: t for k, t in part.items() if t not in tensors} for part in parts)
        return Network(self.kind, shared, statistics)


class Layers(Protocol):
    """`singa.layer.replication`, which is built on this package."""

    def networks_around(self, parameters: Sequence[Tensor]) -> list[Network]: ...

    def synchronised_statistics(self, parameters: Sequence[Tensor]) -> list[Tensor]: ...


class Replicas:
    def __init__(self, collectives: Collectives, sync: bool, layers: Layers) -> None:
        self._collectives, self._sync = collectives, sync
        # Not the module itself, which cannot be copied.
        self._around, self._statistics = layers.networks_around, layers.synchronised_statistics
        self._numbers: WeakIdDict[Tensor, int] = WeakIdDict()
        self._count = 0
        self._trusted: WeakIdDict[Tensor, None] = WeakIdDict()
        self._adopted: WeakIdDict[Tensor, None] = WeakIdDict()
        self._settled: WeakIdDict[Tensor, None] = WeakIdDict()
        """Those two, and all else that the ranks have compared."""
        self._searched_at: int | None = None
        self._serials_before = serials.count
        self._warned = False

    def number(self, parameter: Tensor) -> int:
        """What the ranks know a parameter by: the order in which they first met it."""
        number = self._numbers.by_id.get(id(parameter))
        if number is None:
            number = self._numbers[parameter] = self._count
            self._count += 1
        return number

    def shared(self) -> list[Tensor]:
        """What the steps have kept alike on the ranks that took them. All ranks call it."""
        own = {self.number(each): each for each in self._adopted}
        # The garbage collectors free a dropped model at different moments.
        said = self._collectives.group.gather("listing the parameters", list(own))
        trained = [own[number] for number in sorted(set(own).intersection(*said))]
        return trained + self._statistics(trained)

    def trust(self, parameters: Iterable[Tensor]) -> None:
        """These keep their own values."""
        for each in parameters:
            self._trusted[each] = self._settled[each] = None

    def start(self, network: Network) -> None:
        """Take rank 0's values of a whole model, before its first forward pass."""
        group, network = self._collectives.group, network.without(self._settled)
        if self._sync and group.size > 1 and network.shared:
            offers = _offers([network])
            round_ = group.propose("a model's first step", _digests(offers), optional=True)
            if len(round_.active()) == group.size:
                self._copy(self._differing(offers, round_.values(), False))
                # Even if the models differ in structure, or only some ranks would ask again.
                self._settled.update(dict.fromkeys(network.tensors()))

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """Before their first update, check that all ranks mean these, and take rank 0's values."""
        group = self._collectives.group
        new = self._adopted.missing(parameters) if group.size > 1 else []
        if not new:
            return
        to_sync = self._trusted.missing(new) if self._sync else []
        offers = _offers(self._networks_around(new))
        own = [_digest(to_sync), _digests(offers), *self._identities(new)]
        digests, offered, *identities = zip(
            *group.gather("meeting new parameters", own), strict=True
        )
        if all(len(set(each)) > 1 for each in identities):
            others = [rank for rank, each in enumerate(identities[0]) if each != identities[0][0]]
            group.fail(
                f"{naming(others)} and rank 0 are about to train different parameters of equal"
                " shapes. In each step all ranks must use the same layers, created in one order."
            )
        apart = len(set(digests)) > 1
        self._copy((to_sync if apart else []) + self._differing(offers, offered, apart))
        for each in new:
            self._adopted[each] = self._settled[each] = None

    def _networks_around(self, parameters: Sequence[Tensor]) -> list[Network]:
        """Once in a backward pass, though `update` adopts its parameters one by one."""
        if not self._sync or self._searched_at == Group.step:
            return []
        if self._searched_at is not None and not any(p.serial and p.serial[1] for p in parameters):
            return []  # They belong to no layer, and a program may make such in every step.
        self._searched_at = Group.step
        networks = (each.without(self._settled) for each in self._around(parameters))
        return [each for each in networks if each.tensors()]

    def _differing(
        self, offers: dict[str, Network], said: Sequence[dict[str, str]], apart: bool
    ) -> list[Tensor]:
        """A network that some rank lacks, such as a copy for evaluation, is left alone."""
        tensors: list[Tensor] = []
        for key in sorted(set(offers).intersection(*said)):
            if len({digests[key] for digests in said}) > 1:
                tensors += offers[key].tensors()
            elif apart:
                tensors += offers[key].statistics.values()
            self._settled.update(dict.fromkeys(offers[key].tensors()))
        return tensors

    def _copy(self, tensors: list[Tensor]) -> None:
        if not tensors:  # Usually they are equal, and a slow link is spared the copy.
            return
        distinct = dict.fromkeys(tensors)
        self._collectives.broadcast([each.data for each in distinct], 0, "the first copy")
        if self._collectives.group.rank == 0 and not self._warned:
            self._warned = True
            warnings.warn(
                "the ranks began with different parameters; all have adopted rank 0's",
                RuntimeWarning,
                stacklevel=1,
            )

    def _identities(self, parameters: list[Tensor]) -> list[str]:
        """Their serials, counted from the start, from this object's creation, and from now.

        Any may agree, since one rank may have built models of its own in between.
        """
        numbers = [each.serial for each in parameters]
        return [
            fingerprint([serial and (serial[0] - origin, serial[1]) for serial in numbers])
            for origin in (0, self._serials_before, serials.count)
        ]


def _offers(networks: list[Network]) -> dict[str, Network]:
    """By keys that are equal on two ranks if they mean the same network."""
    structures = [fingerprint(_structure(each)) for each in networks]
    totals, seen, offers = Counter(structures), Counter[str](), {}
    for structure, network in zip(structures, networks, strict=True):
        seen[structure] += 1
        offers[f"{structure}, {seen[structure]} of {totals[structure]}"] = network
    return offers


def _structure(network: Network) -> list[Any]:
    tensors = (network.shared | network.statistics).items()
    return [network.kind, *((path, t.shape, t.dtype, t.device.id() >= 0) for path, t in tensors)]


def _digests(offers: dict[str, Network]) -> dict[str, str]:
    return {key: _digest(network.shared.values()) for key, network in offers.items()}


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for each in tensors:
        digest.update(to_numpy(each).data)
    return digest.hexdigest()
