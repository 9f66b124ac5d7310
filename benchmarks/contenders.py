"""One rank's network in each way of training it, by the name of its row in a table."""

import argparse
import hashlib
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    "powersgd": "dist.PowerSGD",
    "diloco": "dist.DiLoCo; time a multiple of --diloco-every steps",
    "ddp": "PyTorch's DistributedDataParallel: channels-last, fused SGD, malloc tuned",
    "zero": "ddp with ZeroRedundancyOptimizer",
    "ddp-powersgd": "ddp with its PowerSGD hook",
    "torch-alone": "ddp with no exchange",
}
ALONE = "alone", "lockstep", "torch-alone"
TORCH = "ddp", "zero", "ddp-powersgd", "torch-alone"
_DILOCO_SETTINGS = {"every": int, "delay": int, "lr": float, "momentum": float, "mix": float}

Images = NDArray[np.float32]
Labels = NDArray[np.int32]
Tokens = NDArray[np.int32]


class Contender(Protocol):
    def steps(self, work: Workload) -> Callable[[], Any]:
        """The workload's step, on this rank's own batch. It returns the loss."""

    def loss(self, batches: Iterable[tuple[Tokens, Tokens]]) -> float:
        """A GPT's mean loss, which leaves its training as it was. All ranks call this together."""

    def set_rate(self, lr: float) -> None: ...
    def train(self, inputs: Images | Tokens, labels: Labels) -> None: ...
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
    add_settings(parser)


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--powersgd-rank", type=jobs.count, default=4, help="ours and PyTorch's")
    for name, kind in _DILOCO_SETTINGS.items():
        add(f"--diloco-{name}", type=kind, help="default: DiLoCo's")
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

            contenders[row] = Peer(row, work, lr, args)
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


def _strategy(row: str, args: argparse.Namespace) -> dist.Strategy:
    if row == "powersgd":
        return dist.PowerSGD(args.powersgd_rank)
    if row == "diloco":
        given = {name: vars(args)[f"diloco_{name}"] for name in _DILOCO_SETTINGS}
        return dist.DiLoCo(**{name: value for name, value in given.items() if value is not None})
    if row == "sharded":
        return dist.Sharded()
    return WithoutOverlap() if row == "no-overlap" else dist.Dense()


class Ours:
    def __init__(self, row: str, work: Workload, lr: float, args: argparse.Namespace) -> None:
        usual = build_adamw() if work.gpt else opt.SGD(lr, MOMENTUM, 0, WEIGHT_DECAY)
        inner = UnfusedSgd(lr) if row == "no-fused-sgd" else usual
        self.row, self._strategy = row, _strategy(row, args)
        self.sgd = sgd = opt.DistOpt(inner, strategy=self._strategy)
        on_gpu = args.device == "cuda"
        self.dev = (
            device.create_cuda_gpu_on(sgd.local_rank) if on_gpu else device.create_cpu_device()
        )
        self.network = ours.build_network(work)
        self._parameters = list(self.network.get_params().values())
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

    def set_rate(self, lr: float) -> None:
        self.sgd.opt.lr = lr

    def train(self, inputs: Images | Tokens, labels: Labels) -> None:
        autograd.training = True
        with autograd.record():
            loss = self._loss(inputs, labels)
        self._update(loss)

    def loss(self, batches: Iterable[tuple[Tokens, Tokens]]) -> float:
        autograd.training = False
        own = [(each, each.clone()) for each in self._parameters]
        self._reunite()
        mean = statistics.mean(self._loss(*batch).item() for batch in batches)
        for parameter, values in own:
            parameter.copy_data(values)
        return float(mean)

    def _loss(self, inputs: Images | Tokens, labels: Labels) -> Tensor:
        x, y = tensor.from_numpy(inputs, self.dev), tensor.from_numpy(labels, self.dev)
        return autograd.softmax_cross_entropy(self.network(x), y)

    def _reunite(self) -> None:
        if self.row in ("partial", "diloco"):
            self.sgd.average(self.network)

    def predict(self, images: Images) -> NDArray[Any]:
        autograd.training = False
        return tensor.to_numpy(self.network(tensor.from_numpy(images, self.dev)))

    def synchronize(self) -> None:
        """Also for what a strategy leaves travelling after a step, or that would be free."""
        changes = getattr(self._strategy, "changes", {})
        for each in *self._parameters, *changes.values():
            each.data.storage.settle()
        self.dev.Sync()

    def bytes_sent(self) -> float:
        self.synchronize()  # Only finished exchanges count.
        return self.sgd.stats()["bytes_sent"]

    def weights(self) -> list[NDArray[Any]]:
        self._reunite()
        return [tensor.to_numpy(each) for each in self._parameters]
