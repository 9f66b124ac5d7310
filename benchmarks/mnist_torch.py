"""The MNIST step in PyTorch, in four modes.

default: as it comes. tuned: channels-last, autotuning, fused SGD, and a malloc that keeps its
memory. graph: tuned, and replayed as a CUDA graph. compile: tuned over torch.compile, and on a
GPU replayed too.
"""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import mnist_work as work
import torch
from torch import nn


def build_network() -> Any:
    network = nn.Sequential(
        nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10),
    )  # fmt: skip
    reset(network)
    return network


def reset(network: Any) -> None:
    layers = [layer for layer in network if hasattr(layer, "weight")]
    with torch.no_grad():
        for layer, weight in zip(layers, work.WEIGHTS, strict=True):
            layer.weight.copy_(torch.from_numpy(weight))
            layer.bias.zero_()


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system, which nearly doubles PyTorch's step."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)


def as_cuda_graph(train: Callable[[], Any]) -> Callable[[], Any]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            train()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = train()

    def replay(_owner: object = train) -> Any:  # The graph holds only the network's addresses.
        graph.replay()
        return results

    return replay


def build_step(device: str, mode: str) -> Callable[[], float]:
    tuned = mode != "default"
    layout = torch.channels_last if tuned else torch.contiguous_format
    torch.backends.cudnn.benchmark = tuned
    if tuned and device == "cpu":
        keep_freed_memory()
    if tuned and device == "cuda":
        torch.set_float32_matmul_precision("high")
    network = build_network().to(device, memory_format=layout)
    forward = torch.compile(network) if mode == "compile" else network
    sgd = torch.optim.SGD(
        network.parameters(), work.LR, work.MOMENTUM, 0, work.WEIGHT_DECAY, fused=tuned or None
    )
    images, labels = torch.from_numpy(work.IMAGES), torch.from_numpy(work.LABELS)
    x, y = images.to(device, memory_format=layout, copy=True), labels.to(device, copy=True)

    def train() -> Any:
        sgd.zero_grad()
        logits = forward(x)
        loss = nn.functional.cross_entropy(logits, y)
        loss.backward()
        sgd.step()
        return logits.detach(), loss.detach()

    run: Callable[[], Any] = train
    if device == "cuda" and mode in ("graph", "compile"):
        run = as_cuda_graph(train)
        reset(network)  # Warming up has trained it.
        for state in sgd.state.values():
            state["momentum_buffer"].zero_()

    def step() -> float:
        x.copy_(images)
        y.copy_(labels)
        logits, loss = run()
        logits.cpu().numpy()
        return float(loss.item())

    return step
