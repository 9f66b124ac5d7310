"""Processes that are started together form one job, or refuse to train."""

import sys

import pytest
from support import jobs

from singa.dist.launch import launcher
from singa.errors import DistributedError

SUM = """if True:
    import os, singa
    sgd, t = singa.opt.DistOpt(), singa.tensor.ones((1,))
    sgd.all_reduce(t)
    os.write(1, f"<{float(t):g} of {sgd.world_size}>".encode())
"""


def test_the_doctor_knows_an_unsupported_launcher():
    status, output = jobs.run([sys.executable, "-m", "singa", "doctor"], RANK="0", WORLD_SIZE="2")
    assert status != 0
    assert "imitates torchrun" in " ".join(output.split())


@pytest.mark.parametrize("ranks", [1, 2])
def test_mpiexec_with_a_pmi_port_starts_one_job(ranks):
    """It does not tell a rank how many there are."""
    jobs.require_mpich("-pmi-port is MPICH's")
    outcome = jobs.python(SUM, *jobs.mpiexec(ranks), "-pmi-port")
    assert outcome == (0, f"<{ranks} of {ranks}>" * ranks)


@pytest.mark.parametrize("before", ["pass", "singa.opt.DistOpt()"])
def test_an_exception_ends_a_job_with_a_pmi_port(before):
    code = f"""if True:
        import os, time, singa
        {before}
        1 / int(os.environ["PMI_ID"])
        singa.opt.DistOpt()
        time.sleep(1000)
    """
    jobs.require_mpich("-pmi-port is MPICH's")
    status, output = jobs.python(code, *jobs.mpiexec(2), "-pmi-port")
    assert (status != 0, "has waited" in output) == (True, False), output
    assert "since rank 0 raised ZeroDivisionError" in output


@pytest.mark.parametrize(
    ("variables", "claim"), [({"SLURM_STEP_NUM_TASKS": "4"}, 4), ({"PMI_ID": "1"}, "several")]
)
def test_a_launcher_of_another_mpi_is_noticed(variables, claim):
    status, output = jobs.python(SUM, **variables)
    assert status != 0
    assert f"the launcher started {claim} ranks but MPI sees 1" in output


def set_variables(monkeypatch, text):
    for each in text.split():
        monkeypatch.setenv(*each.split("="))


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ("RANK=0 WORLD_SIZE=2", "torchrun"),
        ("RANK=0 WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=1", "torchrun"),
        ("RANK=5 WORLD_SIZE=8 SLURM_STEP_NUM_TASKS=2", "torchrun"),
        ("HOROVOD_RANK=0 HOROVOD_SIZE=4", "horovodrun"),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "mpirun_rsh"),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2", "Flux"),
        ("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=2", "jsrun"),
        ("PALS_RANKID=1", "PALS"),
        ("ALPS_APP_PE=3", "aprun"),
    ],
)
def test_unsupported_launchers_are_named(monkeypatch, variables, name):
    set_variables(monkeypatch, variables)
    with pytest.raises(DistributedError, match=f"started by .*{name}.* mpiexec"):
        launcher.require_supported()


@pytest.mark.parametrize(
    ("variables", "several"),
    [
        ("RANK=0 WORLD_SIZE=1 TORCHELASTIC_RESTART_COUNT=0", False),
        ("RANK=0 WORLD_SIZE=1 TORCHELASTIC_RESTART_COUNT=0 SLURM_STEP_NUM_TASKS=2", False),
        ("RANK=5 WORLD_SIZE=8 TORCHELASTIC_RESTART_COUNT=0 SLURM_STEP_NUM_TASKS=2", True),
        ("WORLD_SIZE=8", False),  # As a batch script exports it.
        ("TORCHELASTIC_RUN_ID=a PMI_RANK=1 PMI_SIZE=2", True),  # Set for another library.
        ("RANK=first WORLD_SIZE=big", False),
        ("PALS_RANKID=0", False),
        ("RANK=1 WORLD_SIZE=2 PMI_RANK=1 PMI_SIZE=2", True),
        ("RANK=1 WORLD_SIZE=2 PMIX_RANK=1", True),
        ("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 PMI_RANK=1 PMI_SIZE=2", True),
        ("PALS_RANKID=1 PMI_RANK=1", True),
        ("PMI_PORT=a:1 PMI_ID=0 SLURM_STEP_NUM_TASKS=1", True),
    ],
)
def test_variables_that_do_no_harm_are_accepted(monkeypatch, variables, several):
    set_variables(monkeypatch, variables)
    launcher.require_supported()
    assert launcher.started_several() == several
