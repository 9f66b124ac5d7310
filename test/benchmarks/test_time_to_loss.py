"""The race to a loss is fair only if its runs do the same work."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.devices import require_module

ROOT = Path(__file__).resolve().parents[2]
SIZES = "--layers 1 --width 32 --heads 2 --length 16 --vocabulary 300 --batch 2"


def benchmark(script, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_dense_training_has_ddps_losses_and_evaluating_leaves_diloco_alone(tmp_path):
    for name in "torch", "mpi4py", "tokenizers", "matplotlib":
        require_module(name)
    result, picture = tmp_path / "result.json", tmp_path / "loss.png"
    runs = "ddp", "dense", "ddp-powersgd", "diloco", "diloco --turn 8"
    flags = f"{SIZES} --steps 8 --turn 2 --diloco-every 4 --diloco-delay 0".split()
    table = benchmark("time_to_loss.py", ROOT / "README.md", *runs, *flags, "--json", result)
    curves = json.loads(result.read_text())["curves"]
    losses = {run: [loss for *_, loss in curve] for run, curve in curves.items()}
    assert losses["dense"] == pytest.approx(losses["ddp"], rel=1e-5)
    assert losses["ddp-powersgd"][-1] != pytest.approx(losses["ddp"][-1], rel=1e-5)
    assert losses["diloco --turn 8"] == losses["diloco"][-1:]
    assert curves["diloco"][-1][2] == 2 * 4 * 22_880  # Two rounds of all parameters.
    assert table.splitlines()[2].endswith("| 1.000 |")
    benchmark("plot_loss.py", result, "--out", picture)
    assert picture.read_bytes().startswith(b"\x89PNG")
