"""What a program computed: the calls behind some tensors, and which of their leaves are inputs."""

from collections.abc import Collection, Iterator, Sequence
from typing import cast

from singa.autograd.lstm import LstmSequence
from singa.autograd.operator import Edge, Node, Origin
from singa.errors import ArgumentError
from singa.sonnx.operators import PartlyRecorded
from singa.tensor import Tensor

Source = Origin | Tensor
"""The output of a call, or a leaf."""

_NOT_RECORDED = "Tensor methods and operators such as * are not recorded outside autograd.record()"
_WRITE_ANEW = "Write `h = h * 2` for `h *= 2`, in `with autograd.record():`"


def source_of(x: Tensor | Edge) -> Source:
    origin: Origin | None = x.origin
    if origin and isinstance(sequence := origin.node.operator, LstmSequence):
        # Step by step, so that an output depends on no later input.
        inputs = (edge.origin or source_of(edge) for edge in origin.node.edges)
        return sequence.unrolled(origin.node, inputs)[origin.index]
    source = origin or (x if isinstance(x, Tensor) else x.leaf)
    if source is None:
        raise ArgumentError(
            "to_onnx: a large tensor that the outputs depend on has been freed. Keep the inputs"
            " and constants in variables until the export."
        )
    return source


class Trace:
    """A tensor among `given` that was itself computed is an input too: the graph starts there."""

    def __init__(self, given: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        listed = {source_of(each): each for each in given}
        places = {source: place for place, source in enumerate(listed)}
        self.calls: list[Node] = []
        """Each after those that it reads from."""
        leaves = {
            source: listed.get(source) or cast(Tensor, source)
            for source in self._walk([source_of(each) for each in outputs], listed)
        }
        unused = [each for source, each in listed.items() if source not in leaves]
        self.inputs: dict[Source, Tensor] = {}
        """In the order of their first use."""
        self.places: dict[Source, int] = {}
        """Where each input was in `given`."""
        self.constants: dict[Source, Tensor] = {}
        self.flaws: list[str] = []
        """The ways in which a model of these calls may compute something else than the program."""
        for source, leaf in leaves.items():
            meant = leaf if source in listed else self._stood_in_for(leaf, unused)
            if meant is None or leaf.stores_grad:
                self.constants[source] = leaf
            else:
                self.inputs[source] = leaf
                self.places[source] = places[source_of(meant)]
        if given and len(unused) == len(listed) and not self.inputs:
            raise ArgumentError(
                f"to_onnx: the outputs do not depend on the inputs. {_NOT_RECORDED}"
            )
        self.flaws += self._frozen_values(given)
        self.flaws += self._unrecorded_writes(outputs, listed)

    def _frozen_values(self, given: Sequence[Tensor]) -> Iterator[str]:
        for each in self.constants.values():
            if not each._is_state and each._lineage and each._lineage.may_depend_on(given):
                yield (
                    f"a tensor {each.shape} that was computed from an input or from an operator's"
                    f" result is exported as a constant. {_NOT_RECORDED}, nor anywhere for"
                    " integers, and neither is detach(). If it is a constant, pass it through NumPy"
                )
        for call in self.calls:
            operator = call.operator
            if operator.settings_lineage and operator.settings_lineage.may_depend_on(given):
                yield (
                    f"a setting of {type(operator).__name__} was computed from an input or from an"
                    " operator's result, but is exported as a constant. If it is one, pass it as"
                    " a NumPy array"
                )
        lost = {
            call.operator.lost for call in self.calls if isinstance(call.operator, PartlyRecorded)
        }
        if lost:
            yield (
                "these depend on the inputs but are stored as they were in this call, so the"
                f" model is wrong for inputs that would change them: {', '.join(sorted(lost))}"
            )

    def _unrecorded_writes(
        self, outputs: Sequence[Tensor], listed: Collection[Source]
    ) -> Iterator[str]:
        """Each read of a value must have found what its operator gave, or what the others found."""
        reads = [(source_of(edge), edge.written) for call in self.calls for edge in call.edges]
        reads += [(source_of(each), each.data.storage.last_write) for each in outputs]
        first_reads: dict[Source, int] = {}
        for source, written in reads:
            if isinstance(source, Origin) and source not in listed:
                if written > max(source.node.written, source.written):
                    yield (
                        f"the result of {type(source.node.operator).__name__} was changed in place,"
                        f" which the model does not do. {_WRITE_ANEW}"
                    )
            elif first_reads.setdefault(source, written) != written and not (
                isinstance(source, Tensor) and source._is_state
            ):
                yield f"an input or a constant was changed in place between its uses. {_WRITE_ANEW}"

    def _walk(self, ends: list[Source], listed: Collection[Source]) -> Iterator[Source]:
        """The leaves, depth first and left to right. Graphs are too deep for recursion."""
        seen: set[Node] = set()
        stack: list[Source | Node] = [*reversed(ends)]
        while stack:
            top = stack.pop()
            if isinstance(top, Node):
                self.calls.append(top)
            elif isinstance(top, Tensor) or top in listed:
                yield top
            elif top.node not in seen:
                if not top.node.edges:
                    raise ArgumentError(
                        f"to_onnx: {type(top.node.operator).__name__} ran in autograd.no_grad(),"
                        " where nothing is recorded"
                    )
                seen.add(top.node)
                stack += [top.node, *map(source_of, reversed(top.node.edges))]

    def _stood_in_for(self, leaf: Tensor, unused: list[Tensor]) -> Tensor | None:
        """The listed tensor that went unused, if any, whose place an unlisted leaf takes."""
        if leaf.stores_grad or leaf.serial is not None:  # A parameter, frozen or not.
            return None
        for position, each in enumerate(unused):
            if each.size() == leaf.size():
                del unused[position]
                self.flaws.append(
                    f"the outputs do not depend on the input {each.shape}, so the model takes"
                    f" another tensor {leaf.shape} in its place. {_NOT_RECORDED}"
                )
                return each
        return None
