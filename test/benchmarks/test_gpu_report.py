"""The report, and step.py within it, over the null driver and on figures whose ratios are known."""

import json
import sys
import threading
from pathlib import Path

import pytest
from gpu.null import environment
from support import jobs

BENCHMARKS = jobs.TESTS.parent / "benchmarks"


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


def test_it_ends_despite_a_contender_that_crashes_or_hangs(tmp_path):
    def report(torch, *flags):
        (tmp_path / "torch.py").write_text(torch)
        variables = environment()
        variables["PYTHONPATH"] += f":{tmp_path}"
        command = sys.executable, BENCHMARKS / "gpu_report.py", tmp_path / "out", "--no-build"
        status, output = jobs.run([*command, *flags], **variables)
        assert status == 1 and "The whole report is" in output, output
        return json.loads((tmp_path / "out/report.json").read_text())["results"]

    def problems(results):
        return {name: each["problem"] for name, each in results["step-mnist"]["figures"].items()}

    chosen = "--only", "step-mnist", "mnist"
    first = report("import ctypes; ctypes.string_at(0)", *chosen, "test/test_utils.py")
    crashed = "its process ended (Segmentation fault)"
    assert problems(first) == {"singa eager": "", "singa graph": "", "torch graph": crashed}
    assert first["test/test_utils.py"]["summary"] == "2 failed"  # As every value reads as zero.
    assert (first["mnist-mpi"]["status"], first["doctor"]["status"]) == ("skipped", "not run")

    hang = "import time; time.sleep(1000)"
    assert report(hang, *chosen)["step-mnist"] == first["step-mnist"]
    last = report(hang, *chosen, "--again", "--deadline", "3")
    assert problems(last)["torch graph"] == "it gave no answer in 3 s"
    assert last["test/test_utils.py"] == first["test/test_utils.py"]

    page, log = ((tmp_path / "out" / name).read_text() for name in ("report.md", "log.txt"))
    assert "made over the null driver, not on a GPU" in page
    assert page.count("Not measured (this is the null driver)") == 9
    assert "singa graph / " not in log and "not a GPU's times" in log


FALLING_BACK = """
import cupy, pytest
from singa import device
from singa.profiling import timing
from workloads import WORKLOADS, ours

work = WORKLOADS["mnist"]
eager, graph = (ours.Contender(work, "cuda", mode, "tf32") for mode in ("eager", "graph"))
eager.step()
cupy.empty(1 << 30, "u1")  # The pool keeps it, but it is not allocated.
device.create_cuda_gpu().backend.block_cache.clear()
between_steps = cupy.get_default_memory_pool().used_bytes()
first_activation = 4 * 64 * 20 * 24 * 24
assert between_steps + first_activation < eager.peak_gpu_bytes() < 1 << 30

for _ in range(4):
    graph.step()
graph.steady_step()
timing.active = True  # Then a step runs eagerly, with no warning.
with pytest.raises(RuntimeError, match="fell back"):
    graph.steady_step()
"""


def test_memory_is_what_is_allocated_and_a_fallback_is_no_graph(monkeypatch):
    monkeypatch.chdir(BENCHMARKS)
    status, output = jobs.run([sys.executable, "-c", FALLING_BACK], **environment())
    assert status == 0, output


def test_a_replay_must_give_the_eager_losses():
    from race import Result, Rules
    from step import check_losses
    from workloads import WORKLOADS

    eager = [7.0, 6.0, 5.0, 4.0, 3.0]
    losses = {
        "singa eager": eager,
        "singa graph": [*eager[:-1], 3.001],
        "singa nccl": eager,
        "torch tuned": [7.01, 6.01, 5.01, 4.5, 3.5],
        "torch graph": [7.0, 6.0, 6.0, 4.0, 3.0],
        "torch compile": [float("nan")] * 5,
    }
    results = {name: Result(losses=each) for name, each in losses.items()}
    check_losses(results, Rules(WORKLOADS["resnet50"], "cuda", "tf32", 5, 1, 1, 1))
    sound = [name for name, each in results.items() if not each.problem]
    assert sound == ["singa eager", "singa nccl", "torch tuned"]

    for graph, is_sound in ([7, 6.001], True), ([7.001, 6], False), ([7, 7], False):
        results = {"singa eager": Result(losses=[7, 6]), "singa graph": Result(losses=graph)}
        check_losses(results, Rules(WORKLOADS["gpt"], "cuda", "bf16", 2, 1, 1, 1))
        assert (not results["singa graph"].problem) == is_sound


def test_every_target_gets_its_ratio_or_the_reason_for_none():
    from reporting import targets

    def ran(**milliseconds):
        figures = {
            name.replace("_", " "): {
                "rounds": [0.1, time, 99],
                "peak_bytes": (time * time) << 20,
                "problem": "" if time else "it crashed",
            }
            for name, time in milliseconds.items()
        }
        return {"status": "passed", "figures": figures}

    results = {
        "step-resnet50": ran(
            singa_eager=12, singa_graph=10, singa_nccl=11,
            torch_tuned=24, torch_graph=15, torch_compile=8,
        ),
        "step-bf16-32": ran(singa_graph=5, torch_compile=0),
        "step-mnist": ran(singa_eager=10, singa_graph=4, torch_graph=5),
    }  # fmt: skip
    assert [row[3:] for row in targets.rows(results, None)] == [
        ("0.800", "≤ 0.85", "Met"),
        ("1.250", "≤ 0.92", "**Missed**"),
        ("", "≤ 0.85", "Not measured (torch compile failed)"),
        ("", "≤ 0.92", "Not measured (step-bf16-256: not run)"),
        ("0.800", "≤ 0.80", "Met"),
        ("2.000", "≤ 2.00", "Met"),
        ("0.250", "≤ 1.00", "Met"),
        ("1.100", "≤ 1.03", "**Missed**"),
        ("", "≤ 1.00", "Not measured (step-gpt2: not run)"),
    ]
    assert not any(row[3] for row in targets.rows(results, "the null driver"))


@pytest.mark.parametrize(
    ("name", "status", "job", "loss", "accuracy", "expected"),
    [
        ("mnist-mpi", 0, (2, "NCCL", 60000), 9.5, 0.981, "passed: 98.10%"),
        ("mnist-mpi", 0, (2, "NCCL", 60000), 9.5, 0.979, "failed: 97.90%"),
        ("mnist-mpi", 0, (2, "NCCL", 60000), 0, 1, "failed: the training losses are 0"),
        ("mnist-mpi", 0, (1, "none", 60000), 9.5, 0.99, "failed: this was not 2 NCCL ranks"),
        ("mnist-mpi", 0, (2, "NCCL", 5000), 9.5, 0.99, "failed: this was not"),
        ("mnist-mpi", None, (2, "NCCL", 60000), 9.5, 0.99, "timed out"),
        ("cifar10", None, (4, "NCCL", 50000), 9.5, 0.4, "passed: 40.0% after epoch 0 (SINGA: 44"),
        ("cifar10", None, (4, "NCCL", 50000), 9.5, 0.1, "failed"),
        ("cifar10", 1, (4, "NCCL", 50000), 9.5, 0.4, "failed"),
    ],
)
def test_an_accuracy_counts_only_for_the_job_that_was_meant(
    tmp_path, name, status, job, loss, accuracy, expected
):
    from reporting import processes, tasks

    output = "Device: cuda:0, ranks: {}, transport: {}, data: here, {} training and".format(*job)
    output += f"\nTraining loss = {loss}, training\nEvaluation accuracy = {accuracy}, Elapsed"
    (task,) = (each for each in tasks.fixed_tasks(tmp_path, tmp_path, 1) if each.name == name)
    verdict = task.judge(processes.Ending(status, output, 1))
    assert f"{verdict.status}: {verdict.summary}".startswith(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_task_that_hangs_is_ended_with_its_ranks(tmp_path):
    from reporting import machine, processes

    script = "setsid sleep 1000 & echo $!; sleep 1000"
    ending = processes.run(
        ["sh", "-c", script], tmp_path, machine.environment(), 1, threading.Event()
    )
    assert ending.status is None
    rank = Path("/proc", ending.output.split()[0], "stat")
    assert not rank.exists() or ") Z " in rank.read_text()


def test_a_report_over_a_stand_in_is_not_continued_on_a_gpu(tmp_path):
    stored = json.dumps({"format": 1, "facts": {"stand_in": "the null driver"}, "results": {}})
    (tmp_path / "report.json").write_text(stored)
    status, output = jobs.run([sys.executable, BENCHMARKS / "gpu_report.py", tmp_path])
    assert status == 2 and "it has a report of the null driver" in output
    assert (tmp_path / "report.json").read_text() == stored
