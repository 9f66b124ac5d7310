"""Time two paths of the CPU that are easily slow. Contenders take turns, and times are medians.

lstm     A training step of layer.LSTM beside one of PyTorch's nn.LSTM, whose losses must agree.
float16  A training step in float16 beside the same in float32.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from host_cost import MnistCnn
from workloads import WORKLOADS, ours_gpt

from singa import autograd, layer, opt, tensor, zoo
from singa._runtime import cores
from singa.tensor import Tensor

Step = Callable[[], float]
"""It gives its loss."""

LR = 0.01
# Steps, batch, inputs and width.
LSTMS = (
    (20, 8, 16, 32),
    (100, 1, 64, 128),
    (50, 32, 64, 128),
    (100, 32, 256, 256),
    (35, 64, 512, 512),
)
ROUND_SECONDS = 0.05


def race(name: str, ours: Step, other: Step, rounds: int, tolerance: float, compared: int) -> None:
    for _ in range(compared):
        if not np.isclose(*(losses := (ours(), other())), rtol=tolerance, atol=0):
            raise SystemExit(f"{name}: the losses differ, {losses}")

    def milliseconds(step: Step) -> float:
        start, steps = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < ROUND_SECONDS:
            step()
            steps += 1
        return 1000 * spent / steps

    times = [(milliseconds(ours), milliseconds(other)) for _ in range(rounds)]
    first, second = map(statistics.median, zip(*times, strict=True))
    ratio = statistics.median(a / b for a, b in times)
    print(f"{name:44} {first:9.2f} ms {second:9.2f} ms  ratio {ratio:.2f}", flush=True)


def lstm_steps(steps: int, batch: int, inputs: int, width: int) -> tuple[Step, Step]:
    """The loss is the mean squared error of every step's output."""
    import torch

    torch.set_num_threads(cores.threads())
    random = np.random.default_rng(0)
    x, target = (random.standard_normal((steps, batch, n), np.float32) for n in (inputs, width))
    ours, peer = layer.LSTM(inputs, width), torch.nn.LSTM(inputs, width)
    for mine, theirs in zip((ours.Wx, ours.Wh, ours.Bx, ours.Bh), peer.parameters(), strict=True):
        i, f, g, o = np.split(theirs.detach().numpy(), 4)
        for parameter, values in zip(mine, (i, f, o, g), strict=True):
            parameter.copy_from_numpy(values.T)
    xs, wanted = (
        [tensor.from_numpy(each) for each in x],
        tensor.from_numpy(target.reshape(-1, width)),
    )
    sgd, peer_sgd = opt.SGD(LR), torch.optim.SGD(peer.parameters(), LR, fused=True)
    zeros = tensor.zeros((batch, width))

    def our_step() -> float:
        sgd(loss := autograd.mse_loss(autograd.cat(ours(xs, (zeros, zeros))[0]), wanted))
        return float(tensor.to_numpy(loss)[0])

    def peer_step() -> float:
        peer_sgd.zero_grad()
        loss = torch.nn.functional.mse_loss(peer(torch.from_numpy(x))[0], torch.from_numpy(target))
        loss.backward()
        peer_sgd.step()
        return float(loss.item())

    return our_step, peer_step


def perceptron() -> layer.Layer:
    return layer.Sequential(
        *(layer.Linear(784, 1024), layer.ReLU(), layer.Linear(1024, 1024), layer.ReLU()),
        layer.Linear(1024, 10),
    )


NETWORKS: dict[str, tuple[Callable[[], layer.Layer], tuple[int, ...]]] = {
    "MNIST network, batch 64": (MnistCnn, (64, 1, 28, 28)),
    "Perceptron of width 1,024, batch 64": (perceptron, (64, 784)),
    "ResNet-18 at 64x64, batch 16": (zoo.resnet18, (16, 3, 64, 64)),
    "ResNet-50 at 224x224, batch 4": (zoo.resnet50, (4, 3, 224, 224)),
}


def classifier_step(make: Callable[[], layer.Layer], shape: tuple[int, ...], dtype: int) -> Step:
    random = np.random.default_rng(0)
    x = tensor.from_numpy(random.standard_normal(shape, np.float32)).as_type(dtype)
    labels = tensor.from_numpy(random.integers(10, size=shape[0], dtype=np.int32))
    x.device.SetRandSeed(0)
    network, sgd = make(), opt.SGD(1e-5, momentum=0.9)

    def step() -> float:
        loss: Tensor = autograd.softmax_cross_entropy(network(x), labels)
        sgd(loss)
        return float(tensor.to_numpy(loss)[0])

    return step


def gpt_step(dtype: int) -> Step:
    work = WORKLOADS["gpt"]
    assert work.gpt
    network, adam = ours_gpt.Gpt(work.gpt), ours_gpt.build_adamw()
    for each in network.get_params().values():
        each.to_type(dtype)
    ids, targets = map(tensor.from_numpy, work.data())

    def step() -> float:
        with autograd.record():
            loss = autograd.softmax_cross_entropy(network(ids), targets)
        adam(loss)
        return float(tensor.to_numpy(loss)[0])

    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", choices=["lstm", "float16"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    autograd.training = True
    if args.path == "lstm":
        for sizes in LSTMS:
            name = "{} steps, batch {}, {} inputs, width {}".format(*sizes)
            race(name, *lstm_steps(*sizes), args.rounds, tolerance=1e-4, compared=3)
    else:
        makers = {name: partial(classifier_step, *each) for name, each in NETWORKS.items()}
        makers["The GPT of step.py"] = partial(gpt_step)
        for name, make in makers.items():
            half, full = make(tensor.float16), make(tensor.float32)
            # Later losses drift apart, since float16 weights lose small updates.
            race(name, half, full, args.rounds, tolerance=0.01, compared=1)


if __name__ == "__main__":
    main()
