"""The workloads in PyTorch, in four modes.

default: as it comes. tuned: channels-last, autotuning, a fused optimizer, and a malloc that keeps
its memory. graph: tuned, and replayed as a CUDA graph. compile: tuned over torch.compile, and on a
GPU replayed too.
"""

import ctypes
import platform
from collections import OrderedDict
from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import nn

from workloads import CLIP_NORM, LR, MOMENTUM, WEIGHT_DECAY, Workload, first_gpt_value, first_value
from workloads.peer_gpt import Gpt, build_adamw


def mnist_cnn() -> Any:
    return nn.Sequential(OrderedDict(
        conv1=nn.Conv2d(1, 20, 5), relu1=nn.ReLU(), pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(20, 50, 5), relu2=nn.ReLU(), pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(), linear1=nn.Linear(800, 500), relu3=nn.ReLU(),
        linear2=nn.Linear(500, 10),
    ))  # fmt: skip


def conv_bn(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[Any]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_bn(inputs, width, 1)
        self.conv2, self.bn2 = conv_bn(width, width, 3, stride)
        self.conv3, self.bn3 = conv_bn(width, 4 * width, 1)
        shortcut = conv_bn(inputs, 4 * width, 1, stride) if inputs != 4 * width else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Any) -> Any:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


def resnet50() -> Any:
    conv1, bn1 = conv_bn(3, 64, 7, 2)
    layers = OrderedDict(conv1=conv1, bn1=bn1, relu=nn.ReLU(True), pool=nn.MaxPool2d(3, 2, 1))
    inputs = 64
    for stage, (width, depth) in enumerate(((64, 3), (128, 4), (256, 6), (512, 3)), 1):
        first = Bottleneck(inputs, width, 1 if stage == 1 else 2)
        inputs = 4 * width
        rest = [Bottleneck(inputs, width, 1) for _ in range(depth - 1)]
        layers[f"layer{stage}"] = nn.Sequential(first, *rest)
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(inputs, 1000))
    return nn.Sequential(layers)


def build_network(work: Workload) -> Any:
    network = Gpt(work.gpt) if work.gpt else mnist_cnn() if work.name == "mnist" else resnet50()
    reset(network)
    return network


def reset(network: Any) -> None:
    first = first_gpt_value if isinstance(network, Gpt) else first_value
    for name, value in network.state_dict().items():
        value.copy_(torch.from_numpy(first(name, tuple(value.shape))))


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


def tune(device: str) -> None:
    torch.backends.cudnn.benchmark = True
    if device == "cpu":
        keep_freed_memory()
    else:
        torch.set_float32_matmul_precision("high")


def build_sgd(network: Any, fused: bool = True) -> Any:
    parameters = network.parameters()
    return torch.optim.SGD(parameters, LR, MOMENTUM, 0, WEIGHT_DECAY, fused=fused or None)


def build_step(
    work: Workload,
    forward: Callable[..., Any],
    sgd: Any,
    seed: int = 0,
    layout: Any = torch.channels_last,
    bfloat16: bool = False,
    graph: bool = False,
) -> Callable[[], Any]:
    """A function that trains on one batch and returns the loss."""
    device = sgd.param_groups[0]["params"][0].device
    images, labels = map(torch.from_numpy, work.data(seed))
    y = labels.to(device, torch.int64)
    if work.gpt:
        x = images.to(device, torch.int64)
    else:
        x = images.to(device, memory_format=layout, copy=True)

    def train() -> Any:
        sgd.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            logits = forward(x).float()
        loss = nn.functional.cross_entropy(logits, y)
        loss.backward()
        sgd.step()
        return logits.detach(), loss.detach()

    def train_gpt() -> Any:
        sgd.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            loss = forward(x, y)
        loss.backward()
        nn.utils.clip_grad_norm_(sgd.param_groups[0]["params"], CLIP_NORM, foreach=True)
        sgd.step()
        return loss.detach(), loss.detach()

    run = train_gpt if work.gpt else train
    run = as_cuda_graph(run) if graph else run

    def step() -> Any:
        if work.fed:
            x.copy_(images)
            y.copy_(labels)
        logits, loss = run()
        if work.fed:
            logits.cpu().numpy()
            loss.item()
        return loss

    return step


class Contender:
    def __init__(self, work: Workload, device: str, mode: str, precision: str) -> None:
        self._on_gpu = device == "cuda"
        tuned, graph = mode != "default", self._on_gpu and mode in ("graph", "compile")
        if tuned:
            tune(device)
        if precision == "fp32":
            torch.set_float32_matmul_precision("highest")
            torch.backends.cudnn.allow_tf32 = False
        layout = torch.channels_last if tuned else torch.contiguous_format
        network = build_network(work).to(device, memory_format=layout)
        forward = torch.compile(network) if mode == "compile" else network
        sgd = build_adamw(network, tuned, graph) if work.gpt else build_sgd(network, fused=tuned)
        self.step = build_step(work, forward, sgd, 0, layout, precision == "bf16", graph)
        if graph:  # Warming up has trained it.
            reset(network)
            for state in sgd.state.values():
                for each in state.values():
                    each.zero_()

    def steady_step(self) -> Any:
        """A capture of PyTorch's raises rather than fall back, so there is nothing to check."""
        return self.step()

    def number(self, loss: Any) -> float:
        return float(loss.item())

    def synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def peak_gpu_bytes(self) -> int:
        """Of one more step, since autotuning's workspaces are no part of a steady one."""
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return int(torch.cuda.max_memory_allocated())


def parallel(network: nn.Module, **options: Any) -> nn.parallel.DistributedDataParallel:
    """As in singa, each rank keeps its own running statistics. PyTorch 2.13 renamed that flag."""
    wrap = nn.parallel.DistributedDataParallel
    is_new = "forward_sync_buffers" in signature(wrap).parameters
    options["forward_sync_buffers" if is_new else "broadcast_buffers"] = False
    return wrap(network, gradient_as_bucket_view=True, **options)
