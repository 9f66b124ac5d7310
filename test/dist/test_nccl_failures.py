"""No trouble in NCCL hangs a job. The simulator causes it; see its nccl.cpp."""

import re
import sys

import pytest
from gpu.simulation import environment, run_command
from support import jobs

JOB = """if True:
    import multiprocessing, os, signal, sys, time, singa
    from singa.errors import DistributedError

    def exchange():
        sgd.all_reduce(x)
        sgd.wait()  # On the GPU: the host goes on.

    def read():
        try:
            return singa.tensor.to_numpy(x)
        except DistributedError as error:
            os.write(1, f"rank {rank} caught: {error}\\n".encode())

    def main(holder=None, *place):
        global sgd, rank, x
        sgd = singa.opt.DistOpt(None, holder, *place)
        rank = sgd.global_rank
        x = singa.tensor.ones((1,), singa.device.create_cuda_gpu_on(rank))
        exchange()
        assert read() == 2
        sgd.communicator.job.group.gather("the trouble begins")
        os.environ["SINGA_TIMEOUT"] = sys.argv[2]
        exec(sys.argv[1])

    if "PMI_RANK" in os.environ or "PMIX_RANK" in os.environ:
        main()
    else:
        holder, fork = singa.singa_wrap.NcclIdHolder(), multiprocessing.get_context("fork")
        ranks = [fork.Process(target=main, args=(holder, index, 2)) for index in range(2)]
        for step in fork.Process.start, fork.Process.join:  # So the parent ends neither of them.
            for each in ranks:
                step(each)
"""

RESET, SILENT = (f"os.environ['SIMULATOR_LINK'] = {how!r}; " for how in ("reset", "silent"))
BLOCK = "time.sleep(1000)"  # As the driver does in cudaFree, behind a kernel that never ends.
NEVER, SOON = 1000, 2
# The watchdog read SINGA_TIMEOUT at the start. From now on it tolerates 3 s of silence.
IMPATIENT = "vars(sgd.communicator.job._watchdog).update(_patience=12, _period=1); "
TRAIN = """if True:
    singa.autograd.training = x.stores_grad = True
    step = lambda: sgd(singa.autograd.reduce_sum(x, keepdims=1))
    report = lambda: os.write(1, f"<{sgd.opt.half_applied}>".encode())
    step(); read(); report(); sgd.communicator.job.group.gather("the trouble begins")
"""


def hang_in(function):
    return f"os.environ['SIMULATOR_HANG_IN'] = {function!r}; "


CASES = {  # What the ranks do after one good exchange, and SINGA_TIMEOUT.
    "reset, reading": (RESET + "exchange(); read()", NEVER),
    "reset, blocked": (RESET + "exchange();" + BLOCK, NEVER),
    "silent, reading": (SILENT + "exchange(); read()", SOON),
    "silent, blocked": (SILENT + "exchange();" + BLOCK, SOON),
    "silent, strict": (
        SILENT + "import warnings; warnings.simplefilter('error'); exchange();" + BLOCK,
        SOON,
    ),
    "silent, noticed": (
        SILENT + "exchange(); sgd.communicator.job.group.abandon('noticed');" + BLOCK,
        SOON,
    ),
    "reset, training": (TRAIN + RESET + "step(); read(); report()", NEVER),
    "ncclAllReduce": (hang_in("ncclAllReduce") + "exchange()", SOON),
    "ncclCommAbort": (hang_in("ncclCommAbort") + RESET + "exchange(); read()", NEVER),
    "ncclCommDestroy": (hang_in("ncclCommDestroy"), SOON),
    "late": (IMPATIENT + "time.sleep(4 * rank)", SOON),
    "late, mpiexec": (IMPATIENT + "time.sleep(4 * rank)", SOON),
    "late and raises": ("time.sleep(rank); 1 / (1 - rank)", NEVER),
    "late and killed": ("time.sleep(rank); rank and os.kill(os.getpid(), signal.SIGKILL)", NEVER),
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """A case's status, its output, and how its communicators ended."""

    folders = {case: tmp_path_factory.mktemp("nccl") for case in CASES}
    variables = {case: environment(each) for case, each in folders.items()}

    def run(case):
        launcher = jobs.mpiexec(2) if "mpiexec" in case else []
        command = [*launcher, sys.executable, "-c", JOB, *CASES[case]]
        status, output = jobs.run(command, **variables[case])
        return status, output, sorted(each.name for each in folders[case].glob("nccl-*/*.*"))

    with jobs.side_by_side(run, [(case,) for case in CASES]) as result:
        yield result


NETWORK_ERROR = "remote process exited or there was a network error"
OVERDUE = "in an exchange over NCCL"


@pytest.mark.parametrize(
    ("case", "message"), [("reset, reading", NETWORK_ERROR), ("silent, reading", OVERDUE)]
)
def test_a_broken_link_is_an_error_where_the_program_waits(outcome, case, message):
    _, output, endings = outcome(case)
    caught = [line for line in output.splitlines() if " caught: " in line]
    assert [message in line for line in caught] == [True, True], output
    assert endings == ["0.aborted", "1.aborted"]


def test_a_step_whose_exchange_is_aborted_counts_as_half_applied(outcome):
    _, output, _ = outcome("reset, training")
    assert re.findall(r"<(\w+)>", output) == ["False", "False", "True", "True"], output


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("reset, blocked", NETWORK_ERROR),
        ("silent, blocked", OVERDUE),
        ("silent, strict", OVERDUE),
        ("silent, noticed", "noticed"),
        ("ncclAllReduce", "in all_reduce of float32"),
        ("ncclCommAbort", NETWORK_ERROR),
        ("ncclCommDestroy", "in closing NCCL"),
    ],
)
def test_the_watchdog_ends_ranks_that_are_blocked(outcome, case, message):
    status, output, _ = outcome(case)
    ended = [line for line in output.splitlines() if "singa: ending rank" in line]
    assert (status, [message in line for line in ended]) == (1, [True, True]), output


@pytest.mark.parametrize("case", ["late", "late, mpiexec"])
def test_ranks_destroy_the_communicator_together_however_late_one_is(outcome, case):
    assert outcome(case) == (0, "", ["0.destroyed", "1.destroyed"])


@pytest.mark.parametrize(
    ("case", "endings"),
    [("late and raises", ["0.aborted", "1.aborted"]), ("late and killed", ["0.aborted"])],
)
def test_a_rank_aborts_the_communicator_if_a_farewell_is_missing(outcome, case, endings):
    status, output, found = outcome(case)
    assert (status != 0, "ending rank" in output, found) == (True, False, endings), output


def test_the_simulator_refuses_a_call_that_holds_the_gil(tmp_path):
    """So every test on it checks that."""
    code = """if True:
        import ctypes
        for load in ctypes.CDLL, ctypes.PyDLL:
            last_error = load("libcuda.so.1").ncclGetLastError
            last_error.restype = ctypes.c_char_p
            print(last_error(None))
    """
    released, held = run_command(tmp_path, sys.executable, "-c", code).splitlines()
    assert (released, "ncclGetLastError was called with the GIL" in held) == ("b''", True)
