"""Ways to end a process that Python lacks."""

from cpython.pylifecycle cimport Py_AtExit
from libc.stdlib cimport exit, free, malloc
from libc.string cimport memcpy
from posix.time cimport nanosleep, timespec
from posix.unistd cimport _exit, write

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_detach(pthread_t)

cdef int status = 0


cdef void leave() noexcept nogil:
    exit(status)


def override_exit_status(int code):
    """From an exit hook: exit with `code` once the interpreter has shut down as usual."""
    global status
    if status == 0 and Py_AtExit(leave) != 0:
        raise RuntimeError("Python has no room for another exit function")
    status = code


cdef struct Alarm:
    char text[1024]
    size_t length
    double seconds
    int status
    long generation

cdef long generation = 0


cdef void* ring(void* argument) noexcept nogil:
    cdef Alarm* alarm = <Alarm*>argument
    cdef timespec nap = timespec(0, 50_000_000)
    while alarm.seconds > 0 and alarm.generation == generation:
        nanosleep(&nap, NULL)
        alarm.seconds -= 0.05
    if alarm.generation == generation:
        if write(2, alarm.text, alarm.length) > 0:
            nanosleep(&nap, NULL)  # For a launcher to pass it on.
        if alarm.status:
            _exit(alarm.status)
    free(alarm)
    return NULL


def set_alarm(double seconds, str text, int status=0):
    """Unless cancelled by then, write the text to stderr, and with a status exit at once.

    It needs no GIL, so it rings inside a call that holds it, such as MPI_Init.
    """
    cdef bytes encoded = text.encode()[:1024]
    cdef pthread_t thread
    cdef Alarm* alarm = <Alarm*>malloc(sizeof(Alarm))
    if not alarm:
        raise MemoryError()
    memcpy(alarm.text, <const char*>encoded, len(encoded))
    alarm.length, alarm.seconds, alarm.status = len(encoded), seconds, status
    alarm.generation = generation
    if pthread_create(&thread, NULL, ring, alarm):
        free(alarm)
        raise RuntimeError("cannot start a thread")
    pthread_detach(thread)


def cancel_alarms():
    global generation
    generation += 1
