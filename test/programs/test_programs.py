"""Scripts written as SINGA's own are, which ask for GPUs, run unchanged."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import jobs
from support.devices import require_gpu
from support.exchange import assert_identical, flat

PROGRAMS = Path(__file__).parent


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, tmp_path, monkeypatch):
    """Runs a program whose loss must fall, and whose ranks must end alike."""
    if request.param == "cuda":
        require_gpu()

    def run(script, ranks):
        (tmp_path / script).mkdir()
        monkeypatch.chdir(tmp_path / script)
        launcher = [] if "multiprocess" in script else jobs.mpiexec(ranks)
        command = [*launcher, sys.executable, PROGRAMS / script]
        status, output = jobs.run(command, SINGA_DEVICE=request.param, SINGA_SHARE_GPU="1")
        assert status == 0, output
        losses = list(map(float, re.findall(r"Training loss = (\S+)", output)))
        assert losses[-1] < 0.9 * losses[0], output
        parameters = []
        for rank in range(ranks):
            with np.load(f"rank{rank}.npz") as saved:
                parameters.append(flat(saved.values()))
        assert_identical(parameters)
        return parameters[0], output

    return run


def test_the_three_loops_end_with_the_same_parameters(run):
    scripts = "mnist_dist.py", "mnist_dist_all_reduce.py", "mnist_multiprocess.py"
    (first, *others), outputs = zip(*(run(script, 2) for script in scripts), strict=True)
    assert np.isfinite(first).all()
    assert_array_equal(others, [first, first])
    assert "Warning" not in "".join(outputs)


def test_resnet_dist(run):
    _, output = run("resnet_dist.py", 2)
    assert output.count("all have adopted rank 0's") == 1


def test_cifar10_multiprocess(run):
    _, output = run("cifar10_multiprocess.py", 3)
    assert float(re.findall(r"Evaluation accuracy = (\S+)", output)[-1]) > 0.9
