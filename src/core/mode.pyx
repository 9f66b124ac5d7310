"""Whether operators keep what their backward needs, and whether they train or evaluate.

A thread's `record()` and `no_grad()` blocks decide, and so do the layers whose `forward` it is in.
Outside `record()` there is also SINGA's process-wide flag, `autograd.training`.
"""

from cpython.contextvars cimport get_value_no_default
from cpython.pythread cimport PyThread_get_thread_ident

import contextvars
import warnings

cdef object current = contextvars.ContextVar("singa.mode")
cdef bint flag = False
cdef bint flag_assigned = False  # Rather than set by a model's `train()` or `eval()`.


cdef int bits() except -1:
    return get_value_no_default(current, 0)


cdef class Scope:
    """A block in which some of the thread's bits are set, and others cleared."""

    def __cinit__(self, int on, int off=0):
        self.on, self.off, self.tokens = on, off, {}

    def __enter__(self):
        # One object may be entered again, and by several threads.
        tokens = self.tokens.setdefault(PyThread_get_thread_ident(), [])
        tokens.append(current.set(bits() & ~self.off | self.on))

    def __exit__(self, *exception):
        current.reset(self.tokens[PyThread_get_thread_ident()].pop())


def record():
    return Scope(RECORD, NO_GRAD | PAUSED | IN_OPERATOR)


def no_grad():
    return Scope(NO_GRAD)


# Why a layer evaluates. SINGA's flag overrules a model's mode, and alone decides for a part of a
# model that is called by itself, unless the thread is in `record()`.
AS_LAYER, AS_MODEL, AS_PART_OF_MODEL = LAYER_EVALUATES, MODEL_EVALUATES, PART_EVALUATES
TRAINS_ANYWAY = 256


def of_layer(int own, int inherited):
    if not own and inherited == TRAINS_ANYWAY:
        return Scope(0, LAYER_EVALUATES | MODEL_EVALUATES | PART_EVALUATES)
    return Scope(own or inherited)


def plain():
    """Tensor's own operations neither record nor cut a history."""
    return Scope(IN_OPERATOR)


def paused():
    """For this thread, as if `autograd.training` were False."""
    return Scope(PAUSED)


def step():
    return Scope(IN_STEP)


def building():
    return Scope(BUILDING)


def draws_noise():
    """Whether a random fill belongs to one batch, rather than to a model or a data set."""
    cdef int now = bits()
    return not now & BUILDING and now & (RECORD | IN_STEP | WILL_BE_DIFFERENTIATED) != 0


cdef bint keeps_under(int bits) noexcept:
    return not bits & (NO_GRAD | PAUSED) and (bits & RECORD or flag)


cpdef bint keeps() except -1:
    """Whether operators keep what their backward needs."""
    return keeps_under(bits())


def records():
    """Whether Tensor's own operations are differentiated."""
    return bits() & (RECORD | NO_GRAD | PAUSED | IN_OPERATOR) == RECORD


def tracks():
    """Whether results may have a history at all."""
    return not bits() & (NO_GRAD | IN_OPERATOR)


def is_explicit():
    """Whether the thread is in `record()` or `no_grad()`."""
    return bits() & (RECORD | NO_GRAD) != 0


cdef bint trains_under(int bits) noexcept:
    if bits & (PAUSED | LAYER_EVALUATES):
        return False
    if bits & RECORD:
        return not bits & (MODEL_EVALUATES | PART_EVALUATES)
    return flag and (flag_assigned or not bits & MODEL_EVALUATES)


def trains():
    """Whether dropout drops, and batch norm uses the batch's statistics."""
    cdef int now = bits()
    if not trains_under(now):
        return False
    if now & MODEL_EVALUATES:
        warnings.warn(
            "a model in eval() is using dropout or batch norm as in training, because the program"
            " set autograd.training = True afterwards. Write the step in `with autograd.record():`"
            " to have it evaluate, or call its train().",
            RuntimeWarning,
        )
    return True


def get_flag():
    """`autograd.training`. Programs' operators read it to learn whether to keep their inputs."""
    cdef int now = bits()
    return trains_under(now) or now & WILL_BE_DIFFERENTIATED != 0


def assign_flag(bint training):
    """`autograd.training = ...`, which inside `record()` lasts until the block's end."""
    global flag, flag_assigned
    cdef int now = bits()
    if now & RECORD:
        current.set(now & ~PAUSED if training else now | PAUSED)
    else:
        flag, flag_assigned = training, True


def follow_model(bint training):
    """As in SINGA, a model's `train()` and `eval()` set the flag."""
    global flag, flag_assigned
    flag, flag_assigned = training, False


def begin_step():
    """A model in `train()` takes its step, though another one's `eval()` has cleared the flag."""
    global flag
    if not flag_assigned and not bits() & (RECORD | NO_GRAD):
        flag = True


def snapshot():
    return bits(), flag, flag_assigned


def restore(tuple snapshot):
    global flag, flag_assigned
    now, flag, flag_assigned = snapshot
    if now != bits():
        current.set(now)
