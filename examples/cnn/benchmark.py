"""Time whole training steps of a ResNet, through the Model API, on one random batch."""

import argparse
import time

import autograd_examples  # noqa: F401
from cli import brief_errors
from networks import Classifier
from ranks import Rank, make_sgd
from resnet import MODELS, resnet_flags
from throughput import random_batch
from training import progress

from singa import opt


@brief_errors()
def measure(args: argparse.Namespace) -> None:
    sgd = opt.DistOpt(make_sgd(args)) if args.dist else make_sgd(args)
    rank = Rank(sgd, args)
    rank.device.SetVerbosity(args.verbosity)
    x, y = random_batch(rank)
    model = Classifier(MODELS[args.model](), sgd)
    model.compile([x], use_graph=not args.no_graph, sequential=args.dist)
    model(x, y)  # The first step also chooses the kernels.

    rank.device.Sync()
    start = time.perf_counter()
    for _ in progress(range(args.steps), args.steps, rank):
        model(x, y)
    rank.device.Sync()
    seconds = time.perf_counter() - start
    rank.print(f"Throughput = {rank.count * args.batch_size * args.steps / seconds} per second")
    rank.print(f"TotalTime={seconds}\nTotal={seconds / args.steps}")
    if rank.index == 0:
        rank.device.PrintTimeProfiling()


if __name__ == "__main__":
    parser = resnet_flags(__doc__, lr=0.1)
    parser.add_argument("--dist", action="store_true", help="across the ranks of mpiexec")
    parser.add_argument("--no-graph", action="store_true", help="compile without use_graph")
    parser.add_argument("--verbosity", type=int, choices=range(4), default=0, help="of the profile")
    parser.add_count("--steps", 100, "timed steps")
    measure(parser.parse_args())
