"""Bad input ends an example with a line from each rank and a non-zero status."""

import re
import shutil

import pytest

from singa.datasets.mnist import SAMPLE_FOLDER

STARTS = {
    "alone": ("mnist_cnn.py", False),
    "mpiexec": ("mnist_dist.py", True),
    "multiprocessing": ("mnist_multiprocess.py", False),
}


def assert_fails(done, cause, ranks=1):
    lines = [line for line in done.stderr.splitlines() if not line.startswith("singa: the job")]
    assert done.returncode > 0
    assert 1 <= len(lines) <= ranks, done.stderr
    assert all(re.match(f"error: .*{cause}", line) for line in lines), done.stderr


@pytest.mark.parametrize(("script", "mpi"), STARTS.values(), ids=STARTS)
class TestEveryWayToStart:
    @pytest.fixture
    def fails(self, run, script, mpi):
        ranks = 1 if script == "mnist_cnn.py" else 2
        return lambda cause, *flags: assert_fails(run(script, *flags, mpi=mpi), cause, ranks)

    def test_missing_file(self, fails, tmp_path):
        fails("has no train-images-idx3-ubyte.gz", "--data", tmp_path)

    def test_truncated_file(self, fails, tmp_path):
        folder = shutil.copytree(SAMPLE_FOLDER, tmp_path / "mnist")
        path = folder / "t10k-images-idx3-ubyte.gz"
        path.write_bytes(path.read_bytes()[:5000])
        fails(f"{path.name}: it is truncated", "--data", folder)

    def test_no_gpu(self, fails):
        fails("no usable GPU", "--device", "cuda", "--data", SAMPLE_FOLDER)

    def test_bad_flag(self, fails):
        fails("--epochs: 0 is not a positive number", "--epochs", 0)

    def test_batch_larger_than_the_data(self, fails):
        fails("--batch-size 5001 is more than", "--batch-size", 5001, "--data", SAMPLE_FOLDER)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("mlp.py --lr nan", "nan is not a positive number"),
        ("mlp.py --seed -1", "-1 is negative"),
        ("mnist_multiprocess.py --ranks two", "--ranks: invalid"),
        ("resnet.py --model resnet19", "invalid choice: 'resnet19'"),
        ("resnet_dist.py --exchange topk --spars 2", "--spars .* at most 1"),
        ("xceptionnet.py --image-size 2", ""),
    ],
)
def test_bad_flags(run, command, cause):
    assert_fails(run(command), cause)


def test_damaged_cifar(run, cifar):
    (cifar / "data_batch_2.bin").write_bytes(bytes(4000))
    done = run("cifar10_multiprocess.py --ranks 2 --data", cifar)
    assert_fails(done, "data_batch_2.bin: it is truncated", ranks=2)


def test_a_file_that_one_rank_lacks_ends_them_all(run, tmp_path):
    program = (
        "import os, runpy, sys;"
        " sys.argv[1:] = ['--data', sys.argv[1 + int(os.environ['PMI_RANK'])]];"
        " runpy.run_path('mnist_dist.py', run_name='__main__')"
    )
    done = run("-c", program, SAMPLE_FOLDER, tmp_path, mpi=True)
    assert done.returncode != 0
    assert "error: cannot read MNIST" in done.stderr
