"""The order of streams when GPU memory is shared, and our calls against the real CuPy."""

import ast
import importlib.util
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from gpu.simulation import ROOT, host_waits, named, recording, run_function
from support.devices import missing

from singa import device, tensor


def share_with_streams():
    importlib.import_module("cupy._dlpack")
    gpu = device.create_cuda_gpu()
    cupy, ours = gpu.backend.xp, gpu.backend.context.stream
    t, theirs = tensor.ones((8,), gpu).as_type(tensor.float16), gpu.backend.context.beside().stream
    found = {"ours": ours}

    for name, stream in ("other", theirs), ("same", ours or 1), ("none", -1):
        with recording() as found[name]:
            t.__dlpack__(stream=stream)
    with recording() as found["borrow"]:
        tensor.from_dlpack(tensor.ones((4,), gpu).data.read(), copy=False)

    # The consumer calls with its own stream current.
    current = [theirs]

    @contextmanager
    def from_external(holder):
        current.append(holder.__cuda_stream__()[1])
        cupy._library.sim_record(f"enter stream={current[-1]}".encode())
        yield
        current.pop()
        cupy._library.sim_record(b"leave")

    cupy.cuda.get_current_stream = lambda: SimpleNamespace(ptr=current[-1])
    cupy.cuda.Stream = SimpleNamespace(from_external=from_external)
    with recording() as found["copy"]:
        t.__dlpack__(stream=theirs, copy=True)
    return found


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return run_function(tmp_path_factory.mktemp("streams"), share_with_streams)


def test_the_consumers_stream_waits_for_ours_and_the_host_for_neither(calls):
    (record,), (wait,) = (named(calls["other"], n) for n in ("cuEventRecord", "cuStreamWaitEvent"))
    assert record.event == wait.event
    assert record.stream != wait.stream
    assert [call.stream for call in named(calls["other"], "__dlpack__")] == ["-1"]
    for name in "same", "none":
        assert not named(calls[name], "cuStreamWaitEvent")
    assert not host_waits(calls["other"] + calls["borrow"] + calls["copy"])


def test_a_producer_is_given_our_stream(calls):
    assert [call.stream for call in named(calls["borrow"], "__dlpack__")] == [calls["ours"] or 1]


def test_a_copy_is_made_on_our_stream_before_the_consumer_waits(calls):
    names = [call.name for call in calls["copy"]]
    assert named(calls["copy"], "enter")[0].stream == calls["ours"]
    order = [names.index(name) for name in ("enter", "cupy", "leave", "cuEventRecord")]
    assert order == sorted(order)


WITH_REAL_CUPY = """
import ctypes, types, cupy, numpy as np
from singa.backend.gpu import CupyBackend
from singa.tensor import borrowing

class Backend(CupyBackend):  # Nothing here needs a driver, since no memory is touched.
    xp, context = cupy, types.SimpleNamespace(stream=0)
    def __init__(self): pass

def relabelled(stream, max_version):
    capsule = memory[1:].T.__dlpack__()
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(pointer + 8).value = 2
    return capsule

memory, gpu = np.zeros((4, 5), "f"), types.SimpleNamespace(backend=Backend(), id=lambda: 0)
raw = borrowing._share_or_copy(types.SimpleNamespace(__dlpack__=relabelled), gpu, copy=False)
view = raw.export()
stream = cupy.cuda.Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, 0)))
print((view.shape, view.strides, view.data.ptr - memory.ctypes.data, raw.storage.owner.ptr % 16,
       stream.ptr, cupy.ndarray.__dlpack__.__doc__))
"""


def test_the_real_cupy_opens_a_capsule_and_views_it():
    if not importlib.util.find_spec("cupy"):
        missing("cupy")
    output = subprocess.check_output([sys.executable, "-c", WITH_REAL_CUPY], cwd=ROOT, text=True)
    *facts, signature = ast.literal_eval(output)
    assert facts == [(5, 3), (4, 20), 20, 0, 0]
    assert "stream=" in signature
    assert "max_version=" in signature
