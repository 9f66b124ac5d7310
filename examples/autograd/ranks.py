"""A process's part in a job, and how to start several of them with no MPI."""

import argparse
import multiprocessing
import os
import signal
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from cli import brief_errors

from singa import device, dist, layer, opt, singa_wrap, tensor
from singa.model import graph
from singa.tensor import Tensor

Optimizer = opt.SGD | opt.DistOpt
Program = Callable[[Optimizer, argparse.Namespace], None]
Results = TypeVar("Results")


def make_sgd(args: argparse.Namespace) -> opt.SGD:
    return opt.SGD(args.lr, momentum=0.9, weight_decay=1e-5)


@brief_errors()
def make_strategy(args: argparse.Namespace) -> dist.Strategy:
    """SINGA's own modes need none, since `Rank` calls SINGA's methods for them."""
    match getattr(args, "exchange", None):
        case "sharded":
            return dist.Sharded()
        case "powersgd":
            return dist.PowerSGD(rank=args.powersgd_rank)
        case "diloco":
            return dist.DiLoCo(
                args.diloco_every, args.diloco_lr, args.diloco_momentum, args.diloco_delay
            )
    return dist.Dense()


def start_ranks(program: Program, args: argparse.Namespace) -> None:
    nccl_id = singa_wrap.NcclIdHolder()
    for index in range(args.ranks):  # At exit this process waits for them, and fails if one does.
        multiprocessing.Process(target=_run, args=(program, args, nccl_id, index)).start()
    if args.checkpoint:
        for number in signal.SIGTERM, signal.SIGUSR1:
            signal.signal(number, _pass_on)


def _pass_on(number: int, _: object) -> None:
    for pid in filter(None, (child.pid for child in multiprocessing.active_children())):
        os.kill(pid, number)


def _run(
    program: Program, args: argparse.Namespace, nccl_id: singa_wrap.NcclIdHolder, index: int
) -> None:
    sgd = opt.DistOpt(make_sgd(args), nccl_id, index, args.ranks, strategy=make_strategy(args))
    program(sgd, args)


class Rank:
    """With a plain optimizer it is the only one."""

    def __init__(self, sgd: Optimizer, args: argparse.Namespace) -> None:
        self.sgd, self.args = sgd, args
        self.dist = sgd if isinstance(sgd, opt.DistOpt) else None
        self.index, self.count = (
            (self.dist.global_rank, self.dist.world_size) if self.dist else (0, 1)
        )
        gpu = self.dist.local_rank if self.dist else getattr(args, "device_id", 0)
        use_gpu = args.device == "cuda" or (args.device == "auto" and gpu != 0 and not self.dist)
        if args.device == "auto" and not use_gpu:  # GPUs only if every rank has its own.
            use_gpu = self.total(device.get_num_gpus() <= gpu) == [0]
        self.device = device.create_cuda_gpu_on(gpu) if use_gpu else device.create_cpu_device()
        if arithmetic := getattr(args, "arithmetic", None):
            device.set_precision(arithmetic)
        # The same parameters on every rank, but not the same shuffles.
        device.get_default_device().SetRandSeed(args.seed)
        self.random = np.random.default_rng([args.seed, self.index])

    def backward_and_update(self, loss: Tensor) -> None:
        if not self.dist or self.args.exchange not in ("half", "partial", "topk", "threshold"):
            self.sgd.backward_and_update(loss)
        elif self.args.exchange == "half":
            self.dist.backward_and_update_half(loss)
        elif self.args.exchange == "partial":
            self.dist.backward_and_partial_update(loss)
        else:
            top_k = self.args.exchange == "topk"
            self.dist.backward_and_sparse_update(loss, spars=self.args.spars, topK=top_k)

    def graphed(self, step: Callable[..., Results]) -> Callable[..., Results]:
        """A GPU records it and then replays it, so all that varies must be in its tensors."""
        return step if getattr(self.args, "no_graph", False) else graph(step)

    def reunite(self, model: layer.Layer) -> None:
        """Average the parameters, if the exchange mode has let the ranks drift apart."""
        if self.dist and self.args.exchange in ("partial", "diloco"):
            parameters = list(model.get_params().values())
            self.dist.average(parameters)

    def total(self, *values: float) -> list[float]:
        """Each value summed over the ranks."""
        sums = tensor.from_numpy(np.array(values, np.float32))
        if self.dist:
            self.dist.all_reduce(sums.data)
            self.dist.wait()
        return [float(each) for each in tensor.to_numpy(sums)]

    def print(self, *values: object) -> None:
        if self.index == 0:
            print(*values, flush=True)

    def announce(self, data: str) -> None:
        transport = self.dist.communicator.transport_name(self.device) if self.dist else "none"
        self.print(
            f"Device: {self.device}, ranks: {self.count}, transport: {transport}, data: {data}"
        )

    def report_traffic(self) -> None:
        if self.dist and self.count > 1:
            stats = self.dist.stats()
            self.print(
                f"Rank 0 sent {stats['bytes_sent']} bytes in {stats['exchanges']} exchanges"
                f" ({self.args.exchange}) and waited {stats['wait_seconds']:f}s,"
                f" {stats['wait_share']:.0%} of the time; {stats.advice}"
            )
