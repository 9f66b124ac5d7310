"""Each example runs a few steps as a program, and prints the lines of SINGA's own."""

import fcntl
import os
import pty
import re
import struct
import termios

import pytest
from support.devices import require_module

from singa.datasets.mnist import SAMPLE_FOLDER

SAMPLE = "--data", SAMPLE_FOLDER
SMALL = "--model resnet18 --image-size 16 --batch-size 4 --steps 2"
FIXED, FLOAT = r"(\d+\.\d{6})", r"([\d.e-]+)"
MNIST = r"the packaged MNIST sample, 5000 training and 1000 test images \(accuracy will be lower.*"
ALONE, PAIR = "ranks: 1, transport: none", "ranks: 2, transport: shared memory"


def numbers(done, *patterns):
    """The numbers in the output, which must be these lines and no others."""
    assert (done.returncode, done.stderr) == (0, "")  # So no progress bar either.
    match = re.fullmatch("\n".join(patterns) + "\n", done.stdout)
    assert match, done.stdout
    return [float(each) for each in match.groups()]


def first(ranks, data):
    return f"Device: cpu, {ranks}, data: {data}"


def epoch(number):
    return (
        f"Starting Epoch {number}:\nTraining loss = {FIXED}, training accuracy = {FIXED}\n"
        rf"Evaluation accuracy = {FIXED}, Elapsed Time = \d+\.\d{{6}}s"
    )


def traffic(exchange):
    waited = r"waited [\d.]+s, \d+% of the time; (?:no other mode|on one host) .*"
    return rf"Rank 0 sent (\d+) bytes in \d+ exchanges \({exchange}\) and {waited}"


def timing(*phases):
    times = ", ".join(f"{name}={FLOAT}" for name in ("Total", *phases))
    return rf"Start intialization\.{{12}}\nThroughput = {FLOAT} per second\n{times}"


def test_mlp(run):
    shapes = r"train_data_shape: \(400, 2\)", r"train_label_shape: \(400, 2\)"
    lines = first(ALONE, "400 random points"), *shapes, *[f"training loss =  {FLOAT}"] * 11
    losses = numbers(run("mlp.py"), *lines)
    assert losses[0] == pytest.approx(0.693, abs=0.02) and losses[-1] < 0.3


def test_mnist_cnn_learns(run):
    lines = first(ALONE, MNIST), epoch(0), epoch(1)
    loss, _, _, later_loss, _, accuracy = numbers(run("mnist_cnn.py --epochs 2", *SAMPLE), *lines)
    assert later_loss < loss and accuracy > 0.6


def test_both_ways_to_start_train_alike(run):
    flags, lines = "--epochs 1 --steps 5", (first(PAIR, MNIST), epoch(0), traffic("dense"))
    launched = numbers(run(f"mnist_dist.py {flags}", *SAMPLE, mpi=True), *lines)
    assert launched == numbers(run(f"mnist_multiprocess.py {flags}", *SAMPLE), *lines)
    assert launched != numbers(run(f"mnist_multiprocess.py {flags} --seed 1", *SAMPLE), *lines)
    assert launched[0] == pytest.approx(2 * 5 * 2.3, rel=0.15)  # Summed over ranks and batches.


@pytest.mark.parametrize(
    ("command", "exchange", "least", "most"),
    [
        ("mnist_multiprocess.py --exchange half", "half", 0.49, 0.55),
        ("mnist_multiprocess.py --exchange topk --spars 0.01", "topk", 0.01, 0.03),
        ("sparsification_mnist.py --ranks 2", "threshold", 0, 0.1),
        # Factors of 2 columns for the four matrices, and 580 biases, are 5,390 numbers.
        ("mnist_multiprocess.py --exchange powersgd --powersgd-rank 2", "powersgd", 0.012, 0.013),
        # Two rounds, and the average before the evaluation.
        ("mnist_multiprocess.py --exchange diloco --diloco-every 2", "diloco", 0.74, 0.76),
    ],
)
def test_an_exchange_sends_its_share_of_the_gradients(run, command, exchange, least, most):
    done = run(f"{command} --epochs 1 --steps 4", *SAMPLE)
    sent = numbers(done, first(PAIR, MNIST), epoch(0), traffic(exchange))[-1]
    assert least < sent / (4 * 431_080 * 4) < most


def test_resnet(run):
    lines = first(ALONE, r".*\(4, 3, 16, 16\)"), timing("forward", "softmax", "backward", "sgd")
    throughput, total, *phases = numbers(run(f"resnet.py {SMALL}"), *lines)
    assert (throughput, total) == pytest.approx((4 / total, sum(phases)))


def test_resnet_dist(run):
    lines = first(PAIR, ".*"), timing("forward", "softmax", "backward"), traffic("dense")
    throughput, total, *_ = numbers(run(f"resnet_dist.py {SMALL}", mpi=True), *lines)
    assert throughput == pytest.approx(2 * 4 / total)


def test_xceptionnet(run):
    done = run("xceptionnet.py --image-size 35 --batch-size 2 --steps 1")
    lines = first(ALONE, ".*"), timing("forward", "softmax", "backward", "sgd")
    throughput, total, *_ = numbers(done, *lines)
    assert throughput == pytest.approx(2 / total)


@pytest.mark.parametrize(
    ("command", "ranks", "last"),
    [
        ("resnet_cifar10.py", ALONE, []),
        ("cifar10_multiprocess.py --ranks 2", PAIR, [traffic("partial")]),
    ],
    ids=["alone", "multiprocess"],
)
def test_cifar10(run, cifar, command, ranks, last):
    data = f"{re.escape(str(cifar))}, 40 training and 8 test images"
    done = run(f"{command} {SMALL} --epochs 2 --data", cifar)
    loss, _, accuracy, *_ = numbers(done, first(ranks, data), epoch(0), epoch(1), *last)
    assert loss > 1 and (accuracy * 8).is_integer()


@pytest.mark.parametrize(
    ("command", "ranks", "last"),
    [
        ("train_cnn.py mlp mnist -p float16 -g", ALONE, []),
        ("train_mpi.py cnn mnist -d sparseTopK -s 0.2", PAIR, [traffic("topk")]),
        ("train_multiprocess.py cnn mnist -w 2 -d partialUpdate", PAIR, [traffic("partial")]),
    ],
    ids=["alone", "mpi", "multiprocess"],
)
def test_the_model_examples_learn(run, command, ranks, last):
    flags = "-m 2 -b 32 -l 0.02 --steps 30 --data-path"
    done = run(f"../cnn/{command} {flags}", SAMPLE_FOLDER, mpi="mpi" in command)
    lines = first(ranks, "mnist, 5000 training and 1000 test images"), epoch(0), epoch(1)
    loss, _, _, later_loss, *_ = numbers(done, *lines, *last)
    assert later_loss < loss


@pytest.mark.parametrize("network", ["cnn", "alexnet --image-size 168", "resnet --image-size 16"])
def test_the_model_example_takes_cifar(run, cifar, network):
    name, _, flags = network.partition(" ")
    done = run(f"../cnn/train_cnn.py {name} cifar10 {flags} -m 1 -b 2 --steps 1 --data-path", cifar)
    assert numbers(done, first(ALONE, "cifar10, 40 .*"), epoch(0))[0] > 0


def test_the_model_benchmark_profiles(run):
    done = run(f"../cnn/benchmark.py {SMALL} --steps 7 --verbosity 1")
    times = f"Throughput = {FLOAT} per second", f"TotalTime={FLOAT}", f"Total={FLOAT}"
    phases = [f"{phase} Propagation Time : {FLOAT} sec" for phase in ("Forward", "Backward")]
    lines = first(ALONE, "one random.*"), *times, "", "Time Profiling:", *phases
    throughput, _, step, forward, backward = numbers(done, *lines)
    assert throughput == pytest.approx(4 / step)
    assert min(forward, backward) > 0


def test_a_terminal_gets_a_progress_bar(run):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(screen, "rb", 0) as shown, open(terminal, "wb") as stderr:
        run("mnist_cnn.py --epochs 1 --steps 3", *SAMPLE, stderr=stderr)
        os.write(terminal, b"\n")  # So that the read returns even if there is no bar.
        assert b"0/3" in shown.read(4096)


def test_the_benchmark_prints_its_table(run, cifar):
    require_module("torch")
    done = run(
        "../../benchmarks/cifar10.py --rows dense torch --epochs 1 --batch-size 20 --data", cifar
    )
    assert done.returncode == 0, done.stderr
    dense, torch = (line.split(" | ") for line in done.stdout.splitlines()[-2:])
    assert (dense[0], torch[0]) == ("| dense", "| torch DDP")
    assert dense[1:3] == torch[1:3] and dense[2] == "45 MB"
