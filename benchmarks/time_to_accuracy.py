"""Train the MNIST network on two CPU ranks until it reaches an accuracy, beside PyTorch's DDP.

Every row starts from the same weights and sees the same batches. They take turns, a few steps at a
time, and each is tested on all the test images after its turn, off the clock. At the end every
row's ranks must hold the same bits.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import contenders
import jobs
import numpy as np
from contenders import Contender, Images, Labels
from workloads import WORKLOADS

from singa import datasets

RANKS, BATCH = 2, 64


def batches(images: Images, labels: Labels, seed: int) -> Iterator[tuple[Images, Labels]]:
    random = np.random.default_rng(seed)
    while True:
        order = random.permutation(len(images))[: len(images) // (RANKS * BATCH) * RANKS * BATCH]
        for chosen in order.reshape(-1, RANKS, BATCH)[:, jobs.world().rank]:
            yield images[chosen], labels[chosen]


def accuracy(contender: Contender, images: Images, labels: Labels) -> float:
    own = np.arange(jobs.world().rank, len(images), RANKS)
    parts = np.array_split(own, -(-len(own) // BATCH))
    hits = sum(int((contender.predict(images[p]).argmax(1) == labels[p]).sum()) for p in parts)
    return float(jobs.world().allreduce(hits)) / len(images)


def race(args: argparse.Namespace, seed: int, *data: Any) -> dict[str, list[list[float]]]:
    """Each row's steps, seconds and accuracy after each of its turns."""
    rows = contenders.build(WORKLOADS["mnist"], args.lr, args)
    curves: dict[str, list[list[float]]] = {row: [[0, 0, 0]] for row in rows}
    feeds = {row: batches(data[0], data[1], seed) for row in rows}
    while running := [
        row
        for row, (*_, (steps, _, reached)) in curves.items()
        if reached < args.accuracy and steps < args.most_steps
    ]:
        for row in running:
            each, feed, (steps, seconds, _) = rows[row], feeds[row], curves[row][-1]
            seconds += args.every * jobs.timed(lambda: each.train(*next(feed)), args.every)  # noqa: B023
            curves[row].append([steps + args.every, seconds, accuracy(each, data[2], data[3])])
            if jobs.world().rank == 0:
                print(
                    "{}: step {}, {:.1f} s, {:.2%}".format(row, *curves[row][-1]), file=sys.stderr
                )
    contenders.require_agreement(rows)
    return {row: curve[1:] for row, curve in curves.items()}


def measure(args: argparse.Namespace) -> list[Any]:
    data = datasets.load_mnist(args.data)[:4]
    for each in contenders.build(
        WORKLOADS["mnist"], args.lr, args
    ).values():  # Kernels and connections.
        each.train(*next(batches(data[0], data[1], 0)))
    return [race(args, seed, *data) for seed in args.seeds]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of MNIST's four files")
    add("--accuracy", type=float, default=0.97)
    add("--lr", type=float, default=0.04, help="of all rows")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of the order of the batches")
    add("--every", type=jobs.count, default=25, help="steps between tests")
    add("--most-steps", type=jobs.count, default=2000, help="after which a row gives up")
    contenders.add_arguments(parser, ["ddp", "topk", "threshold"])
    add("--json", type=Path, help="write the curves here")
    parser.set_defaults(threads=1, device="cpu")
    args = parser.parse_args()
    if unfit := {"partial", *contenders.ALONE}.intersection(args.rows):
        parser.error(f"the ranks of {unfit.pop()} have no one model to test")
    contenders.require_torch(parser, args.rows)
    curves = jobs.launch("time_to_accuracy", args, RANKS, args.rate)
    ends = {row: [each[row][-1] for each in curves] for row in args.rows}
    seconds = {
        row: [spent if reached >= args.accuracy else None for _, spent, reached in each]
        for row, each in ends.items()
    }
    jobs.save(args.json, args, seconds=seconds, curves=curves)

    where = f"two hosts at {args.rate}" if args.rate else "one host"
    print(f"\nTo {args.accuracy:.0%} on {where}, with seeds {args.seeds}\n")
    print("| Row | Steps | Seconds | Mean ÷ DDP's |\n|---|---|---|---|")
    means = {row: statistics.mean(s or math.inf for s in each) for row, each in seconds.items()}
    for row, each in ends.items():
        steps = ", ".join(str(count) for count, _, _ in each)
        times = ", ".join(f"{spent:.1f}" if spent else "not reached" for spent in seconds[row])
        known = math.isfinite(means[row] + means.get("ddp", math.inf))
        ratio = f"{means[row] / means['ddp']:.2f}" if known else ""
        print(f"| {row} | {steps} | {times} | {ratio} |")


if __name__ == "__main__":
    main()
