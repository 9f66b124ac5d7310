"""A rank of cifar10.py in singa, which updates as the examples do."""

import argparse

import cifar10_work as recipe
import numpy as np
from numpy.typing import NDArray
from ranks import Rank, make_strategy

from singa import autograd, opt, singa_wrap, tensor
from singa.tensor import Tensor


class Rate(opt.DecayScheduler):
    def __init__(self, work: recipe.Work) -> None:
        super().__init__(work.rate(0))
        self.work = work

    def call(self, step: Tensor) -> Tensor:
        return Tensor((1,)).set_value(self.work.rate(int(tensor.to_numpy(step).item())))


class SingaTrainer:
    def __init__(self, work: recipe.Work, exchange: str, nccl_id: singa_wrap.NcclIdHolder) -> None:
        sgd = opt.SGD(Rate(work), recipe.MOMENTUM, weight_decay=recipe.WEIGHT_DECAY)
        spars = work.args.share if exchange == "topk" else work.args.threshold
        args = argparse.Namespace(**vars(work.args), device="cpu", exchange=exchange, spars=spars)
        self.sgd = opt.DistOpt(sgd, nccl_id, work.rank, recipe.RANKS, strategy=make_strategy(args))
        self.rank = Rank(self.sgd, args)
        self.network = work.network()

    def step(self, images: Tensor, labels: Tensor) -> None:
        autograd.training = True
        self.rank.backward_and_update(autograd.softmax_cross_entropy(self.network(images), labels))

    def end_epoch(self) -> None:
        self.rank.reunite(self.network)

    def predict(self, images: Tensor) -> NDArray[np.float32]:
        autograd.training = False
        return tensor.to_numpy(self.network(images))

    def bytes_sent(self) -> int:
        return int(self.sgd.stats()["bytes_sent"])

    def close(self) -> None:
        self.sgd.wait()
