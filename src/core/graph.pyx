"""The graph that calling operators records. Functions of `self` are methods of `Operator`."""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef

from singa._core.mode cimport (
    IN_OPERATOR, NO_GRAD, RECORD, WILL_BE_DIFFERENTIATED, Scope, bits, keeps, keeps_under,
    trains_under,
)
from singa._core.storage cimport write_count
from singa._core.tensor cimport Tensor as Raw

import copy
from collections import deque

from singa.profiling import timing
from singa.errors import ArgumentError

cdef object Tensor = None
cdef object check_history = None
cdef long long nodes = 0

# A graph holds its leaves only for an export to ONNX, which follows the forward pass at once.
# Beyond this many bytes the older ones are held weakly, so kept results do not keep their batches.
cdef Py_ssize_t HELD_BYTES = 16 << 20
cdef Py_ssize_t SMALL_LEAF = 256  # Such as a number. Tracking it would cost as much as holding it.
# Only an export follows a history without parameters, and a running average's would never end.
cdef int LONGEST_CONSTANT_CHAIN = 20000
cdef object held_leaves = deque()
cdef Py_ssize_t held_bytes = 0


def connect(tensor_class, history_check):
    """Give this module what it needs from above it.

    `history_check(operator, x)` speaks up about an input whose history was cut or is out of date.
    """
    global Tensor, check_history
    Tensor, check_history = tensor_class, history_check


cdef class Origin:
    """Which output of which node a tensor is.

    If the node stands for a write in place, `written` is the stamp of that write.
    """

    def __init__(self, Node node not None, Py_ssize_t index):
        self.node, self.index = node, index

    def __eq__(self, other):
        if not isinstance(other, Origin):
            return False
        return self.node is (<Origin>other).node and self.index == (<Origin>other).index

    def __hash__(self):
        return self.node.serial * 31 + self.index


cdef class Edge:
    """Where the gradient of one input goes: to the node that made it, to a parameter, or both.

    `written` is the stamp of the last write to the input before the call.
    """

    @property
    def leaf(self):
        """The input, if no operator made it and it has not been freed."""
        return self.held if self.weak is None else self.weak()


@cython.trashcan(True)  # Freeing a long chain must not overflow the stack.
cdef class Node:
    """One call of an operator.

    It `learns` if a gradient flows through it to some parameter. `not_differentiable` is a reason
    or None, `cut` is where the history of something before it was cut, and `written` is the count
    of writes when it had run.
    """

    def __init__(self, operator, list edges, outputs, bint learns):
        describe(self, operator, edges, outputs, learns, bits())

    @property
    def is_explicit(self):
        """Whether it ran in `record()` or `no_grad()`."""
        return self.mode & (RECORD | NO_GRAD) != 0

    @property
    def evaluated(self):
        return not trains_under(self.mode | RECORD)


cdef int describe(Node node, operator, list edges, outputs, bint learns, int mode) except -1:
    global nodes
    cdef Raw y
    nodes += 1
    node.operator, node.edges, node.learns, node.mode = operator, edges, learns, mode
    node.serial, node.written = nodes, write_count()
    node.outputs = [(y.dims, y.storage.backend, y.dtype) for y in outputs]
    if mode & NO_GRAD:
        node.not_differentiable = "it ran in autograd.no_grad()"
    elif not keeps_under(mode):
        node.not_differentiable = "it ran outside autograd.record() and autograd.training was False"
    return 0


cdef int hold_for_a_while(Edge edge, Py_ssize_t nbytes) except -1:
    global held_bytes
    cdef Edge oldest
    while held_leaves and (held_bytes + nbytes > HELD_BYTES or held_leaves[0][0]() is None):
        reference, size = held_leaves.popleft()
        held_bytes -= size
        oldest = reference()
        if oldest is not None:
            oldest.weak, oldest.held = PyWeakref_NewRef(oldest.held, None), None
    held_leaves.append((PyWeakref_NewRef(edge, None), nbytes))
    held_bytes += nbytes
    return 0


cdef Edge edge_to(x, Raw raw):
    cdef Edge edge = Edge.__new__(Edge)
    edge.origin, edge.dims, edge.identity = x.origin, raw.dims, <size_t><void*>x
    edge.written = raw.storage.last_write
    if x._stores_grad:
        edge.parameter = x
    if edge.origin is not None:
        if edge.origin.node.depth > LONGEST_CONSTANT_CHAIN and not edge.origin.node.learns:
            edge.origin = None  # Like a leaf that has been freed.
    else:
        edge.held = x
        if edge.parameter is None and raw.storage.nbytes > SMALL_LEAF and x.serial is None:
            hold_for_a_while(edge, raw.storage.nbytes)
    return edge


cdef bint is_outdated(Edge edge, Raw raw) noexcept:
    cdef Node node = edge.origin.node
    if raw.storage.last_write <= node.written or node.not_differentiable is not None:
        return False
    return node.learns or node.mode & RECORD


def call(self, *xs):
    cdef int mode = bits()
    cdef long long depth = 0
    cdef list raws = [], edges = []
    cdef bint requires_grad = False, learns = False, apart = False
    cdef bint differentiated = keeps_under(mode) and self.differentiable
    cdef Raw raw
    cdef Edge edge
    cdef Node node
    if self._last_node is not None:
        node = self._last_node()
        if node is not None:
            # The earlier call may yet be differentiated, so it keeps the state that it left here.
            node.operator = copy.copy(self)
            self._last_node = None
    backend = cut = None
    for x in xs:
        if not isinstance(x, Tensor):
            raise ArgumentError(f"{type(self).__name__} takes Tensors, not {type(x).__name__}")
        raw = x.data
        raws.append(raw)
        if raw.storage.backend is not backend:
            backend, apart = raw.storage.backend, backend is not None
        requires_grad = requires_grad or x.requires_grad
        if mode & NO_GRAD:
            continue
        edge = edge_to(x, raw)
        edges.append(edge)
        learns = learns or edge.parameter is not None
        if edge.origin is not None:
            learns = learns or edge.origin.node.learns
            cut, depth = cut or edge.origin.node.cut, max(depth, edge.origin.node.depth)
        if differentiated and (
            x._cut is not None or (edge.origin is not None and is_outdated(edge, raw))
        ):
            cut = check_history(self, x) or cut
    if apart:
        bring_together(type(self).__name__, *raws)
    learns = learns and requires_grad and self.differentiable
    self.requires_grad, self._saved, self._edges = requires_grad, None, ()
    if timing.active:
        with timing.operation(type(self).__name__, evaluating=not keeps_under(mode)):
            results = forward(self, raws, learns and differentiated)
    else:
        results = forward(self, raws, learns and differentiated)
    if mode & RECORD and not learns:
        self._saved = None
    node = Node.__new__(Node)
    describe(node, self, edges, results, learns, mode)
    node.cut, node.depth = cut, depth + 1
    self._last_node, self._edges, self._outputs = PyWeakref_NewRef(node, None), edges, node.outputs
    return outputs_of(node, results, raws, requires_grad)


cdef forward(operator, list raws, bint differentiated):
    if operator._is_builtin:
        results = operator.forward(*raws)
    else:
        with Scope(IN_OPERATOR | WILL_BE_DIFFERENTIATED * differentiated):
            results = operator.forward(*raws)
    if isinstance(results, Raw):
        return (results,)
    if isinstance(results, (tuple, list)) and all([isinstance(y, Raw) for y in results]):
        return results
    raise ArgumentError(
        f"{type(operator).__name__}.forward returned {type(results).__name__}, not raw tensors"
    )


cdef tuple outputs_of(Node node, results, list raws, bint requires_grad):
    cdef list ys = []
    cdef Origin origin
    for result in results:
        origin = Origin.__new__(Origin)
        origin.node, origin.index = node, len(ys)
        y = object.__new__(Tensor)
        # A result gets a handle of its own, so that moving it does not move an input.
        y.data = own_handle(result) if result in raws else result
        y.requires_grad, y.origin = requires_grad, origin
        ys.append(y)
    return tuple(ys)


cdef Raw own_handle(Raw raw):
    cdef Raw handle = Raw.__new__(Raw)
    handle.become(raw)
    return handle


def save(self, *values):
    """Keep these for `backward`, if there may be one, until an optimizer's pass has used them."""
    if keeps():
        # Handles of our own, since `to_device` and `to_type` change a tensor in place.
        self._saved = tuple([own_handle(each) if type(each) is Raw else each for each in values])


def release(self):
    self._saved = None


def wants(self, index):
    """Whether `backward` must return the gradient of this input."""
    requests = self.requests
    return requests is None or requests[index] is not False


def destination(self, index):
    """Where that gradient will end up. Computing it there saves a copy."""
    requests = self.requests
    request = None if requests is None else requests[index]
    return request if isinstance(request, Raw) else None


def bring_together(str what, *tensors):
    """Move host tensors to the GPU that the others are on, as classic programs expect."""
    cdef Raw each
    backend = (<Raw?>tensors[0]).storage.backend
    for each in tensors:
        if each.storage.backend is not backend:
            break
    else:
        return
    gpus = {each.device() for each in tensors if each.device().id() >= 0}
    if len(gpus) > 1:
        raise ArgumentError(f"{what}: the inputs are on {' and '.join(sorted(map(str, gpus)))}")
    for gpu in gpus:
        for each in tensors:
            each.ToDevice(gpu)
