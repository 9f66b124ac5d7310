"""Jobs start in every way, and end when a rank goes wrong."""

import re
import sys
from pathlib import Path

import pytest
from support import jobs

from singa import opt, singa_wrap
from singa.errors import ArgumentError


def scenario(start, *trouble, **variables):
    launcher = jobs.mpiexec(3) if start == "mpiexec" else []
    script = Path(__file__).with_name("scenario.py")
    return jobs.run([*launcher, sys.executable, script, start, *trouble], **variables)


def python(code, *launcher, **variables):
    return jobs.run([*launcher, sys.executable, "-c", code], **variables)


@pytest.mark.parametrize("start", ["mpiexec", "fork", "spawn", "forkserver"])
def test_start(start):
    status, output = scenario(start, "dawdle", "end")
    ranks, biases = zip(*re.findall(r"rank (\d) has (.*)", output), strict=True)
    assert (status, sorted(ranks), len(set(biases))) == (0, ["0", "1", "2"], 1), output
    assert len(output.splitlines()) == 3, output


@pytest.mark.parametrize(
    ("start", "transport"), [("mpiexec", "shm"), ("mpiexec", "mpi"), ("fork", "shm")]
)
@pytest.mark.parametrize("when", ["start", "between", "backward", "end"])
def test_an_exception_ends_the_job_with_its_traceback(start, transport, when):
    status, output = scenario(start, "raise", when, SINGA_TRANSPORT=transport)
    assert status != 0, output
    assert re.search(r"Traceback.*in fail.*ZeroDivisionError: the mishap", output, re.DOTALL)


@pytest.mark.parametrize("start", ["spawn", "forkserver"])
def test_a_parent_that_never_joins_fails_with_its_child(start):
    status, output = scenario(start, "raise", "between")
    assert status == 1, output
    assert "ZeroDivisionError: the mishap" in output


@pytest.mark.parametrize("start", ["mpiexec", "fork"])
@pytest.mark.parametrize("mishap", ["exit0", "exit1", "kill"])
@pytest.mark.parametrize("when", ["start", "between", "backward"])
def test_a_rank_that_leaves_early_ends_the_job(start, mishap, when):
    status, output = scenario(start, mishap, when)
    assert status != 0, output
    if (start, mishap) != ("mpiexec", "kill"):  # That is mpiexec's to report.
        assert re.search(r"rank 1 (exited|was killed|raised SystemExit)|process \d+ ended", output)


@pytest.mark.parametrize("late", [0, 1])
def test_an_exit_before_mpi_is_noticed_whoever_comes_first(late):
    code = f"""if True:
        import os, time, singa
        rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
        time.sleep(1.5 * (rank == {late}))
        if rank == 0:
            singa.opt.DistOpt()
    """
    status, output = python(code, *jobs.mpiexec(2))
    assert status != 0
    assert "rank 1" in output


def test_ranks_that_never_use_mpi_may_end_one_by_one():
    code = """if True:
        import os, time, singa
        time.sleep(int(os.environ.get("PMI_RANK", 0)))
        os.write(1, b"done ")
    """
    assert python(code, *jobs.mpiexec(2)) == (0, "done done ")


def test_a_wrapper_may_run_other_programs_before_the_rank():
    both = '"$0" -c "import singa" && "$0" -c "import singa; singa.opt.DistOpt()"'
    assert jobs.run([*jobs.mpiexec(2), "sh", "-c", both, sys.executable]) == (0, "")


@pytest.mark.parametrize("start", ["mpiexec", "fork"])
def test_a_stalled_rank_is_named_in_a_warning_and_then_an_error(start):
    status, output = scenario(start, "stall", "between", SINGA_TIMEOUT="4")
    assert status != 0, output
    waited = r"rank [02] has waited [\d.]+ s for rank 1 in backward_and_update"
    assert re.search(f"RuntimeWarning: {waited}.*DistributedError: {waited}", output, re.DOTALL)


def test_without_a_launcher_there_is_one_rank_and_no_mpi():
    code = "import sys, singa; print(singa.opt.DistOpt().world_size, 'mpi4py.MPI' in sys.modules)"
    assert python(code) == (0, "1 False\n")


def test_a_launcher_of_another_mpi_is_noticed():
    status, output = python("import singa; singa.opt.DistOpt()", SLURM_STEP_NUM_TASKS="4")
    assert status != 0
    assert "the launcher started 4 ranks but MPI sees 1" in output


def test_communicator_by_itself():
    code = """if True:
        import os, singa
        talk, t = singa.singa_wrap.Communicator(), singa.tensor.ones((1,))
        talk.synch(t.data)
        os.write(1, f"{singa.tensor.to_numpy(t)}".encode())
    """
    assert python(code, *jobs.mpiexec(2)) == (0, "[2.][2.]")


@pytest.mark.parametrize(
    ("places", "message"),
    [("(0, 2), (1, 3)", "was given a world of"), ("(0, 2), (0, 2)", "given to two processes")],
)
def test_impossible_places_end_the_job(places, message):
    code = f"""if True:
        import multiprocessing, singa
        holder, fork = singa.singa_wrap.NcclIdHolder(), multiprocessing.get_context("fork")
        for place in {places}:
            fork.Process(target=singa.opt.DistOpt, args=(None, holder, *place)).start()
    """
    status, output = python(code)
    assert status != 0
    assert message in output


@pytest.mark.parametrize("place", [(2, 2), (-1, 2), (0, None)])
def test_a_rank_outside_the_world_is_refused(place):
    with pytest.raises(ArgumentError, match="local_rank must be"):
        opt.DistOpt(opt.SGD(), singa_wrap.NcclIdHolder(), *place)


def test_several_ranks_need_a_way_to_meet():
    with pytest.raises(ArgumentError, match="needs an nccl_id, or mpiexec"):
        opt.DistOpt(opt.SGD(), local_rank=0, world_size=2)
