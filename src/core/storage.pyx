"""Memory on one device, and the gate through which all access to it goes.

A storage may be waiting for a collective (`pending`). It may have no memory yet: its values are
then a `recipe`, which a later operation may fuse with its own work, or exist only in bfloat16
(`bf16`). Reading settles all that. Writing first computes the recipes that read this storage,
and forgets what was derived from its values: `bf16`, and `signs`, a backend's mask of which
values are positive.

Each write is stamped with a count of all writes, by which `autograd` notices that a value was
overwritten after an operator had used it.

While a step is being recorded for a CUDA graph, the gate tells the recording of every access.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.weakref cimport PyWeakref_NewRef

CREATE, READ, WRITE = range(3)

cdef object watcher = None
cdef unsigned long watched_thread = 0
cdef long long writes = 0


cpdef long long write_count() noexcept:
    return writes


def start_recording(new):
    """For the calling thread. False if there is a recording already."""
    global watcher, watched_thread
    if watcher is not None:
        return False
    watcher, watched_thread = new, PyThread_get_thread_ident()
    return True


def stop_recording(old):
    global watcher
    if watcher is old:
        watcher = None


def recording():
    """The calling thread's, or None."""
    if watcher is not None and PyThread_get_thread_ident() == watched_thread:
        return watcher
    return None


cdef int report(Storage storage, access) except -1:
    if PyThread_get_thread_ident() == watched_thread:
        watcher.note(storage, access)
    else:
        watcher.keep_out(storage.backend)
    return 0


cdef Storage unallocated(backend, Py_ssize_t nbytes):
    cdef Storage storage = Storage.__new__(Storage)
    storage.backend = backend
    storage.nbytes = nbytes
    storage.written = True
    if watcher is not None:
        report(storage, CREATE)
    return storage


cdef Storage allocated(backend, Py_ssize_t nbytes):
    cdef Storage storage = unallocated(backend, nbytes)
    storage.own(backend.allocate(nbytes))
    storage.written = False
    return storage


@cython.freelist(64)
cdef class Storage:
    cdef int own(self, owner) except -1:
        self.pointer = <char*><size_t>owner.ptr
        self.owner = owner
        return 0

    cdef int add_reader(self, Storage reader) except -1:
        """Weakly, since a result that nobody holds is never computed."""
        cdef Storage earlier
        cdef list readers = [PyWeakref_NewRef(reader, None)]
        for reference in self.readers or ():
            earlier = reference()
            if earlier is not None and earlier.recipe is not None:
                readers.append(reference)
        self.readers = readers
        return 0

    def defer(self, work, bint writes=True, after=None):
        """Have `work.wait()` called before the next access. The work may write here, or read.

        It waits for the work `after` itself, which therefore need not be finished now.
        """
        if self.pending is after:
            self.pending = None
        if writes:
            self.prepare_write()
        else:
            self.settle()
        self.pending = work

    cpdef int fulfil(self, Storage values) except -1:
        """Take the memory of the recipe's result, unless another thread has been quicker."""
        if self.recipe is not None:
            self.recipe = None
            self.bf16, self.signs = values.bf16, values.signs
            if values.owner is not None:
                self.pointer, self.owner = values.pointer, values.owner
        return 0

    cpdef int compute(self) except -1:
        """Make the values exist, in either precision."""
        if watcher is not None:
            report(self, READ)
        work = self.pending
        if work is not None:
            self.pending = None  # The work may itself write here.
            ordered_at = self.last_write
            try:
                work.wait()
            except BaseException:
                self.pending = work
                raise
            self.last_write = ordered_at
        if self.recipe is not None:
            self.fulfil(<Storage?>self.backend.follow(self.recipe).storage)
        return 0

    cpdef int settle(self) except -1:
        if self.pending is not None or self.owner is None or watcher is not None:
            self.compute()
            if self.owner is None:
                wide = self.backend.widen(self.bf16)
                if self.owner is None:
                    self.own(wide.owner)
        return 0

    @property
    def settled(self):
        """Whether reading it would launch nothing and wait for nothing."""
        return self.pending is None and self.owner is not None

    cpdef int compute_readers(self) except -1:
        cdef Storage reader
        for reference in self.readers or ():
            reader = reference()
            if reader is not None and reader.recipe is not None:
                reader.compute()
        self.readers = None
        return 0

    cpdef int prepare_write(self) except -1:
        global writes
        self.settle()
        if self.readers is not None:
            self.compute_readers()
        if watcher is not None:
            report(self, WRITE)
        self.bf16 = self.signs = None
        self.written = True
        writes += 1
        self.last_write = writes
        return 0

    def export(self):
        """Others may now write here unseen, so nothing is deferred on it or derived from it."""
        if recording() is not None:
            watcher.fall_back("it shares a tensor with another library")
        last_write = self.last_write
        self.prepare_write()
        self.exported, self.last_write = True, last_write
