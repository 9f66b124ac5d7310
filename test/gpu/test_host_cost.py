"""What an eager step asks of the host, in counts, which do not depend on the machine's load."""

import re
import sys

import pytest
from gpu import null


@pytest.mark.parametrize(
    ("network", "most"),
    [
        ("resnet50", {"calls": 10_000, "allocations": 400, "launches": 389, "waits": 0}),
        ("mnist", {"calls": 600, "allocations": 0, "launches": 27, "waits": 0}),
    ],
)
def test_a_steady_step_stays_within_its_budget(network, most):
    options = "--rounds", "1", "--steps", "1"
    output = null.run_command(sys.executable, "benchmarks/host_cost.py", network, *options)
    counts = {name: int(n.replace(",", "")) for n, name in re.findall(r", ([\d,]+) (\w+)", output)}
    assert counts.keys() == most.keys()
    assert counts["launches"] > 0
    assert {name: count for name, count in counts.items() if count > most[name]} == {}
