"""The order of a backward pass, and its work at each node. It knows no operator."""

from singa._core.graph cimport Edge, Node, Origin
from singa._core.mode cimport IN_OPERATOR, Scope
from singa._core.tensor cimport Tensor as Raw

from operator import attrgetter

from singa.profiling import timing
from singa._core.tensor import empty, kInt
from singa.errors import GraphError

cdef str RELEASED = "an optimizer has passed over it without retain_graph=True"


cdef class Schedule:
    """Each node after all its consumers, with the parameters whose last use it is.

    With `only`, it leaves out other parameters, and the nodes that lead to none of these.
    """

    cdef readonly list steps
    cdef readonly list parameters
    cdef object only
    cdef set wanted

    def __init__(self, Node root not None, only):
        self.steps, self.parameters, self.only = [], [], only
        if only is not None:
            self.wanted = self.nodes_leading_to_parameters(root)
        if root.learns if only is None else root in self.wanted:
            self.order(root, self.count_uses(root))

    cdef bint flows_on(self, Edge edge) except -1:
        if edge.origin is None:
            return False
        return edge.origin.node.learns if self.wanted is None else edge.origin.node in self.wanted

    cdef bint ends_here(self, Edge edge) except -1:
        return edge.parameter is not None and (self.only is None or edge.parameter in self.only)

    cdef bint wants(self, Edge edge) except -1:
        return self.ends_here(edge) or self.flows_on(edge)

    cdef set nodes_leading_to_parameters(self, Node root):
        cdef list unvisited = [root] if root.learns else []
        cdef set seen = set(unvisited), wanted = set()
        cdef Node node
        cdef Edge edge
        while unvisited:
            node = unvisited.pop()
            for edge in node.edges:
                if self.flows_on(edge) and edge.origin.node not in seen:
                    seen.add(edge.origin.node)
                    unvisited.append(edge.origin.node)
        for node in sorted(seen, key=attrgetter("serial")):
            for edge in node.edges:
                if self.ends_here(edge) or (edge.origin is not None and edge.origin.node in wanted):
                    wanted.add(node)
        return wanted

    cdef dict count_uses(self, Node root):
        cdef dict uses = {}
        cdef list unvisited = [root]
        cdef Node node
        cdef Edge edge
        while unvisited:
            node = unvisited.pop()
            if node.not_differentiable:
                name = node.operator.name
                raise GraphError(f"cannot differentiate {name}: {node.not_differentiable}")
            for edge in node.edges:
                if self.ends_here(edge):
                    uses[edge.parameter] = uses.get(edge.parameter, 0) + 1
                if self.flows_on(edge):
                    if edge.origin.node not in uses:
                        unvisited.append(edge.origin.node)
                    uses[edge.origin.node] = uses.get(edge.origin.node, 0) + 1
        return uses

    cdef int order(self, Node root, dict uses) except -1:
        cdef list computed = [], ready = [root], finished = []
        cdef Node node
        cdef Edge edge
        while ready:
            node, finished = ready.pop(), []
            for edge in node.edges:
                if self.ends_here(edge):
                    uses[edge.parameter] -= 1
                    if not uses[edge.parameter]:
                        (computed if self.flows_on(edge) else finished).append(edge.parameter)
                if self.flows_on(edge):
                    uses[edge.origin.node] -= 1
                    if not uses[edge.origin.node]:
                        ready.append(edge.origin.node)
            self.steps.append((node, finished))
            self.parameters += finished
        # The caller may overwrite what it is given, and earlier nodes may need a computed tensor.
        finished += computed
        self.parameters += computed
        return 0

    def spoiled(self):
        """The first node of which a saved value has been overwritten since it ran, or None."""
        cdef Node node
        for node, _ in self.steps:
            for index, value in enumerate(node.operator._saved or ()):
                if type(value) is Raw and (<Raw>value).storage.last_write > node.written:
                    if not node.operator.is_product or self.wants(node.edges[1 - index]):
                        return node
        return None

    def mixes_modes(self):
        """Whether some parameters were used by layers in `eval()`, and others in training."""
        cdef Node node
        return len({node.evaluated for node, finished in self.steps if finished}) > 1

    def run(self, Origin start, seed, slots, bint retain_graph):
        cdef dict flowing = {start: seed}, gradients = {}
        cdef Node node
        seed = None
        for node, finished in self.steps:
            self.pass_over(node, flowing, gradients, slots)
            if not retain_graph:
                node.operator.release()
                node.not_differentiable = RELEASED
            for parameter in finished:
                yield parameter, gradients.pop(parameter)

    cdef int pass_over(self, Node node, dict flowing, dict gradients, slots) except -1:
        """Send the gradients of a node's outputs on to its inputs. Nothing else outlives this."""
        cdef list requests = []
        cdef Edge edge
        for edge in node.edges:
            if self.ends_here(edge):
                requests.append(request_for(edge.parameter, self.flows_on(edge), gradients, slots))
            else:
                requests.append(self.flows_on(edge))
        dxs = differentiate(node, flowing, requests)
        for index in range(len(requests)):
            edge, request, dx = node.edges[index], requests[index], dxs[index]
            if request is False:
                continue
            if dx is not None and (type(dx) is not Raw or (<Raw>dx).dims != edge.dims):
                dx = shaped(dx, edge.dims, node)
            if self.ends_here(edge):
                accumulate(gradients[edge.parameter], request, dx)
            if dx is not None and self.flows_on(edge):
                pass_on(flowing, edge.origin, dx)
        return 0


cdef request_for(parameter, bint onward, dict gradients, slots):
    """A parameter's first contribution gets the tensor that its gradient will be."""
    if parameter in gradients:
        return True
    gradient = parameter.data.empty_like() if slots is None else slots[parameter]
    gradients[parameter] = gradient
    # What also flows on must not be computed in a tensor that later contributions add to.
    if onward:
        gradient.SetFloatValue(0)
        return True
    return gradient


cdef int accumulate(gradient, request, dx) except -1:
    if request is not gradient:
        if dx is not None:
            gradient += dx
    elif dx is None:
        gradient.SetFloatValue(0)
    elif dx is not gradient:
        gradient.CopyData(dx)
    return 0


cdef int pass_on(dict flowing, Origin origin, Raw dx) except -1:
    _, backend, dtype = origin.node.outputs[origin.index]
    if dx.storage.backend is not backend:  # The tensor was moved after it was computed.
        dx = Raw(dx)
        dx.ToDevice(backend.device)
    if dx.dtype != dtype != kInt:  # Its consumer mixed float16 with float32.
        dx = dx.AsType(dtype)
    # Never in place: an operator may hand one tensor to several inputs.
    earlier = flowing.get(origin)
    flowing[origin] = dx if earlier is None else backend.add_gradients(earlier, dx)
    return 0


cdef differentiate(Node node, dict flowing, list requests):
    cdef list dys = []
    cdef Origin origin = Origin.__new__(Origin)
    operator, origin.node = node.operator, node
    for dims, backend, dtype in node.outputs:
        origin.index = len(dys)
        dy = flowing.pop(origin, None)
        if dy is None:  # The loss does not depend on this output.
            dy = empty(backend, dims, dtype)
            dy.SetFloatValue(0)
        elif operator.may_overwrite_gradients and isinstance(dy, Raw):
            dy = dy.Clone()
        dys.append(dy)
    operator.requests = requests
    try:
        if timing.active:
            with timing.operation(f"{type(operator).__name__} backward"):
                dxs = backward(operator, dys)
        else:
            dxs = backward(operator, dys)
    finally:
        operator.requests = None
    if not isinstance(dxs, (tuple, list)):
        dxs = (dxs,)
    if len(dxs) != len(requests):
        raise GraphError(
            f"{operator.name}.backward returned {len(dxs)} gradients for {len(requests)} inputs"
        )
    return dxs


cdef backward(operator, list dys):
    if operator._is_builtin:
        return operator.backward(*dys)
    with Scope(IN_OPERATOR):
        return operator.backward(*dys)


cdef Raw shaped(dx, tuple dims, Node node):
    """Kernels trust shapes, and programs write operators of their own."""
    if isinstance(dx, Raw) and without_ones(dx.dims) == without_ones(dims):
        return dx.reshaped(dims)
    raise GraphError(
        f"{node.operator.name}.backward returned {dx!r}, where a raw tensor of shape {dims} is due"
    )


cdef list without_ones(tuple dims):
    return [length for length in dims or (0,) if length != 1]
