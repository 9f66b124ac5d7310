"""Jobs start in every way, and end when a rank goes wrong."""

import os
import re
import signal
import socket
import stat
import sys
import time
from pathlib import Path

import pytest
from support import jobs
from support.jobs import python

from singa import opt, singa_wrap
from singa.dist.control.processes import has_ended
from singa.errors import ArgumentError

EARLY_EXITS = "under Open MPI, an exit before MPI has started shows only at SINGA_TIMEOUT"


def command(start, *trouble):
    launcher = jobs.mpiexec(3) if start == "mpiexec" else []
    return [*launcher, sys.executable, Path(__file__).with_name("scenario.py"), start, *trouble]


def scenario(start, *trouble, **variables):
    return jobs.run(command(start, *trouble), **variables)


def failure(start, *trouble, deadline=10, **variables):
    """The output of a job that must have failed and ended by the deadline after its mishap."""
    status, output = scenario(start, *trouble, **variables)
    assert status != 0, output
    assert time.time() - float(re.search(r"mishap at ([\d.]+)", output)[1]) < deadline, output
    return output


@pytest.mark.parametrize("start", ["mpiexec", "fork", "spawn", "forkserver"])
def test_start(start):
    """One rank is late for a step, and leaves late."""
    status, output = scenario(start, "dawdle", "between")
    ranks, biases = zip(*re.findall(r"rank (\d) has (.*)", output), strict=True)
    assert (status, sorted(ranks), len(set(biases))) == (0, ["0", "1", "2"], 1), output
    assert len(output.splitlines()) == 8, output


@pytest.mark.parametrize(
    ("start", "transport", "when"),
    [
        *[(start, "shm", when) for start in ("mpiexec", "fork") for when in ("start", "backward")],
        ("fork", "shm", "end"),
        ("mpiexec", "mpi", "backward"),
        ("mpiexec", "mpi", "end"),
    ],
)
def test_an_exception_ends_the_job_with_its_traceback(start, transport, when):
    output = failure(start, "raise", when, SINGA_TRANSPORT=transport)
    assert re.search(r"rank 1\b", output) or when == "end", output
    assert re.search(r"Traceback.*in fail.*ZeroDivisionError: the mishap", output, re.DOTALL)


@pytest.mark.parametrize("start", ["spawn", "forkserver"])
def test_a_parent_that_never_joins_fails_with_its_child(start):
    status, output = scenario(start, "raise", "between")
    assert status == 1, output
    assert "ZeroDivisionError: the mishap" in output


@pytest.mark.parametrize("start", ["mpiexec", "fork"])
@pytest.mark.parametrize(
    ("mishap", "when"),
    [
        ("exit0", "start"),
        ("kill", "start"),
        ("exit0", "backward"),
        ("exit1", "backward"),
        ("kill", "backward"),
    ],
)
def test_a_rank_that_leaves_early_ends_the_job(start, mishap, when):
    if (start, when) == ("mpiexec", "start"):
        jobs.require_mpich(EARLY_EXITS)
    output = failure(start, mishap, when)
    if (start, mishap) != ("mpiexec", "kill"):  # That is mpiexec's to report.
        assert re.search(
            r"rank 1 (exited|was killed|raised SystemExit)|waiting for rank 1", output
        ), output


@pytest.mark.parametrize("status", [0, 3])
def test_children_that_have_the_holder_in_a_global_are_supervised_too(status):
    code = f"""if True:
        import multiprocessing, sys, time, singa
        holder = singa.singa_wrap.NcclIdHolder()

        def rank(index):
            singa.opt.DistOpt(None, holder, index, 2)
            time.sleep(0.5)
            sys.exit({status} * index)

        for index in range(2):
            multiprocessing.get_context("fork").Process(target=rank, args=(index,)).start()
    """
    found, output = python(code)
    assert (found, "Traceback" in output) == (status, False), output


@pytest.mark.parametrize("late", [0, 1])
def test_an_exit_before_mpi_is_noticed_whoever_comes_first(late):
    jobs.require_mpich(EARLY_EXITS)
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


@pytest.mark.parametrize("missing", [0, 1])
def test_ranks_may_exit_while_a_vote_travels_unless_one_has_cast_none(tmp_path, missing):
    """Rank 1's last vote is late, and differs. The Checkpointer is never closed."""
    code = f"""if True:
        import signal, time
        from singa import checkpoint, dist, layer, opt
        sgd = opt.DistOpt(opt.SGD(0.1), strategy=dist.DiLoCo(delay=1))
        saver = checkpoint.Checkpointer({str(tmp_path / "job")!r}, layer.ReLU(), sgd)
        if dist.rank() == 1:
            time.sleep(0.3)
            signal.raise_signal(signal.SIGUSR1)
        if dist.rank() == 0 or not {missing}:
            saver.step()
    """
    status, output = python(code, *jobs.mpiexec(2), SINGA_TRANSPORT="mpi")
    if missing:
        assert status != 0, output
        assert "rank 1 exited while rank 0 was waiting in Checkpointer.step" in output
    else:
        assert (status, output) == (0, "")


STALLS = [
    ("mpiexec", "shm", "stall", "between"),
    ("mpiexec", "mpi", "stop", "exchange"),
    ("fork", "shm", "stop", "exchange"),
    ("fork", "shm", "stall", "start"),
]
BUSY = [("fork", "shm", mishap, "busy") for mishap in ("raise", "kill")]


@pytest.fixture(scope="module")
def slow_failure():
    def run(start, transport, mishap, when):
        if when == "busy":
            return failure(start, mishap, when)
        variables = {"SINGA_TIMEOUT": "4", "SINGA_TRANSPORT": transport}
        return failure(start, mishap, when, deadline=4 + 10, **variables)

    with jobs.side_by_side(run, BUSY + STALLS) as result:
        yield result


@pytest.mark.parametrize("case", BUSY, ids="-".join)
def test_ranks_that_are_busy_elsewhere_are_ended_too(slow_failure, case):
    output = slow_failure(*case)
    assert re.search(r"ending rank 0: rank 1 (raised|exited with status 1|was killed)", output)


@pytest.mark.parametrize("case", STALLS, ids="-".join)
def test_a_stalled_rank_is_named_in_a_warning_and_then_an_error(slow_failure, case):
    output, when = slow_failure(*case), case[-1]
    waited = r"rank [02] has waited [\d.]+ s for rank 1 in "
    error = f"DistributedError: ({waited}|rank 1 has not responded)"
    assert re.search(f"RuntimeWarning: {waited}.*{error}", output, re.DOTALL), output
    assert when == "start" or f"rank 1 on {socket.gethostname()}, at step" in output.replace(
        "ranks 0, 1, 2 on", "rank 1 on"
    )


def test_a_rank_that_never_starts_mpi_ends_the_wait_for_it():
    output = failure("mpiexec", "stall", "start", deadline=3 + 10, SINGA_TIMEOUT="3")
    assert re.search("warning: a rank has waited 0.3 s for MPI.*has waited 3 s", output, re.DOTALL)


def test_a_rank_may_outlast_the_others_by_more_than_the_timeout():
    code = """if True:
        import time, singa
        from mpi4py import MPI
        time.sleep(4 * singa.opt.DistOpt().global_rank)
    """
    status, output = python(code, *jobs.mpiexec(2), SINGA_TIMEOUT="2")
    assert status == 0, output


@pytest.mark.parametrize("start", ["mpiexec", "fork"])
def test_a_failed_collective_that_nobody_waits_for_fails_the_job(start):
    code = """if True:
        import multiprocessing, singa

        def main(*place):
            sgd = singa.opt.DistOpt(None, *place)
            sgd.all_reduce(singa.tensor.ones((1 + sgd.global_rank,)))
            print("the end")
    """
    forking = """
        holder, context = singa.singa_wrap.NcclIdHolder(), multiprocessing.get_context("fork")
        for rank in range(2):
            context.Process(target=main, args=(holder, rank, 2)).start()
    """
    if start == "fork":
        status, output = python(code + forking)
    else:
        status, output = python(code + "\n        main()", *jobs.mpiexec(2))
    assert status != 0, output
    assert output.count("the end") == output.count("that failed: the ranks disagree") == 2, output


def test_a_program_may_finalize_mpi_itself():
    code = """if True:
        import time, singa
        from mpi4py import MPI
        singa.opt.DistOpt().all_reduce(singa.tensor.ones((1,)))
        MPI.Finalize()
        time.sleep(0.6)
    """
    assert python(code, *jobs.mpiexec(2), SINGA_TRANSPORT="mpi") == (0, "")


@pytest.mark.parametrize("start", ["mpiexec", "fork"])
@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_nothing_is_left_when_the_launcher_is_stopped_during_a_collective(start, how):
    process, pids = jobs.start(command(start, "stall", "exchange")), []
    try:
        for line in process.stdout:
            pids += map(int, re.findall(r"pid (\d+)", line))
            if "mishap" in line:
                break
        shared = re.findall(r"/dev/shm/\S+", Path(f"/proc/{pids[0]}/maps").read_text())
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if how == "SIGINT" else os.kill)(process.pid, getattr(signal, how))
        give_up = time.monotonic() + 5
        while not all(map(has_ended, [process.pid, *pids])) and time.monotonic() < give_up:
            time.sleep(0.1)
        assert [has_ended(pid) for pid in (process.pid, *pids)] == [True] * 4
        assert any("singa-" in path for path in shared)
        assert not any(map(os.path.exists, shared))
    finally:
        jobs.stop(process)


def test_without_an_mpi_library_the_error_says_how_to_get_one(tmp_path):
    absent = str(tmp_path / "libmpi.so")
    status, output = python("import singa; singa.opt.DistOpt()", PMI_SIZE="2", MPI4PY_LIBMPI=absent)
    assert status != 0
    assert "install singa's `mpi` extra" in output


def test_strangers_at_the_rendezvous_are_ignored():
    code = """if True:
        import multiprocessing, os, pickle, socket, time, singa

        def rank(holder, index):
            singa.opt.DistOpt(None, holder, index, 2).all_reduce(t := singa.tensor.ones((1,)))
            os.write(1, f"{float(t)} ".encode())

        holder, fork = singa.singa_wrap.NcclIdHolder(), multiprocessing.get_context("fork")
        fork.Process(target=rank, args=(holder, 0)).start()
        strangers = []
        place = (1).to_bytes(8, "little") + (2).to_bytes(8, "little")
        for greeting in b"", b"x", bytes(16) + place:
            while (line := socket.socket(socket.AF_UNIX)).connect_ex(f"{holder.folder}/rank-0"):
                time.sleep(0.01)
            line.send(greeting)
            strangers.append(line)
        assert strangers[-1].recv(99) == b""
        fork.Process(target=rank, args=(holder, 1)).start()
    """
    assert python(code) == (0, "2.0 2.0 ")
    assert stat.S_IMODE(singa_wrap.NcclIdHolder().folder.stat().st_mode) == 0o700


def test_two_jobs_at_once_with_random_delays_end_bit_identical():
    code = """if True:
        import hashlib, multiprocessing, os, random, time, singa
        from support.resumable import MODES, fresh, train

        def rank(holder, index):
            singa.autograd.training, host = True, singa.device.create_cpu_device()
            sgd = singa.opt.DistOpt(singa.opt.SGD(0.1, 0.9), holder, index, 3)
            model, chance = fresh(host, 0, index), random.SystemRandom()
            wire = sgd.communicator.job.transport(host).wire
            wire.sum = lambda *a, run=wire.sum: (time.sleep(chance.random() / 200), run(*a))
            for mode in [*MODES] * 3:
                time.sleep(chance.random() / 50)
                result = train(model, sgd, host, 1, mode)
            os.write(1, f"{index}:{hashlib.sha256(result).hexdigest()}\\n".encode())

        fork = multiprocessing.get_context("fork")
        for holder in singa.singa_wrap.NcclIdHolder(), singa.singa_wrap.NcclIdHolder():
            for index in range(3):
                fork.Process(target=rank, args=(holder, index)).start()
    """
    status, output = python(code)
    assert (status, len(output.split()), len(set(output.split()))) == (0, 6, 3), output


def test_without_a_launcher_there_is_one_rank_and_no_mpi():
    code = "import sys, singa; print(singa.opt.DistOpt().world_size, 'mpi4py.MPI' in sys.modules)"
    assert python(code) == (0, "1 False\n")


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


def test_long_messages_may_cross(tmp_path):
    code = f"""if True:
        import multiprocessing, singa

        def rank(holder, index):
            sgd, model = singa.opt.DistOpt(None, holder, index, 2), singa.layer.Linear(2, 2)
            singa.checkpoint.save({str(tmp_path / "saved")!r}, model, sgd, log="x" * 4_000_000)

        holder, fork = singa.singa_wrap.NcclIdHolder(), multiprocessing.get_context("fork")
        for index in range(2):
            fork.Process(target=rank, args=(holder, index)).start()
    """
    status, output = python(code, SINGA_TIMEOUT="10")
    assert status == 0, output


@pytest.mark.parametrize("trouble", ["stop", "hold the GIL", "stop and raise", "stop at start"])
def test_a_parent_that_joins_its_ranks_does_not_wait_for_a_stopped_one(trouble):
    code = f"""if True:
        import ctypes, multiprocessing, os, signal, time, singa

        def rank(holder, index):
            if index == 0 and {trouble == "stop at start"}:
                os.kill(os.getpid(), signal.SIGSTOP)
            sgd = singa.opt.DistOpt(None, holder, index, 2)
            if index == 0 and {trouble == "hold the GIL"}:
                ctypes.PyDLL(None).sleep(1000)
            if index == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            elif {trouble == "stop and raise"}:
                time.sleep(0.5)
                1 / 0
            sgd.all_reduce(singa.tensor.ones((1,)))
            sgd.wait()

        holder, fork = singa.singa_wrap.NcclIdHolder(), multiprocessing.get_context("fork")
        ranks = [fork.Process(target=rank, args=(holder, index)) for index in range(2)]
        for step in fork.Process.start, fork.Process.join:
            for each in ranks:
                step(each)
        print("ended with", [each.exitcode for each in ranks])
    """
    _, output = python(code, SINGA_TIMEOUT="60" if "raise" in trouble else "2")
    first = -signal.SIGKILL if trouble in ("stop", "hold the GIL") else 1  # Or it was only woken.
    assert f"ended with [{first:d}, 1]" in output, output


def test_a_failed_job_leaves_no_shared_memory_of_mpis_own():
    """Even if it is the program that has started MPI."""
    code = """if True:
        import singa
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 0:
            print(open("/proc/self/maps").read(), flush=True)
            1 / 0
        MPI.COMM_WORLD.Barrier()
    """
    jobs.require_mpich("only MPICH is known to leave a file")
    status, output = python(code, *jobs.mpiexec(2))
    mapped = re.findall(r"/dev/shm/\S+", output)
    assert (status != 0, bool(mapped), list(filter(os.path.exists, mapped))) == (True, True, [])


def test_nor_does_one_that_fails_while_the_others_start_mpi():
    code = """if True:
        import os, pathlib, time, singa
        if os.environ["PMI_RANK"] == "0":
            singa.opt.DistOpt()
        parent, maps = os.getppid(), ""
        while "mpich_shm" not in maps:
            time.sleep(0.05)
            ranks = pathlib.Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
            maps = "".join(pathlib.Path(f"/proc/{each}/maps").read_text() for each in ranks)
        print(maps, flush=True)
        1 / 0
    """
    jobs.require_mpich("only MPICH is known to leave a file")
    status, output = python(code, *jobs.mpiexec(2))
    mapped = re.findall(r"/dev/shm/mpich_shm\S+", output)
    assert (status != 0, bool(mapped), list(filter(os.path.exists, mapped))) == (True, True, [])


def test_a_job_that_was_suspended_as_a_whole_goes_on():
    process = jobs.start(command("fork", "dawdle", "between"), SINGA_TIMEOUT="4")
    try:
        next(line for line in process.stdout if "mishap" in line)
        time.sleep(0.3)
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(4.5)
        os.killpg(process.pid, signal.SIGCONT)
        output = process.communicate(timeout=jobs.DEADLINE)[0]
    finally:
        jobs.stop(process)
    assert process.returncode == 0, output


def test_an_exception_that_the_parent_once_showed_is_not_a_ranks():
    code = """if True:
        import code, multiprocessing, time, singa

        def rank(holder, index):
            sgd = singa.opt.DistOpt(None, holder, index, 2)
            time.sleep(index)
            assert not sgd.communicator.job.group.failure

        code.InteractiveInterpreter().runsource("1 / 0")  # As in an earlier cell of a notebook.
        holder, fork = singa.singa_wrap.NcclIdHolder(), multiprocessing.get_context("fork")
        for index in range(2):
            fork.Process(target=rank, args=(holder, index)).start()
    """
    status, output = python(code)
    assert status == 0, output


def test_a_failed_job_does_not_end_another_of_the_same_parent():
    code = """if True:
        import multiprocessing, os, time, singa

        def rank(holder, seconds):
            singa.opt.DistOpt(None, holder, 0, 1)
            time.sleep(seconds)
            os.write(1, b"finished")

        for seconds in -1, 4:
            arguments = singa.singa_wrap.NcclIdHolder(), seconds
            multiprocessing.get_context("fork").Process(target=rank, args=arguments).start()
    """
    status, output = python(code)
    assert (status, "finished" in output) == (1, True), output


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_an_exit_hook_learns_of_a_childs_exception_on_any_python(tmp_path, start):
    (script := tmp_path / "script.py").write_text(f"""if True:
        import multiprocessing.util
        from singa.dist.launch import exits

        def child():
            status = exits.exit_status_reader()
            report = lambda: print(bool(exits.fatal_exception() or status()), flush=True)
            multiprocessing.util.Finalize(None, report, exitpriority=1)
            1 / 0

        if __name__ == "__main__":
            multiprocessing.get_context({start!r}).Process(target=child).start()
    """)
    assert "True" in jobs.run([sys.executable, script])[1].splitlines()
