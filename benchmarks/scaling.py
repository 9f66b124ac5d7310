"""Time a data-parallel step on 1 to N ranks, beside PyTorch's DDP, on one host or two.

The rows take turns in one job, from the same weights, and each rank has a batch of its own. The
losses of the dense rows and DDP must agree after an update, and at the end every row's ranks must
hold the same bits. A round's time is its slowest rank's; ratios are medians over the rounds.

efficiency  the time of `alone` over the row's
hidden      1 - (dense - alone) / exchange, where exchange is a sum of as many elements by itself
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import contenders
import jobs
import numpy as np
from workloads import LR, WORKLOADS, Workload, add_gpt_arguments, chosen, ours

from singa import device, opt, tensor
from singa._runtime import cores
from singa.autograd.engine import BackwardPass
from singa.dist.step.buckets import BucketPlan

DENSE = "dense", "no-fused-sgd", "no-overlap", "no-gradient-fusion", "sharded", "ddp", "zero"
LOSS_TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}  # Relative. GPUs convolve in TF32.
Rounds = dict[str, list[float]]


def measure(args: argparse.Namespace) -> dict[str, Any]:
    work = chosen(args)
    rows = contenders.build(work, LR, args)
    steps = {row: each.steps(work) for row, each in rows.items()}
    second_losses = {row: [float(step()) for _ in range(2)][1] for row, step in steps.items()}
    losses = {row: loss for row, loss in second_losses.items() if row in DENSE}
    if losses and np.ptp([*losses.values()]) > LOSS_TOLERANCE[args.device] * min(losses.values()):
        raise RuntimeError(f"the losses after one update differ: {losses}")
    results: dict[str, Any] = {}
    if isinstance(alone := rows.get("alone"), contenders.Ours):
        results["buckets"] = bucket_times(alone, work, min(args.steps, 15))
        steps["exchange"] = exchange(alone.dev, sum(size for size, _ in results["buckets"]))

    def synchronize() -> None:
        for each in rows.values():
            each.synchronize()

    before, warm_up = {row: each.bytes_sent() for row, each in rows.items()}, args.steps // 5
    results["seconds"] = jobs.take_turns(steps, args.rounds, args.steps, warm_up, synchronize)
    results["bytes"] = {
        row: ((rows[row].bytes_sent() or 0) - sent) / (args.rounds * (args.steps + warm_up))
        for row, sent in before.items()
        if sent is not None
    }
    contenders.require_agreement(rows)
    return results


def exchange(dev: device.Device, size: int) -> Callable[[], None]:
    sgd, vector = opt.DistOpt(), tensor.Tensor((size,), dev)

    def add() -> None:
        sgd.all_reduce(vector)
        sgd.wait()

    add()
    return add


def bucket_times(alone: contenders.Ours, work: Workload, repeats: int) -> list[tuple[int, float]]:
    """For the cost model: each bucket's elements, and the share of a step left to backward."""
    filled: list[tuple[int, float]] = []
    left = []

    def update(loss: tensor.Tensor) -> None:
        backward = BackwardPass(loss)
        plan, pairs = BucketPlan(backward.parameters, [], None), []
        for pair in backward.run(None, retain_graph=False):
            pairs.append(pair)
            if bucket := plan.filled_by.get(id(pair[0])):
                alone.synchronize()
                filled.append((bucket.size, time.perf_counter()))
        alone.sgd.opt.update_all(pairs)

    step = ours.build_step(work, alone.dev, alone.network, update)
    for _ in range(repeats):
        filled.clear()
        start = time.perf_counter()
        step()
        alone.synchronize()
        whole = time.perf_counter() - start
        left.append([(filled[-1][1] - moment) / whole for _, moment in filled])
    return [
        (size, float(share)) for (size, _), share in zip(filled, np.median(left, 0), strict=True)
    ]


def ratios(seconds: Rounds) -> dict[str, Any]:
    rounds = {row: np.array(each) for row, each in seconds.items()}
    found: dict[str, Any] = {"efficiency": {}, "over_ddp": {}}
    for row in (row for row in rounds if row in contenders.ROWS):
        alone = "torch-alone" if row in contenders.TORCH else "alone"
        if alone in rounds and row not in ("alone", "torch-alone"):
            found["efficiency"][row] = np.median(rounds[alone] / rounds[row])
        if "ddp" in rounds:
            found["over_ddp"][row] = np.median(rounds[row] / rounds["ddp"])
    if {"dense", "alone"} <= rounds.keys():
        found["hidden"] = 1 - np.median((rounds["dense"] - rounds["alone"]) / rounds["exchange"])
    return found


def show(run: dict[str, Any], args: argparse.Namespace) -> None:
    where = f"two hosts at {args.rate}" if args.rate else "one host"
    print(
        f"\n{args.workload}, batch {args.batch}, {run['ranks']} {args.device} rank(s) of"
        f" {args.threads} thread(s), {where}, {args.rounds} rounds of {args.steps} step(s)\n\n"
        "| Row | ms a step | Range | Efficiency | ÷ DDP | MB sent a step |\n" + "|---" * 6 + "|"
    )
    for row, rounds in run["seconds"].items():
        figures = (
            (run["efficiency"].get(row), ".1%"),
            (run["over_ddp"].get(row), ".2f"),
            (run["bytes"][row] / 1e6 if row in run["bytes"] else None, ".3f"),
        )
        print(
            f"| {row} | {statistics.median(rounds) * 1e3:,.2f}"
            f" | {min(rounds) * 1e3:,.2f} to {max(rounds) * 1e3:,.2f} | "
            + " | ".join("" if value is None else format(value, style) for value, style in figures)
            + " |"
        )
    if args.rate and "hidden" in run:
        rest = run["buckets"][0][1] * statistics.median(run["seconds"]["alone"])
        print(
            f"\n{run['hidden']:.0%} of the exchange is hidden."
            f" Backward goes on for {rest * 1e3:,.1f} ms after the first bucket is full."
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add("--device", choices=["cpu", "cuda"], help="default: GPUs if there are any")
    add("--ranks", type=jobs.count, nargs="+", help="default: 1, 2, 4... up to the GPUs or cores")
    add("--threads", type=jobs.count, default=1, help="of each rank, for all rows")
    add("--batch", type=jobs.count, help="of each rank; default: the workload's")
    contenders.add_arguments(parser, ["alone", "dense", "torch-alone", "ddp"])
    add("--steps", type=jobs.count, help="in each round; default: 20, or on a CPU 1 but for mnist")
    add("--rounds", type=jobs.count, default=9)
    add("--json", type=Path, help="write every round's times here")
    add_gpt_arguments(parser)
    args = parser.parse_args()
    args.device = args.device or ("cuda" if device.get_num_gpus() else "cpu")
    args.batch = chosen(args).batch
    args.steps = args.steps or (1 if args.workload != "mnist" and args.device == "cpu" else 20)
    most = device.get_num_gpus() if args.device == "cuda" else cores.threads() // args.threads
    counts = sorted({max(most, 1), *(1 << power for power in range(most.bit_length()))})
    args.ranks = args.ranks or ([2] if args.rate else counts)
    if args.rate and (args.device == "cuda" or any(ranks % 2 for ranks in args.ranks)):
        parser.error("--rate takes CPU ranks, as many on each of two hosts")
    contenders.require_torch(parser, args.rows)
    runs = []
    for ranks in args.ranks:
        run = {"ranks": ranks, **jobs.launch("scaling", args, ranks, args.rate)}
        runs.append(run | ratios(run["seconds"]))
        show(runs[-1], args)
        jobs.save(args.json, args, runs=runs)


if __name__ == "__main__":
    main()
