"""A process that a rank starts is no rank, and cannot harm the job."""

import multiprocessing
import os
import subprocess
import sys
import time

import pytest
from support import jobs
from support.ranks import worlds

from singa import opt, tensor
from singa.errors import DistributedError

FORKS = """if True:
    import os, sys, warnings, singa
    warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside threads.
    sgd, t, statuses = singa.opt.DistOpt(), singa.tensor.ones((1,)), []
    for ending in "sys.exit(0)", "raise SystemExit(3)", "1 / 0":
        sgd.all_reduce(t)
        if sgd.global_rank == 0:
            if not os.fork():
                exec(ending)
            statuses.append(os.waitstatus_to_exitcode(os.wait()[1]))
    sgd.all_reduce(t)
    os.write(1, f"<{float(t):g} {statuses}>".encode())
"""


@pytest.mark.parametrize("transport", ["shm", "mpi"])
def test_a_forked_child_may_end_as_any_program_does(transport):
    status, output = jobs.python(FORKS, *jobs.mpiexec(2), SINGA_TRANSPORT=transport)
    assert (status, "singa:" in output) == (0, False), output
    assert "<16 [0, 3, 1]>" in output
    assert "<16 []>" in output


def test_a_forked_child_does_not_finalize_the_mpi_that_the_program_has_started():
    status, output = jobs.python(f"from mpi4py import MPI\n{FORKS}", *jobs.mpiexec(2))
    assert (status, output.count("End it with os._exit")) == (0, 3), output
    assert "<16 [1, 1, 1]>" in output


def in_forked_child(function):
    """What it returns there, or the text of its DistributedError."""
    fork = multiprocessing.get_context("fork")
    answers = fork.SimpleQueue()

    def answer():
        try:
            answers.put(function())
        except DistributedError as error:
            answers.put(str(error))

    (child := fork.Process(target=answer)).start()
    child.join(jobs.DEADLINE / 2)
    child.kill()
    assert not answers.empty()
    return answers.get()


@worlds(2, transports=["shm", "mpi"])
def test_a_forked_child_cannot_stand_in_for_its_rank(ranks, tmp_path):
    def fork(rank):
        sgd, t, refusals = rank.optimizer(), rank.tensor([1.0]), []
        sgd.communicator.transport_name(rank.device)
        if rank.index == 0:
            sgd.all_reduce(t)  # It is unfinished, since the other rank has not come.
            attempts = lambda: float(t), lambda: sgd.all_reduce(tensor.ones((1,))), rank.optimizer
            refusals = [in_forked_child(each) for each in attempts]
            os.mkdir(tmp_path / "forked")
        else:
            while not (tmp_path / "forked").exists():
                time.sleep(0.02)
            sgd.all_reduce(t)
        return float(t), ["DistOpt" in each for each in refusals]

    assert ranks(fork) == [(2, [True] * 3), (2, [])]


@worlds(2, transports=["mpi"])
def test_a_program_that_a_rank_runs_is_no_rank_unless_mpiexec_makes_it_one(ranks):
    command = sys.executable, "-c", "import singa; print(singa.opt.DistOpt().world_size)"
    launcher = jobs.mpiexec(2)
    jobs.require_mpich("Open MPI refuses to be nested")

    def run(rank):
        words = [*launcher, *command] if rank.index else command
        ended = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return ended.stdout.replace("\n", ""), ended.stderr

    (_, refusal), nested = ranks(run)
    assert "is no rank, but a child of one" in refusal
    assert "ending the job" not in refusal
    assert nested == ("22", "")


@worlds(1, transports=["shm", "mpi"])
def test_a_child_of_a_world_of_one_may_be_a_world_of_its_own(ranks):
    assert ranks(lambda rank: in_forked_child(lambda: opt.DistOpt().world_size)) == [1]
