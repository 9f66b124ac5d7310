"""The clock here moves only when a test moves it, or when the device is waited for."""

import pytest

from singa import device
from singa.backend.cpu.backend import NumpyBackend
from singa.errors import ArgumentError
from singa.profiling import timing


class Machine:
    def __init__(self):
        self.now = self.queued = self.waits = 0

    def synchronize(self):
        self.now, self.queued, self.waits = self.now + self.queued, 0, self.waits + 1


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(timing, "perf_counter", lambda: machine.now)
    return machine


@pytest.fixture
def host(machine):
    host = device.Device(-1, NumpyBackend)
    host.backend.synchronize = machine.synchronize
    return host


def train(host, machine, *scales):
    def work(name, seconds, **kind):
        with timing.operation(name, **kind):
            machine.queued += seconds

    for scale in scales:
        machine.queued += 1000  # Loading the batch is no part of the step.
        with host.profiler.step(), host.profiler.step():
            work("Matmul", scale)
            work("Matmul", 2 * scale)
            with timing.phase("backward"), timing.phase("backward"):
                work("Matmul backward", 4 * scale)
                work("all_reduce", 8 * scale, communication=True)


@pytest.mark.parametrize(
    ("verbosity", "lines"),
    [
        (1, ["Forward Propagation Time : 6 sec", "Backward Propagation Time : 24 sec"]),
        (
            2,
            [
                "OP_ID0. Matmul : 2 sec",
                "OP_ID1. Matmul : 4 sec",
                "OP_ID2. Matmul backward : 8 sec",
                "OP_ID3. all_reduce : 16 sec",
            ],
        ),
        (3, ["OP_ID0. all_reduce : 16 sec"]),
    ],
)
def test_means_of_the_steps_after_the_skipped(host, machine, capsys, verbosity, lines):
    host.SetVerbosity(verbosity)
    host.SetSkipIteration(2)
    train(host, machine, 50, 50, 1, 3)
    host.PrintTimeProfiling()
    assert capsys.readouterr().out.splitlines() == ["", "Time Profiling:", *lines]


def test_at_verbosity_zero_nothing_waits_or_prints(host, machine, capsys):
    train(host, machine, *[1] * 7)
    host.PrintTimeProfiling()
    assert (machine.waits, capsys.readouterr().out) == (0, "")


def test_five_steps_are_skipped_by_default(host, machine):
    host.SetVerbosity(1)
    train(host, machine, *[1] * 5)
    assert "ran 5 training steps on this device, and the first 5" in host.profiler.report()
    train(host, machine, 2)
    assert "Forward Propagation Time : 6 sec" in host.profiler.report()
    host.Reset()
    assert host.profiler.report() == ""


def test_a_step_that_fails_is_not_counted(host, machine):
    host.SetVerbosity(1)
    host.SetSkipIteration(0)
    with pytest.raises(KeyError), host.profiler.step(), timing.phase("backward"):
        assert timing.active
        raise KeyError
    assert not timing.active
    train(host, machine, 1)
    assert "Backward Propagation Time : 12 sec" in host.profiler.report()


def test_bad_settings_are_named(host):
    with pytest.raises(ArgumentError, match=r"SetVerbosity: expected 0 .* not 4"):
        host.SetVerbosity(4)
    with pytest.raises(ArgumentError, match="cannot skip -1 steps"):
        host.SetSkipIteration(-1)
