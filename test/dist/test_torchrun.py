"""Jobs under torchrun: on two hosts, and while ranks are killed, leave and come."""

import json
import math
import os
import re
import shlex
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from support import jobs

from singa.datasets.mnist import SAMPLE_FOLDER
from singa.dist.control.channel import Alone
from singa.dist.control.group import Group
from singa.dist.transport.gloo_wire import Gloo
from singa.errors import DistributedError

HERE = Path(__file__).parent
KILLS = int(os.environ.get("SINGA_TEST_KILLS", "2"))
LONG = "SINGA_TEST_KILLS" in os.environ
QUIET = {"OMP_NUM_THREADS": "1", "SINGA_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
ONE_HOST = "--standalone", "--local-addr=127.0.0.1"


def succeed(*command, **variables):
    status, output = jobs.run(command, **variables)
    assert status == 0, output
    return output


def left_alone(folder, ranks, epochs):
    job = sys.executable, HERE / "preempted_job.py", folder, epochs, 0
    succeed(*jobs.mpiexec(ranks), *job, **QUIET)
    return np.load(folder / "0.npz")


def test_mnist_trains_as_under_mpiexec():
    example = jobs.TESTS.parent / "examples/autograd/mnist_dist.py"
    command = example, "--epochs=1", "--steps=3", "--data", SAMPLE_FOLDER
    torchrun = *jobs.offline(), *jobs.torchrun(*ONE_HOST, "--nproc-per-node=2")
    ours = succeed(*torchrun, *command, PYTHONPATH=str(example.parent), **QUIET)
    theirs = succeed(*jobs.mpiexec(2), sys.executable, *command, **QUIET)
    assert re.search("Device: .* ranks: 2, .*\n.*\nTraining loss = .*", theirs)[0] in ours


def test_two_hosts_restart_after_a_kill_and_send_one_copy_each(tmp_path):
    (job := tmp_path / "job.py").write_text(f"""if True:
        import os, runpy, singa
        singa.dist.barrier()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and singa.dist.rank() == 3:
            os.kill(os.getpid(), 9)
        long = singa.dist.all_gather_object(str(singa.dist.rank()) * 50_000)
        assert long == [each * 50_000 for each in "0123"]
        runpy.run_path({str(HERE / "two_hosts_job.py")!r})
    """)
    jobs.require_namespaces()
    options = "--nnodes=2", "--nproc-per-node=2", "--max-restarts=1", "--rdzv-backend=c10d"
    torchrun = jobs.torchrun(*options, "--rdzv-endpoint=node1:29400", job)
    output = succeed(jobs.TESTS.parent / "benchmarks/two_hosts.sh", *torchrun, MPIEXEC="none")
    assert "rank 3 was killed or has crashed" in output
    sent = json.loads(re.search("report ({.*})", output)[1])
    assert 1 <= sent["dense"] / sent["payload"] < 1.1
    assert sent["half"] <= 0.55 * sent["dense"]


class PeerEnds(Alone):
    size = 2

    def __init__(self, after):
        self.end = time.monotonic() + after

    def send(self, peer, message):
        pass

    def receive(self, timeout):
        time.sleep(timeout)
        return [(1, None)] if time.monotonic() >= self.end else []


@pytest.mark.parametrize(
    ("after", "reason"), [(0.1, "rank 1 was killed"), (math.inf, "lost its connection.* reset")]
)
def test_a_broken_connection_is_blamed_on_a_rank_whose_end_shows_later(after, reason):
    wire = Gloo.__new__(Gloo)
    wire._group = Group(PeerEnds(after))
    work = Mock(**{"wait.side_effect": RuntimeError("Connection reset by peer")})
    with pytest.raises(DistributedError, match=reason):
        wire.finish([work], lambda: None)


def test_a_job_whose_ranks_are_killed_ends_with_the_same_bits(tmp_path):
    epochs = 1 + KILLS // 2  # Of 50 steps, so that the job outlasts the kills.
    torchrun = jobs.torchrun(*ONE_HOST, "--nproc-per-node=2", f"--max-restarts={KILLS}")
    job = HERE / "preempted_job.py", tmp_path, epochs, KILLS
    output = succeed(*jobs.offline(), *torchrun, *job, **QUIET)
    assert output.count("<killed in a save>") == KILLS // 2, output
    assert output.count("<killed in a step>") == KILLS - KILLS // 2, output
    expected = left_alone(tmp_path / "alone", 2, epochs)
    assert expected["accuracy"] > 0.8
    for rank in range(2):
        result = np.load(tmp_path / f"{rank}.npz")
        for name in expected:
            assert result[name].tobytes() == expected[name].tobytes(), name


def test_a_job_goes_from_four_ranks_to_three_to_four(tmp_path):
    def agent(ranks, address, is_host, fork=True):
        settings = f"is_host={is_host},last_call_timeout=4"
        options = "--nnodes=1:2", "--max-restarts=1", f"--nproc-per-node={ranks}"
        meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1", f"--rdzv-conf={settings}"
        job = HERE / "elastic_job.py", tmp_path, epochs
        words = jobs.torchrun(*options, *meeting, f"--local-addr={address}", *job, fork=fork)
        return shlex.join(map(str, words))

    epochs = 12 if LONG else 4
    stays, leaves = agent(3, "127.0.0.1", 1), agent(1, "127.0.0.2", 0, fork=False)
    comes = agent(1, "127.0.0.2", 0)
    wait = 'until [ -e "$0/second" ]; do kill -0 $! || exit; sleep 0.1; done'
    script = f"{stays} & {leaves}; {wait}; {comes} && wait $!"
    late_hosts = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # Or torchrun cannot admit them.
    output = succeed(*jobs.offline(), "sh", "-c", script, tmp_path, **QUIET, **late_hosts)
    assert "ending rank 3: the process that started the job has ended" in output
    result = np.load(tmp_path / "3.npz")
    assert result["seen"].tolist() == np.ones((epochs, 1000)).tolist()
    assert result["accuracy"] > 0.8
    if LONG:
        expected = left_alone(tmp_path / "alone", 4, epochs)["accuracy"]
        assert result["accuracy"] == pytest.approx(expected, abs=0.01)
