"""Jobs under a real Slurm, which by default lets a step go on when one of its tasks has ended."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import jobs, slurm

from singa.datasets.mnist import SAMPLE_FOLDER

SRUN = "srun", "--nodes=2", "--ntasks=3", "--mpi=pmi2"  # Rank 2 has the second node to itself.
FAILING = """if True:
    import os, signal, singa
    def fail(now):
        if (now, os.environ["SLURM_PROCID"]) == ({when!r}, "{rank}"):
            {how}
    fail("before")
    sgd = singa.opt.DistOpt()
    sgd.all_reduce(singa.tensor.ones((1,)))
    sgd.wait()
    fail("after")
    sgd.all_reduce(singa.tensor.ones((1,)))
    sgd.wait()
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
FAILURES = {
    ("before", 0, "exit()"): "has lost 1 of its 3 tasks",
    ("before", 2, "1 / 0"): "has lost all the tasks of a node",
    ("after", 1, KILL): "has lost 1 of its 3 tasks",
    ("after", 2, KILL): "has lost all the tasks of a node",
    ("after", 1, "1 / 0"): "rank 1 raised ZeroDivisionError",
}


@pytest.fixture(scope="module")
def cluster():
    jobs.require_mpich("Slurm's pmi2 starts MPICH")
    with slurm.cluster() as inside:
        yield inside


@pytest.fixture(scope="module")
def outcome(cluster):
    def run(when, rank, how):
        code = FAILING.format(when=when, rank=rank, how=how)
        return jobs.python(code, *cluster, *SRUN, SINGA_TIMEOUT="60")

    with jobs.side_by_side(run, FAILURES) as results:
        yield results


@pytest.mark.parametrize("case", FAILURES, ids=str)
def test_a_failure_ends_the_step_before_the_timeout(outcome, case):
    status, output = outcome(*case)
    assert status != 0
    assert FAILURES[case] in output
    assert not re.search("ending a rank that has waited|raise SINGA_TIMEOUT|not responded", output)


def test_mnist_trains_as_under_mpiexec_although_a_rank_is_late(cluster):
    example = jobs.TESTS.parent / "examples/autograd/mnist_dist.py"
    command = sys.executable, example, "--epochs=1", "--steps=3", "--data", SAMPLE_FOLDER
    late = "sh", "-c", '[ "$SLURM_PROCID" != 2 ] || sleep 4; exec "$@"', "sh"
    losses = []
    for launcher in [*cluster, *SRUN, *late], jobs.mpiexec(3):
        status, output = jobs.run([*launcher, *command], SINGA_DEVICE="cpu", OMP_NUM_THREADS="1")
        assert status == 0, output
        losses.append(re.search("Training loss = .*", output)[0])
    assert losses[0] == losses[1]


def test_tasks_that_mpi_does_not_connect_are_refused(cluster):
    srun = "srun", "--ntasks=2", "--mpi=none"
    status, output = jobs.python("import singa; singa.opt.DistOpt()", *cluster, *srun)
    assert status != 0
    assert "the launcher started 2 ranks but MPI sees 1" in output


def test_the_manuals_batch_script_goes_on_by_itself_with_the_same_bits(cluster, tmp_path):
    manual, here = (jobs.TESTS.parent / "docs/checkpoints.md").read_text(), Path(__file__).parent
    text = re.search("#!/bin/bash[^`]*", manual)[0].replace("per-node=4", "per-node=1")
    (script := tmp_path / "script").write_text(text.replace("--exclusive", ""))  # Side by side.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {"PATH": path, "SINGA_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}
    mishaps = "scontrol requeue", "scancel --signal=TERM", "kill"
    for mishap in mishaps:
        (folder := tmp_path / mishap).mkdir()
        (folder / "train.py").symlink_to(here / "requeued_job.py")
        options = "--job-name=requeued", "--nodes=2", f"--chdir={folder}", "--output=log"
        status, output = jobs.run(
            [*cluster, "sbatch", *options, script], MISHAP=mishap, **variables
        )
        assert status == 0, output
    alone = *jobs.mpiexec(2), sys.executable, here / "preempted_job.py", tmp_path, 1, 0
    assert jobs.run(alone, **variables)[0] == 0
    slurm.finish(cluster, "requeued")
    expected = np.load(tmp_path / "0.npz")
    for mishap in mishaps:
        log = (tmp_path / mishap / "log").read_text()
        attempts = re.findall(r"<a step of attempt (\d+)>", log)
        assert 0 < len(attempts) - attempts.count("0") < 50, log  # Of the epoch's 50 steps.
        assert mishap == "kill" or len(attempts) == 50, log
        result = np.load(tmp_path / mishap / "1.npz")
        for name in expected:
            assert result[name].tobytes() == expected[name].tobytes(), (mishap, name)
