"""PyTorch's rows: over gloo on the CPU, and over NCCL on GPUs."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import jobs
import torch
from contenders import Images, Labels
from numpy.typing import NDArray
from torch import distributed, nn
from workloads import Workload, peer
from workloads.peer_gpt import build_adamw

from singa import opt


class Peer:
    def __init__(self, row: str, work: Workload, lr: float, device: str) -> None:
        self._device = device
        if device == "cuda":
            torch.cuda.set_device(opt.DistOpt().local_rank)
        peer.tune(device)
        self._network = peer.build_network(work).to(device, memory_format=torch.channels_last)
        self._forward, self._sgd = self._network, peer.build_sgd(self._network)
        self._sgd.param_groups[0]["lr"] = lr
        if work.gpt:
            self._sgd = build_adamw(self._network, fused=True, capturable=False)
        if row in ("ddp", "zero"):
            if not distributed.is_initialized():
                jobs.start_torch("nccl" if device == "cuda" else "gloo")
            # As in singa, each rank keeps its own running statistics.
            self._forward = nn.parallel.DistributedDataParallel(
                self._network, forward_sync_buffers=False, gradient_as_bucket_view=True
            )
        if row == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer  # It is slow to import.

            kind, settings = type(self._sgd), self._sgd.param_groups[0]
            taken = {key: settings[key] for key in signature(kind).parameters if key in settings}
            self._sgd = ZeroRedundancyOptimizer(
                optimizer_class=kind, parameters_as_bucket_view=bool(work.gpt), **taken
            )

    def steps(self, work: Workload) -> Callable[[], Any]:
        return peer.build_step(work, self._forward, self._sgd, jobs.world().rank)

    def train(self, images: Images, labels: Labels) -> None:
        self._sgd.zero_grad()
        targets = torch.from_numpy(labels).to(self._device, torch.int64)
        nn.functional.cross_entropy(self._forward(self._uploaded(images)), targets).backward()
        self._sgd.step()

    def predict(self, images: Images) -> NDArray[Any]:
        with torch.no_grad():
            logits: NDArray[Any] = self._network(self._uploaded(images)).cpu().numpy()
        return logits

    def _uploaded(self, images: Images) -> Any:
        return torch.from_numpy(images).to(self._device, memory_format=torch.channels_last)

    def synchronize(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    def bytes_sent(self) -> None:
        """PyTorch has no counter."""

    def weights(self) -> list[NDArray[Any]]:
        return [each.detach().cpu().numpy() for each in self._network.parameters()]
