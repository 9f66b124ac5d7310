"""`python -m singa doctor`, on sound set-ups and on broken ones."""

import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from support import jobs
from support.ranks import worlds

import singa
from singa.backend.cpu import backend as cpu
from singa.backend.cuda import libraries as cuda
from singa.dist.control.processes import has_ended
from singa.doctor import gpus, host, mpi, probes, variables
from singa.doctor import ranks as together
from singa.doctor.findings import OK, PROBLEM, WARNING, ok
from singa.errors import DeviceError

DOCTOR = [sys.executable, "-m", "singa", "doctor"]
QUICK = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "SINGA_DEVICE": "cpu"}


def lines(output, level):
    """What the report says at this level, by topic, with its fixes."""
    found = {}
    for topic, text in re.findall(rf"^{level} +(.{{13}}) (.*(?:\n {{23}}.*)*)", output, re.M):
        found[topic.strip()] = found.get(topic.strip(), "") + text
    return found


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_a_sound_installation_passes_and_is_left_as_it_was(tmp_path):
    (trace := tmp_path / "trace.json").write_text("yesterday's")
    path = os.pathsep.join([str(Path(jobs.mpiexec(1)[0]).parent), os.environ["PATH"]])
    settings = {"PATH": path, "SINGA_TIMELINE": str(trace), "SINGA_TRANSPORT": "mpi"}
    status, output = jobs.run(DOCTOR, **QUICK, **settings)
    assert status == 0, output
    found = lines(output, OK)
    assert {"Python", "NumPy", "CPU", "Threads", "oneDNN", "GPUs", "MPI library"} <= set(found)
    assert sys.executable in found["Python"]
    assert "SINGA_TRANSPORT=mpi" in found["Variables"]
    assert "2 ranks, CPU tensors, by shared memory: right" in found["All-reduce"]
    assert trace.read_text() == "yesterday's"


def test_each_fault_of_a_broken_installation_has_its_fix():
    no_room = ["sh", "-c", 'ulimit -f 64; exec "$@"', "sh"]  # Too little for the shared memory.
    settings = {"SINGA_PRECISION": "fp8", "SINGA_TIMOUT": "5", "MPI4PY_LIBMPI": "/no/libmpi.so"}
    settings |= {"PYTHONDONTWRITEBYTECODE": "1", "SINGA_TIMELINE": "/no/folder/\udcff.json"}
    status, output = jobs.run([*no_room, *DOCTOR], **QUICK, **settings)
    problems, warnings = lines(output, PROBLEM), lines(output, WARNING)
    assert status == 1
    assert set(problems) == {"Variables", "All-reduce"}, output
    assert "'fp8' is not one of" in problems["Variables"]
    assert "Fix: correct or unset SINGA_TIMELINE" in problems["Variables"]
    assert "cannot set up shared memory" in problems["All-reduce"]
    assert "Fix: rename it to SINGA_TIMEOUT" in warnings["Variables"]
    assert "pip install '.[mpi]'" in warnings["MPI library"]
    assert "Found 3 problems" in output


def test_under_mpiexec_one_report_covers_all_ranks(tmp_path):
    other = shutil.copytree(Path(singa.__file__).parent, tmp_path / "singa")
    with open(other / "errors.py", "a") as file:
        file.write("# Another version.\n")
    elsewhere = ["sh", "-c", 'cd "$0" && SINGA_FUSE=maybe exec "$@"', tmp_path, *DOCTOR]
    status, output = jobs.run([*jobs.mpiexec(1), *DOCTOR, ":", "-n", 1, *elsewhere], **QUICK)
    problems = lines(output, PROBLEM)
    assert status == 1
    assert set(problems) == {"singa", "Variables"}, output
    assert len(set(re.findall(r"rank \d: source #(\w+)", problems["singa"]))) == 2
    assert problems["Variables"].startswith("rank 1: SINGA_FUSE='maybe'")
    assert "2 ranks, CPU tensors, by shared memory: right" in lines(output, OK)["All-reduce"]
    assert re.match(r"shared memory sums 4 KB in .* MB/s$", lines(output, OK)["Link"])
    assert output.count("Found 2 problems") == output.count("ok       Python") == 1


def test_a_rank_that_never_comes_is_not_waited_for():
    command = [*jobs.mpiexec(1), *DOCTOR, "--timeout", 0.5, ":", "-n", 1, "sleep", 1000]
    status, output = jobs.run(command, **QUICK)
    assert status
    assert "rank 0 has waited 1 s for the others" in lines(output, PROBLEM)["MPI"]


def test_a_rank_that_is_stuck_before_mpi_starts_ends_the_job():
    stuck = "import time, singa.doctor as d; d._end_after(0, 'MPI', 'stuck', ''); time.sleep(1000)"
    command = [*jobs.mpiexec(1), sys.executable, "-c", stuck, ":", "-n", 1, "sleep", 1000]
    status, output = jobs.run(command, **QUICK)
    assert status
    assert lines(output, PROBLEM) == {"MPI": "stuck"}


@worlds(2, transports=["shm"])
def test_a_wrong_sum_on_one_rank_is_a_problem_on_all(ranks):
    def flip(rank):
        talk = rank.optimizer().communicator
        sound = talk.synch

        def faulty(values):
            sound(values)
            values.data.write()[-1] += rank.index

        talk.synch = faulty
        return next(together.all_reduce(talk, use_gpus=False, launched=True))

    for finding in ranks(flip):
        assert finding.level == PROBLEM
        assert finding.text.endswith("the sum is wrong on rank 1")


def test_a_library_that_crashes_is_a_finding(tmp_path, monkeypatch):
    (tmp_path / "mpi4py.py").write_text("import os\nos.write(2, b'last words')\nos.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), os.pathsep)
    (finding,) = probes.apart(mpi.library, "MPI library", "the cure", jobs.DEADLINE)
    assert finding.level == PROBLEM
    assert re.fullmatch(r"the check crashed: Abort.*\nlast words", finding.text)


def test_the_chosen_onednn_is_loaded_or_is_a_problem(tmp_path, monkeypatch):
    if not cpu.has_dnnl():
        pytest.skip("there is no oneDNN for this platform")
    (copy := tmp_path / "copy.so").symlink_to(host.loaded("libdnnl"))
    (text := tmp_path / "text.so").write_text("no library")
    for path, level, said in (copy, OK, rf"3\.\d+\.\d+, {copy};"), (text, PROBLEM, "does not load"):
        monkeypatch.setenv("SINGA_ONEDNN", str(path))
        (finding,) = probes.apart(host.onednn, "oneDNN", "the cure", jobs.DEADLINE)
        assert (finding.level, bool(re.search(said, finding.text))) == (level, True), finding


def test_a_check_that_runs_out_of_time_is_a_finding():
    (finding,) = probes.apart(mpi.library, "MPI library", "the cure", 0.001)
    assert (finding.level, finding.text) == (PROBLEM, "the check did not end within 0.001 s")


def test_what_a_stuck_command_started_ends_with_it():
    status, output = probes.run(["sh", "-c", "sleep 1000 & echo $!; wait"], 2)
    assert status is None
    give_up = time.monotonic() + jobs.DEADLINE
    while not has_ended(int(output)):
        assert time.monotonic() < give_up
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("library", "launcher", "level", "text"),
    [
        ("MPICH Version: 5.0.2", "echo 'HYDRA build details:'", OK, "HYDRA"),
        ("Open MPI v4.1.4", "echo 'mpiexec (OpenRTE) 4.1.4'", OK, "OpenRTE"),
        ("MPICH Version: 5.0.2", "echo 'mpiexec (Open MPI) 5.0.11'", PROBLEM, "is Open MPI's, but"),
        ("Open MPI v5.0.11", "echo 'HYDRA build details:'", PROBLEM, "is MPICH's, but"),
        ("Open MPI v5.0.11", "echo 'no libpmix'; exit 127", PROBLEM, "fails: no libpmix"),
        ("Open MPI v5.0.11", None, WARNING, "no mpiexec on PATH"),
    ],
)
def test_the_launcher_must_belong_to_the_library(
    library, launcher, level, text, tmp_path, monkeypatch
):
    if launcher:
        script(tmp_path / "mpiexec", launcher)
    monkeypatch.setenv("PATH", str(tmp_path))
    first, *rest = mpi.launcher_on_path(ok("MPI library", f"{library}, /lib"), jobs.DEADLINE)
    assert first.level == level
    assert text in first.text
    assert ["`mpiexec python3` would start nothing" in f.text for f in rest] == [True] * bool(
        launcher
    )


@pytest.mark.parametrize(
    ("driver", "cause", "level", "fix"),
    [
        (12040, "CuPy is not installed; install", WARNING, ".[cuda12]"),
        (13000, "CuPy is not installed; install", WARNING, ".[cuda13]"),
        (11080, "CuPy is not installed; install", WARNING, "update the driver"),
        (12040, "CuPy does not load (libcudart.so.13)", PROBLEM, ".[cuda12]"),
        (12040, "cudaErrorInsufficientDriver: ...", PROBLEM, "pip uninstall CuPy"),
        (12040, "cudaErrorNoDevice: ...", WARNING, "CUDA_VISIBLE_DEVICES"),
        (12040, "cudaErrorSystemDriverMismatch: ...", PROBLEM, "nvidia-smi"),
    ],
)
def test_why_there_is_no_gpu(driver, cause, level, fix, monkeypatch):
    def count_gpus():
        raise DeviceError(cause)

    monkeypatch.setattr(gpus, "_driver_version", lambda: driver)
    monkeypatch.setattr(cuda, "count_gpus", count_gpus)
    *_, finding = gpus.check(0)
    assert finding.level == level
    assert fix in finding.fix


def test_builds_for_two_cudas_are_a_problem(tmp_path, monkeypatch):
    for name in "cupy_cuda12x", "cupy_cuda13x":
        (folder := tmp_path / f"{name}-14.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 14.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    finding = next(gpus.packages())
    assert finding.level == PROBLEM
    assert "pip uninstall cupy-cuda12x cupy-cuda13x" in finding.fix


def test_shared_memory_that_is_missing_or_small(tmp_path, monkeypatch):
    assert [each.level for each in host.shared_memory(tmp_path / "none")] == [WARNING]
    assert [each.level for each in host.shared_memory(tmp_path)] == [OK]
    small = shutil.disk_usage(tmp_path)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: small)
    assert [each.level for each in host.shared_memory(tmp_path)] == [PROBLEM]


@pytest.mark.parametrize(
    ("cores", "threads", "fix"),
    [([range(64)] * 2, 32, ""), ([range(64)] * 2, 64, "fewer ranks"), ([[0], [1]], 1, "--bind-to")],
)
def test_ranks_with_too_many_threads_or_too_few_cores(cores, threads, fix):
    ranks = [{"cores": each, "threads": threads, "all cores": 64} for each in cores]
    assert [fix in each.fix for each in together.crowding("node", ranks)] == [True] * bool(fix)


def test_a_timeline_below_a_file_is_a_problem(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SINGA_TIMELINE", str(tmp_path / "file" / "trace.json"))
    problems = [each.text for each in variables.check() if each.level == PROBLEM]
    assert ["not a file that can be written" in each for each in problems] == [True]
