"""--checkpoint, and SIGTERM."""

import re
import sys
from pathlib import Path

import pytest
from support import jobs

from singa.datasets.mnist import SAMPLE_FOLDER

EXAMPLES = Path(__file__).parents[2] / "examples"


def losses(output):
    return re.findall(r"Training loss = ([\d.]+)", output)


@pytest.mark.parametrize("script", ["mnist_dist.py", "mnist_multiprocess.py"])
def test_sigterm_saves_and_the_run_goes_on_as_if_never_stopped(tmp_path, script):
    launcher = jobs.mpiexec(2) if script == "mnist_dist.py" else []
    flags = "--device cpu --steps 20 --batch-size 8 --lr 0.01 --exchange topk"
    command = [*launcher, sys.executable, EXAMPLES / "autograd" / script, *flags.split()]
    command += ["--data", SAMPLE_FOLDER]
    resumable = [*command, "--checkpoint", tmp_path / "run"]

    process = jobs.start([*resumable, "--epochs", 1000])
    try:
        next(line for line in process.stdout if "Starting Epoch 1" in line)
        process.terminate()
        stopped = process.communicate(timeout=jobs.DEADLINE)[0]
    finally:
        jobs.stop(process)
    assert "Saved" in stopped, stopped
    place, epoch = re.search(r"Saved .* (at epoch (\d+), step \d+)", stopped).groups()

    epochs = "--epochs", int(epoch) + 2
    status, resumed = jobs.run([*resumable, *epochs])
    assert (status, place in resumed) == (0, True), resumed
    assert losses(resumed)[-1] == losses(jobs.run([*command, *epochs])[1])[-1]


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("mlp.py --epochs {}01", "training loss"),
        (
            f"../cnn/train_cnn.py mlp mnist -m {{}} --steps 5 --data-path {SAMPLE_FOLDER}",
            "Training",
        ),
    ],
    ids=["mlp", "model"],
)
def test_a_longer_run_begins_where_a_shorter_one_ended(run, tmp_path, command, line):
    def lines(*arguments):
        return [each for each in run(*arguments).stdout.splitlines() if each.startswith(line)]

    parts = [lines(command.format(length), "--checkpoint", tmp_path / "c") for length in (1, 2)]
    assert len(parts[1]) == 1
    assert parts[0] + parts[1] == lines(command.format(2))


def test_a_damaged_checkpoint_is_named_and_kept(run, tmp_path):
    (tmp_path / "c").write_text("notes")
    done = run("mlp.py --checkpoint", tmp_path / "c")
    assert re.fullmatch("error: cannot load .*c: it is truncated.*\n", done.stderr)
    assert (done.returncode, (tmp_path / "c").read_text()) == (1, "notes")
