"""A Slurm cluster of two nodes, in a network namespace that has nothing but a loopback."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support import jobs

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
KillWait=4
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
JobAcctGatherType=jobacct_gather/linux
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6821 CPUs=16
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6822 CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""
# The system's resolver finds no IPv4 address for Slurm unless there is one besides 127.0.0.1.
NETWORK = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo up && exec sleep 3600"


@contextmanager
def cluster():
    """Yields the words that run a command, such as srun, in the cluster."""
    if not all(map(shutil.which, ["slurmctld", "slurmd", "srun", "munged"])):
        pytest.skip("Slurm is not installed")
    jobs.require_namespaces()
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        log = cleanup.enter_context((folder / "log").open("w"))

        def serve(*command, output=log):
            daemon = cleanup.enter_context(subprocess.Popen(command, stdout=output, stderr=log))
            cleanup.callback(daemon.terminate)
            return daemon

        def wait_until(ready):
            give_up = time.monotonic() + jobs.DEADLINE
            while not ready():
                assert time.monotonic() < give_up, (folder / "log").read_text()
                time.sleep(0.1)

        network = serve("unshare", "--net", "sh", "-c", NETWORK, output=subprocess.PIPE)
        assert network.stdout.readline() == b"up\n"
        inside = ["nsenter", f"--net=/proc/{network.pid}/ns/net"]
        inside += ["env", f"SLURM_CONF={folder}/slurm.conf"]
        files = [f"--{each}-file={folder}/munge.{each}" for each in ("key", "pid", "seed")]
        serve("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        serve(*inside, "slurmctld", "-D")
        for node in "node1", "node2":
            serve(*inside, "slurmd", "-D", "-N", node)
        cleanup.callback(jobs.run, [*inside, "scancel", "--partition=all"])
        wait_until(lambda: jobs.run([*inside, "sinfo", "-h", "-o", "%D %t"])[1] == "2 idle\n")
        yield inside


def finish(inside, name):
    """Wait for the jobs of this name, and spare a requeued one the two minutes' delay."""
    folder = Path(inside[-1].removeprefix("SLURM_CONF=")).parent
    give_up, before = time.monotonic() + jobs.DEADLINE, set()
    while queued := jobs.run([*inside, "squeue", f"--name={name}", "-h", "--format=%i %r"])[1]:
        assert time.monotonic() < give_up, queued
        held = re.findall(r"(\d+) BeginTime", queued)
        # A step that is still ending would remove the next one's socket, which has the same name.
        ended = {job for job in held if not any(folder.glob(f"node*/sock.pmi2.{job}.*"))}
        for job in ended - before:
            jobs.run([*inside, "scontrol", "update", f"JobId={job}", "StartTime=now+1"])
        before = ended
        time.sleep(0.2)
