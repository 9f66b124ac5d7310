"""The order of streams when GPU memory is shared."""

import importlib
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from gpu.simulation import host_waits, named, recording, run_function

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
