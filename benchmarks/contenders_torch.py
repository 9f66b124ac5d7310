"""PyTorch's rows: over gloo on the CPU, and over NCCL on GPUs."""

import argparse
import statistics
from collections.abc import Callable, Iterable
from inspect import signature
from typing import Any

import jobs
import torch
from contenders import Images, Labels, Tokens
from numpy.typing import NDArray
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from workloads import CLIP_NORM, Workload, peer
from workloads.peer_gpt import build_adamw

from singa import opt


class Peer:
    def __init__(self, row: str, work: Workload, lr: float, args: argparse.Namespace) -> None:
        self._device = device = args.device
        self._is_gpt = bool(work.gpt)
        if device == "cuda":
            torch.cuda.set_device(opt.DistOpt().local_rank)
        peer.tune(device)
        self._network = peer.build_network(work).to(device, memory_format=torch.channels_last)
        self._forward, self._sgd = self._network, peer.build_sgd(self._network)
        self.set_rate(lr)
        if work.gpt:
            self._sgd = build_adamw(self._network, fused=True, capturable=False)
        if row != "torch-alone":
            if not distributed.is_initialized():
                jobs.start_torch("nccl" if device == "cuda" else "gloo")
            # Over gloo, the hook's exchanges of two buckets can start in a different order on each
            # rank, which ends the job. So it gets one bucket.
            self._forward = peer.parallel(
                self._network,
                bucket_cap_mb=1 << 20 if row == "ddp-powersgd" else None,
            )
        if row == "ddp-powersgd":  # It compresses as early as it can. Ours does from the start.
            state = powerSGD_hook.PowerSGDState(
                None, args.powersgd_rank, start_powerSGD_iter=2, batch_tensors_with_same_shape=True
            )
            self._forward.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        if row == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer  # It is slow to import.

            kind, settings = type(self._sgd), self._sgd.param_groups[0]
            taken = {key: settings[key] for key in signature(kind).parameters if key in settings}
            self._sgd = ZeroRedundancyOptimizer(
                optimizer_class=kind, parameters_as_bucket_view=bool(work.gpt), **taken
            )

    def steps(self, work: Workload) -> Callable[[], Any]:
        return peer.build_step(work, self._forward, self._sgd, jobs.world().rank)

    def set_rate(self, lr: float) -> None:
        self._sgd.param_groups[0]["lr"] = lr

    def train(self, inputs: Images | Tokens, labels: Labels) -> None:
        self._sgd.zero_grad()
        targets = self._uploaded(labels)
        if self._is_gpt:
            self._forward(self._uploaded(inputs), targets).backward()
            nn.utils.clip_grad_norm_(self._network.parameters(), CLIP_NORM, foreach=True)
        else:
            nn.functional.cross_entropy(self._forward(self._uploaded(inputs)), targets).backward()
        self._sgd.step()

    def loss(self, batches: Iterable[tuple[Tokens, Tokens]]) -> float:
        with torch.no_grad():
            losses = [self._network(*map(self._uploaded, batch)).item() for batch in batches]
        return float(statistics.mean(losses))

    def predict(self, images: Images) -> NDArray[Any]:
        with torch.no_grad():
            logits: NDArray[Any] = self._network(self._uploaded(images)).cpu().numpy()
        return logits

    def _uploaded(self, array: Images | Labels) -> Any:
        values = torch.from_numpy(array)
        if values.is_floating_point():
            return values.to(self._device, memory_format=torch.channels_last)
        return values.to(self._device, torch.int64)

    def synchronize(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    def bytes_sent(self) -> None:
        """PyTorch has no counter."""

    def weights(self) -> list[NDArray[Any]]:
        return [each.detach().cpu().numpy() for each in self._network.parameters()]
