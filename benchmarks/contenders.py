"""One rank's network in each way of training it, by the name of its row in a table."""

import argparse
import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import util
from typing import Any, Protocol

import jobs
import numpy as np
from numpy.typing import NDArray
from workloads import MOMENTUM, WEIGHT_DECAY, Workload, ours
from workloads.ours_gpt import build_adamw

from singa import autograd, device, dist, opt, tensor
from singa.tensor import Tensor

ROWS = {
    "alone": "singa with no exchange: as many independent processes",
    "lockstep": "alone, with a barrier after each step: what waiting for the slowest rank costs",
    "dense": "backward_and_update",
    "no-fused-sgd": "dense, with SGD written in tensor operations",
    "no-overlap": "dense, with every exchange after backward",
    "no-gradient-fusion": "dense, with an exchange for each tensor",
    "half": "backward_and_update_half",
    "partial": "backward_and_partial_update",
    "topk": "backward_and_sparse_update of the largest --share",
    "threshold": "backward_and_sparse_update of magnitudes from --least",
    "sharded": "dist.Sharded()",
    "powersgd": "dist.PowerSGD(rank=4)",
    "diloco": "dist.DiLoCo(every=50); time a multiple of 50 steps",
    "ddp": "PyTorch's DistributedDataParallel: channels-last, fused SGD, malloc tuned",
    "zero": "the same with ZeroRedundancyOptimizer",
    "torch-alone": "the same with no exchange",
}
ALONE, TORCH = ("alone", "lockstep", "torch-alone"), ("ddp", "zero", "torch-alone")

Images = NDArray[np.float32]
Labels = NDArray[np.int32]


class Contender(Protocol):
    def steps(self, work: Workload) -> Callable[[], Any]:
        """The workload's step, on this rank's own batch. It returns the loss."""

    def train(self, images: Images, labels: Labels) -> None: ...
    def predict(self, images: Images) -> NDArray[Any]: ...
    def synchronize(self) -> None: ...
    def bytes_sent(self) -> float | None: ...

    def weights(self) -> list[NDArray[Any]]:
        """All ranks call this together, and should get the same."""


def add_arguments(parser: argparse.ArgumentParser, rows: Sequence[str]) -> None:
    parser.epilog = "rows:\n" + "\n".join(f"  {row:20}{what}" for row, what in ROWS.items())
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=rows, metavar="ROW", help=" ".join(rows))
    add("--rate", help="run on two hosts joined at this rate, such as 1gbit or 100mbit; needs root")
    add("--share", type=float, default=0.04, help="of the entries, for topk")
    add("--least", type=float, default=0.02, help="the least magnitude sent, for threshold")


def require_torch(parser: argparse.ArgumentParser, rows: Sequence[str]) -> None:
    if not set(TORCH).isdisjoint(rows) and not util.find_spec("torch"):
        parser.error("PyTorch is not installed; leave its rows out of --rows")


def build(work: Workload, lr: float, args: argparse.Namespace) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {}
    for row in args.rows:
        if row in TORCH:
            from contenders_torch import Peer

            contenders[row] = Peer(row, work, lr, args.device)
        else:
            contenders[row] = Ours(row, work, lr, args)
    return contenders


def require_agreement(contenders: Mapping[str, Contender]) -> None:
    for row, contender in contenders.items():
        digest, weights = hashlib.sha256(), contender.weights()
        for each in weights:
            digest.update(each.tobytes())
        if not all(np.isfinite(each).all() for each in weights):
            raise RuntimeError(f"the weights of {row} are not finite")
        if row not in ALONE and len(set(jobs.world().allgather(digest.digest()))) > 1:
            raise RuntimeError(f"the ranks of {row} have ended with different weights")


class UnfusedSgd(opt.Optimizer):
    def __init__(self, lr: float) -> None:
        super().__init__(lr)
        self._rate, self._moments = lr, dict[str, Tensor]()

    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        if param_name not in self._moments:
            self._moments[param_name] = param_value.clone().set_value(0)
        moment = self._moments[param_name]
        tensor.axpy(WEIGHT_DECAY, param_value, param_grad)
        moment *= MOMENTUM
        moment += param_grad
        tensor.axpy(-self._rate, moment, param_value)


class WithoutOverlap(dist.Dense):
    def send(self, bucket: dist.Bucket, step: dist.Step) -> None:
        """Not yet."""

    def finish(self, step: dist.Step) -> None:
        for bucket in step.buckets:
            super().send(bucket, step)
        super().finish(step)


def _then_meet(optimizer: opt.Optimizer, loss: Tensor) -> None:
    optimizer.backward_and_update(loss)
    loss.device.Sync()
    jobs.world().Barrier()


class Ours:
    def __init__(self, row: str, work: Workload, lr: float, args: argparse.Namespace) -> None:
        usual = build_adamw() if work.gpt else opt.SGD(lr, MOMENTUM, 0, WEIGHT_DECAY)
        inner = UnfusedSgd(lr) if row == "no-fused-sgd" else usual
        named = row if row in ("sharded", "powersgd", "diloco") else "dense"
        strategy = WithoutOverlap() if row == "no-overlap" else named
        self.row, self.sgd = row, (sgd := opt.DistOpt(inner, strategy=strategy))
        on_gpu = args.device == "cuda"
        self.dev = (
            device.create_cuda_gpu_on(sgd.local_rank) if on_gpu else device.create_cpu_device()
        )
        self.network = ours.build_network(work)
        sparse = partial(sgd.backward_and_sparse_update, threshold=None)
        updates: dict[str, Callable[[Tensor], None]] = {
            "alone": inner.backward_and_update,
            "lockstep": partial(_then_meet, inner),
            "no-gradient-fusion": partial(sgd.backward_and_update, threshold=0),
            "half": sgd.backward_and_update_half,
            "partial": partial(sgd.backward_and_partial_update, threshold=None),
            "topk": partial(sparse, spars=args.share, topK=True),
            "threshold": partial(sparse, spars=args.least),
        }
        self._update = updates.get(row, sgd.backward_and_update)

    def steps(self, work: Workload) -> Callable[[], Any]:
        return ours.build_step(work, self.dev, self.network, self._update, self.sgd.global_rank)

    def train(self, images: Images, labels: Labels) -> None:
        autograd.training = True
        x, y = tensor.from_numpy(images, self.dev), tensor.from_numpy(labels, self.dev)
        self._update(autograd.softmax_cross_entropy(self.network(x), y))

    def predict(self, images: Images) -> NDArray[Any]:
        autograd.training = False
        return tensor.to_numpy(self.network(tensor.from_numpy(images, self.dev)))

    def synchronize(self) -> None:
        self.dev.Sync()

    def bytes_sent(self) -> float:
        return self.sgd.stats()["bytes_sent"]

    def weights(self) -> list[NDArray[Any]]:
        if self.row in ("partial", "diloco"):
            self.sgd.average(self.network)
        return [tensor.to_numpy(each) for each in self.network.get_params().values()]
