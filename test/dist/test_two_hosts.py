"""Across two network namespaces, with a link that counts its bytes."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import jobs


@pytest.mark.parametrize("ranks_per_host", [1, 2])
def test_bytes_on_the_link(ranks_per_host):
    launcher = jobs.mpiexec(2)[0]
    if os.geteuid() or not shutil.which("ip") or jobs.run(["unshare", "--net", "true"])[0]:
        pytest.skip("making network namespaces takes root and iproute2")
    if "HYDRA" not in jobs.run([launcher, "--version"])[1]:
        pytest.skip("two_hosts.sh needs MPICH")
    script = jobs.TESTS.parent / "benchmarks/two_hosts.sh"
    command = [script, sys.executable, Path(__file__).with_name("two_hosts_job.py")]
    status, output = jobs.run(command, MPIEXEC=launcher, SLOTS=str(ranks_per_host))
    assert status == 0, output
    sent = json.loads(re.search("report (.*)", output)[1])
    assert 1 <= sent["dense"] / sent["payload"] < 1.1  # One copy for a host, not for a rank.
    assert sent["half"] <= 0.55 * sent["dense"]
    assert sent["top"] <= 0.05 * sent["dense"]
