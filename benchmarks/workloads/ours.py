"""The workloads as a classic SINGA script writes them."""

import warnings
from collections.abc import Callable
from typing import Any, cast
from unittest import mock

from singa import autograd, device, layer, model, opt, tensor, zoo
from singa.backend.cuda.backend import CudaBackend
from singa.backend.cuda.capture import Graph
from singa.tensor import Tensor
from workloads import LR, MOMENTUM, WEIGHT_DECAY, Workload, first_value
from workloads.ours_gpt import Gpt, build_adamw


class MnistCnn(layer.Layer):
    def __init__(self) -> None:
        self.conv1, self.conv2 = autograd.Conv2d(1, 20, 5), autograd.Conv2d(20, 50, 5)
        self.linear1, self.linear2 = autograd.Linear(800, 500), autograd.Linear(500, 10)
        self.pool = autograd.MaxPool2d(2, 2)

    def forward(self, x: Tensor) -> Tensor:
        y = self.pool(autograd.relu(self.conv1(x)))
        y = self.pool(autograd.relu(self.conv2(y)))
        logits: Tensor = self.linear2(autograd.relu(self.linear1(autograd.flatten(y))))
        return logits


def build_network(work: Workload) -> layer.Layer:
    if work.gpt:
        return Gpt(work.gpt)
    network = MnistCnn() if work.name == "mnist" else zoo.resnet50()
    shapes = {key: each.shape for key, each in zoo.get_weights(network).items()}
    zoo.set_weights(network, {key: first_value(key, shape) for key, shape in shapes.items()})
    return network


def build_sgd() -> opt.SGD:
    return opt.SGD(LR, MOMENTUM, weight_decay=WEIGHT_DECAY)


def build_step(
    work: Workload,
    dev: device.Device,
    network: layer.Layer,
    update: Callable[[Tensor], Any],
    seed: int = 0,
    graph: bool = False,
) -> Callable[[], Tensor]:
    """A function that trains on one batch and returns the loss. `update` is given that loss."""
    images, labels = work.data(seed)
    x, y = tensor.from_numpy(images, dev), tensor.from_numpy(labels, dev)
    autograd.training = True

    def train(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits = network(x)
        loss = autograd.softmax_cross_entropy(logits, y)
        update(loss)
        return logits, loss

    def train_gpt(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        with autograd.record():
            loss = autograd.softmax_cross_entropy(network(x), y)
        update(loss)
        return loss, loss

    run = train_gpt if work.gpt else train
    run = model.graph(run) if graph else run

    def step() -> Tensor:
        if work.fed:
            x.copy_from_numpy(images)
            y.copy_from_numpy(labels)
        logits, loss = run(x, y)
        if work.fed:
            tensor.to_numpy(logits)
            tensor.to_numpy(loss)
        return loss

    return step


def exchanging_alone(gpu: device.Device, inner: opt.Optimizer) -> "opt.DistOpt":
    """A world of one that fills its buckets and calls NCCL, which it would otherwise skip."""
    from singa.dist.transport.nccl import NcclTransport

    sgd = opt.DistOpt(inner)
    job, backend = sgd.communicator.job, cast(CudaBackend, gpu.backend)
    job.transports[gpu] = NcclTransport(job.group, backend, job.hosts)
    return sgd


class Contender:
    """Modes: eager; graph, which a GPU replays; and nccl, a graph with DistOpt's exchanges."""

    def __init__(self, work: Workload, device_name: str, mode: str, precision: str) -> None:
        device.set_precision(precision)
        on_gpu, self._replays = device_name == "cuda", mode != "eager"
        self._dev = device.create_cuda_gpu() if on_gpu else device.create_cpu_device()
        if on_gpu and self._dev.id() < 0:
            raise RuntimeError("SINGA_DEVICE=cpu puts the CPU in the GPU's place")
        warnings.filterwarnings("error", ".* runs eagerly")  # It gives the reason.
        inner = build_adamw() if work.gpt else build_sgd()
        sgd = exchanging_alone(self._dev, inner) if mode == "nccl" else inner
        network, update = build_network(work), sgd.backward_and_update
        self.step = build_step(work, self._dev, network, update, graph=self._replays)

    def steady_step(self) -> Tensor:
        """A step that raises if it should be the replay of a graph and is not."""
        with mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay) as replay:
            loss = self.step()
        if self._replays and not replay.called:
            raise RuntimeError("the step fell back to eager execution")
        return loss

    def number(self, loss: Tensor) -> float:
        return float(tensor.to_numpy(loss)[0])

    def synchronize(self) -> None:
        self._dev.Sync()

    def peak_gpu_bytes(self) -> int:
        """The most that is allocated during one more step, as PyTorch counts it.

        What the step drops into our small cache in front of the pool still counts, against us.
        """
        backend = cast(CudaBackend, self._dev.backend)
        backend.block_cache.clear()
        cupy = backend.xp
        used, seen = cupy.get_default_memory_pool().used_bytes, []

        class Watcher(cupy.cuda.MemoryHook):  # type: ignore[misc, name-defined]
            name = "peak"

            def malloc_postprocess(self, **_: object) -> None:
                seen.append(used())

        with Watcher():
            self.step()
        return int(max(seen))
