"""SINGA_TIMELINE, in this process and in real jobs."""

import json
import os
import sys
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path

import pytest
from support import jobs

from singa import autograd, layer, model, opt, tensor
from singa.profiling import timeline, timing


def read(path):
    """Each process's spans by its name, as (name, track, start, end). Those of a track nest."""
    events = json.loads(path.read_text())
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    spans = defaultdict(list)
    for each in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        span = each["name"], each["tid"], each["ts"], each["ts"] + each["dur"]
        spans[names[each["pid"]].split(" on ")[0]].append(span)
    for own in spans.values():
        for first, later in combinations(own, 2):
            assert first[1] != later[1] or not first[2] < later[2] < first[3] < later[3]
    return spans


@pytest.fixture
def trace(tmp_path):
    """Records this process. Call it for the names of the spans."""
    path = tmp_path / "trace.json"
    path.write_text("an earlier run's")
    recorder = timing.record_to(str(path))

    def names():
        recorder.close()
        (spans,) = read(path).values()
        return [name for name, *_ in spans]

    yield names
    timing.record_to(None)


class Network(model.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.sgd = layer.Linear(2, 2, bias=False), opt.SGD()

    def forward(self, x):
        return autograd.reduce_sum(autograd.tanh(self.dense(x)), keepdims=1)

    def train_one_batch(self, x):
        self.sgd(self.forward(x))


def outline(names):
    return [n for n in names if n in ("step", "forward", "backward", "update", "evaluation")]


def test_a_classic_step_and_a_models(trace):
    network, x = Network(), tensor.ones((1, 2))
    network.train_one_batch(x)
    network(x)
    names = trace()
    assert outline(names) == [
        "forward",
        "backward",
        "update",
        "step",
        "forward",
        "backward",
        "update",
    ]
    assert names.count("Tanh") == names.count("Tanh backward") == 2


def test_evaluation_is_no_part_of_forward(trace):
    for autograd.training in False, False, True:
        autograd.tanh(tensor.ones((1,)))
    assert outline(trace()) == ["evaluation", "forward"]


def test_a_name_stays_text(trace):
    with timing.operation(name := 'a"},\n\\'):
        pass
    assert name in trace()


def test_spans_leave_memory_and_end_at_the_limit(monkeypatch, request, tmp_path):
    monkeypatch.setattr(timeline, "MOST_SPANS", 30)
    monkeypatch.setattr(timeline, "_BATCH", 9)
    trace = request.getfixturevalue("trace")
    for count in range(1, 100):
        with timing.operation("update"):
            pass
        assert (tmp_path / "trace.json").read_text().count("update") == min(count // 10 * 10, 30)
    assert trace() == ["update"] * 30 + ["the timeline is full"]


@pytest.mark.parametrize("name", ["missing/trace.json", "pipe"])
def test_training_goes_on_without_a_file(tmp_path, capsys, name):
    os.mkfifo(tmp_path / "pipe")
    timing.record_to(str(tmp_path / name))
    network = Network()
    for _ in range(2):
        network(tensor.ones((1, 2)))
    timing.record_to(None)
    assert network.sgd.iter == 2
    assert capsys.readouterr().err.count("the timeline stops: cannot write") == 1


def test_a_stopped_writer_holds_nobody_up(trace, tmp_path):
    hold = "import fcntl, sys, time; fcntl.lockf(f := open(sys.argv[1], 'a'), 2); print(flush=True)"
    writer = jobs.start([sys.executable, "-c", f"{hold}; time.sleep(99)", tmp_path / "trace.json"])
    try:
        writer.stdout.readline()
        Network()(tensor.ones((1, 2)))
        assert (tmp_path / "trace.json").read_text() == "an earlier run's"
    finally:
        jobs.stop(writer)
    assert outline(trace()) == ["step", "forward", "backward", "update"]


def run(path, start, *extras):
    launcher = jobs.mpiexec(2) if start in ("mpi", "hosts") else []
    command = [*launcher, sys.executable, Path(__file__).with_name("timeline_job.py")]
    return jobs.run([*command, start, *extras], SINGA_TIMELINE=str(path))


@pytest.mark.parametrize("start", ["fork", "spawn", "mpi", "hosts"])
def test_all_ranks_on_one_clock(tmp_path, start):
    status, output = run(tmp_path / "trace.json", start)
    assert status == 0, output
    spans = read(tmp_path / "trace.json")

    def times(rank, name):
        return [(start, end) for each, _, start, end in spans[f"rank {rank}"] if each == name]

    for rank in range(2):
        counts = Counter(name for name, *_ in spans[f"rank {rank}"])
        assert [counts[name] for name in ("forward", "backward", "update")] == [3, 3, 6]
        assert counts["dense exchange of 5 elements"] == 3
        exchanges = times(rank, "dense exchange of 4 elements")
        for (start, end), (begun, ended) in zip(exchanges, times(rank, "backward"), strict=True):
            assert begun <= start <= end <= ended
    # Rank 1 is 50 ms late for each step, and no exchange can end before it has come.
    exchanges = times(0, "dense exchange of 4 elements")
    for (_, end), (came, _), (_, left) in zip(
        exchanges, times(1, "forward"), times(1, "update")[1::2], strict=True
    ):
        assert came - 25_000 < end < left + 1_000_000


def test_a_killed_job_keeps_its_steps(tmp_path):
    status, output = run(tmp_path / "trace.json", "fork", "killed")
    assert status and "rank 1 was killed" in output
    for rank in range(2):
        assert (
            outline(name for name, *_ in read(tmp_path / "trace.json")[f"rank {rank}"]).count(
                "backward"
            )
            == 3
        )
