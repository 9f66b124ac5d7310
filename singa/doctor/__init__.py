"""`python -m singa doctor`: checks an installation, or under a launcher a whole job.

Whatever might hang has a deadline that does not depend on it: a probe's process is killed, and a
rank is ended by an alarm that needs no GIL.
"""

import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

from singa._core.process import cancel_alarms, set_alarm
from singa._runtime import environment
from singa.dist.communicator import Communicator
from singa.dist.launch import launcher
from singa.dist.launch.mpi import MpiLauncher
from singa.doctor import gpus, host, mpi, probes, ranks, variables
from singa.doctor.findings import OK, PROBLEM, Finding, Report, ok, problem
from singa.errors import SingaError

_GRACE_SECONDS = 3
_ALARM_DRIFT = 1.1  # An alarm counts naps, which a busy host lengthens.


def examine(seconds: float) -> int:
    """Print the report, giving each check this long, and return the exit status."""
    starter = launcher.find()
    launched = starter.started_several
    rank = (starter.rank or 0) if launched else 0
    report = Report(aloud=rank == 0)
    report.add([*host.installation(), *host.processor(), *host.shared_memory(), *variables.check()])
    try:
        launcher.require_supported()
    except SingaError as error:
        report.add([problem("Launcher", str(error), "start the doctor, and the job, another way")])
        return report.close()
    settings = variables.values()
    os.environ.pop("SINGA_TIMELINE", None)  # The user's last trace is there.

    with ThreadPoolExecutor() as pool:
        cpu_probe = pool.submit(probes.apart, host.onednn, "oneDNN", host.REINSTALL_ONEDNN, seconds)
        mpi_probe = pool.submit(probes.apart, mpi.library, "MPI library", mpi.GET_MPI, seconds)
        if environment.cpu_only():
            on_gpus = [ok("GPUs", "not used, since SINGA_DEVICE=cpu")]
        else:
            local_rank = starter.local_rank or 0
            on_gpus = probes.apart(gpus.check, "GPUs", gpus.CHECK_DRIVER, seconds, local_rank)
    on_cpu, library = cpu_probe.result(), mpi_probe.result()
    report.add(on_cpu + on_gpus + library)
    use_gpus = any(each.topic == "GPU kernels" for each in on_gpus) and not _fails(on_gpus)

    if launched:
        report.add(match := [mpi.own_launcher(starter, library[-1])])
        if rank and (omens := [each for each in library + match if each.level != OK]):
            # Starting MPI may now end the job, perhaps before rank 0 has said anything.
            Report().add(each._replace(text=f"rank {rank}: {each.text}") for each in omens)
            time.sleep(_GRACE_SECONDS)
        _examine_job(report, rank, settings, use_gpus, seconds)
    else:
        report.add(mpi.launcher_on_path(library[-1], seconds))
        _examine_local_job(report, use_gpus, seconds)
        if library[-1].level == OK:
            report.add([ok("MPI", "not started. To try it: mpiexec -n 2 python3 -m singa doctor")])
    return report.close()


def _examine_local_job(report: Report, use_gpus: bool, seconds: float) -> None:
    if environment.host_transport() == "mpi":  # That is for jobs under a launcher.
        del os.environ["SINGA_TRANSPORT"]
    os.environ["SINGA_TIMEOUT"] = str(seconds)
    check = ranks.on_two_local_ranks
    report.add(probes.apart(check, "All-reduce", ranks.CHECK_EXCHANGE, seconds, use_gpus))


def _examine_job(report: Report, rank: int, settings: str, use_gpus: bool, seconds: float) -> None:
    patience = 2 * seconds  # Another rank's probes may take all of their time.
    os.environ["SINGA_TIMEOUT"] = str(patience + _GRACE_SECONDS)  # Our own alarm says more.
    absent = (
        "start every rank with the full path of one Python that has singa, and see that the hosts"
        " can resolve and reach each other"
    )
    topic = "MPI" if isinstance(launcher.find(), MpiLauncher) else "Start-up"
    _end_after(patience, topic, f"rank {rank} has waited {patience:g} s for the others", absent)
    try:
        talk = Communicator()
    except SingaError as error:
        _fail(report, problem(topic, f"rank {rank}: {error}", mpi.cure_for_start(str(error))))
        return
    os.environ["SINGA_TIMEOUT"] = str(seconds)
    warnings.simplefilter("ignore")  # Of waiting for a tenth of that, which is ordinary.
    _end_after(
        patience + _GRACE_SECONDS, "All-reduce", f"rank {rank} is stuck", ranks.CHECK_EXCHANGE
    )
    try:
        report.add(ranks.compare(talk, list(report.findings), settings))
        report.add(ranks.all_reduce(talk, use_gpus, launched=True))
    except SingaError as error:
        _fail(report, problem("All-reduce", f"rank {rank}: {error}", ranks.CHECK_EXCHANGE))


def _end_after(seconds: float, topic: str, text: str, fix: str) -> None:
    """By a signal: before MPI has started, MPICH's launcher overlooks a rank that merely exits."""
    cancel_alarms()
    set_alarm(seconds, str(problem(topic, text, fix)))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds * _ALARM_DRIFT + 2 * _GRACE_SECONDS)


def _fail(report: Report, finding: Finding) -> None:
    """Rank 0 may never hear of this, or of what this rank found before."""
    if not report.aloud:
        earlier = [each for each in report.findings if each.level == PROBLEM]
        Report().add([*earlier, finding])
    report.add([finding])


def _fails(findings: list[Finding]) -> bool:
    return any(each.level == PROBLEM for each in findings)
