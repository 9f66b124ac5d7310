"""Train a ResNet on CIFAR-10, in one process or across the ranks of mpiexec."""

import argparse

from cli import Parser, brief_errors
from ranks import Optimizer, Rank, make_sgd, make_strategy
from resnet import MODELS, resnet_flags
from training import batches_of, fit

from singa import datasets, opt

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


def cifar10_flags(description: str | None, epochs: int, exchange: str) -> Parser:
    parser = resnet_flags(description, lr=0.005)
    parser.add_epochs(epochs, default_data="the download in this folder, or else in /tmp")
    parser.add_checkpoint()
    parser.add_no_graph()
    parser.add_exchange(exchange)
    return parser


@brief_errors()
def train_cifar10(sgd: Optimizer, args: argparse.Namespace) -> None:
    rank = Rank(sgd, args)
    cifar = datasets.load_cifar10(args.data)
    size = f"{len(cifar.train_labels)} training and {len(cifar.test_labels)} test images"
    rank.announce(f"{cifar.path}, {size}")
    train, test = batches_of(cifar, rank, size=args.image_size, mean=MEAN, std=STD)
    fit(MODELS[args.model](num_classes=10), rank, train, test)


if __name__ == "__main__":
    args = cifar10_flags(__doc__, epochs=10, exchange="dense").parse_args()
    train_cifar10(opt.DistOpt(make_sgd(args), strategy=make_strategy(args)), args)
