"""Across two network namespaces, with a link that counts its bytes."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import jobs


def on_two_hosts(*arguments, **variables):
    launcher = jobs.mpiexec(2)[0]
    jobs.require_namespaces()
    jobs.require_mpich("two_hosts.sh needs MPICH")
    script = jobs.TESTS.parent / "benchmarks/two_hosts.sh"
    return jobs.run([script, sys.executable, *arguments], MPIEXEC=launcher, **variables)


@pytest.mark.parametrize("ranks_per_host", [1, 2])
def test_bytes_on_the_link(ranks_per_host):
    job = Path(__file__).with_name("two_hosts_job.py")
    status, output = on_two_hosts(job, SLOTS=str(ranks_per_host))
    assert status == 0, output
    sent = json.loads(re.search("report (.*)", output)[1])
    assert 1 <= sent["dense"] / sent["payload"] < 1.1  # One copy for a host, not for a rank.
    assert sent["half"] <= 0.55 * sent["dense"]
    assert sent["top"] <= 0.05 * sent["dense"]
    assert sent["between rounds"] <= 0.01 * sent["dense"]
    assert 1 <= sent["round"] / (sent["payload"] / 3) < 1.1


def test_a_link_that_goes_down_is_an_error(tmp_path):
    (tmp_path / "job.py").write_text("""if True:
        import os, socket, subprocess, sys, singa
        sgd, t = singa.opt.DistOpt(), singa.tensor.zeros((1000,))
        # A launcher that has lost a host passes on no more output from it, and may wait for it.
        os.dup2(os.open(f"{sys.argv[1]}/{sgd.global_rank}", os.O_WRONLY | os.O_CREAT), 2)
        for step in range(1000):
            if (step, socket.gethostname()) == (5, "node2"):  # Our own namespace's interface.
                subprocess.run("ip link set eth0 down".split(), check=True)
            sgd.all_reduce(t)
            sgd.wait()
    """)
    status, _ = on_two_hosts(tmp_path / "job.py", tmp_path, SINGA_TIMEOUT="3", LIMIT="20")
    assert status != 0
    assert re.search(r"DistributedError: .*rank 1", (tmp_path / "0").read_text())
    assert re.search(r"DistributedError|rank 1 is stuck", (tmp_path / "1").read_text())
