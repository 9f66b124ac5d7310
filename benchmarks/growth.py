"""Check on two CPU ranks that time and memory grow no faster than the work, and that nothing leaks.

growth  a stack of linear layers, against one with 10 times the parameters or the tensors
leak    the MNIST network at batch 1, going through the exchange modes in turn: the first tenth of
        the steps against all of them. It fails if memory, objects or open files keep growing

Memory is the resident set, as Linux reports it.
"""

import argparse
import ctypes
import gc
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import contenders
import jobs
import numpy as np
from workloads import LR, WORKLOADS, ours

from singa import autograd, layer, opt, tensor

STACKS = {"parameters": ((8, 632), (8, 2000)), "tensors": ((100, 32), (1000, 32))}
"""The layers and the width, before and after."""

MODES = ["dense", "half", "topk", "threshold", "partial"]
ALLOWED = {"bytes": 1 << 20, "objects": 100, "files": 0}


def resident_bytes() -> int:
    if platform.libc_ver()[0] == "glibc":  # What malloc keeps would be counted, and then reused.
        ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def stack(layers: int, width: int) -> Callable[[], None]:
    sgd = opt.DistOpt(ours.build_sgd())
    linears = [layer.Linear(width, width) for _ in range(layers)]
    for each in linears:  # So that no depth makes the numbers vanish, which slows a CPU down.
        each.W.copy_from_numpy(np.eye(width, dtype=np.float32))
    sgd.opt.lr = 1e-6
    x = tensor.from_numpy(np.random.default_rng(sgd.global_rank).random((8, width), np.float32))
    labels = tensor.from_numpy(np.arange(8, dtype=np.int32))
    autograd.training = True

    def step() -> None:
        y = x
        for each in linears:
            y = each(y)
        sgd(autograd.softmax_cross_entropy(y, labels))

    return step


def growth(args: argparse.Namespace) -> dict[str, float]:
    stack(2, 16)()  # Libraries and transports are no part of either.
    steps, memory = {}, []
    for name, size in zip(("small", "large"), STACKS[args.case], strict=True):
        before, steps[name] = resident_bytes(), stack(*size)
        for _ in range(3):
            steps[name]()
        memory.append(resident_bytes() - before)
    seconds = jobs.take_turns(steps, args.rounds, 2, 1)
    ratios = [large / small for small, large in zip(*seconds.values(), strict=True)]
    return {"time": statistics.median(ratios), "memory": memory[1] / memory[0]}


def leak(args: argparse.Namespace) -> dict[str, Any]:
    rows = contenders.build(WORKLOADS["mnist"], LR / 10, args)
    work = WORKLOADS["mnist"]._replace(batch=1)
    steps = cycle([each.steps(work) for each in rows.values()])

    def after(count: int) -> dict[str, float]:
        start = time.perf_counter()
        for _ in range(count):
            next(steps)()
        seconds = time.perf_counter() - start
        gc.collect()
        objects, files = len(gc.get_objects()), len(os.listdir("/proc/self/fd"))
        return {"seconds": seconds, "bytes": resident_bytes(), "objects": objects, "files": files}

    after(10 * len(MODES))
    tenth, end = after(args.steps // 10), after(args.steps - args.steps // 10)
    contenders.require_agreement(rows)
    return {
        "time": 1 + end["seconds"] / tenth["seconds"],
        "memory": end["bytes"] / tenth["bytes"],
        "grown": {kind: max(jobs.world().allgather(end[kind] - tenth[kind])) for kind in ALLOWED},
    }


def measure(args: argparse.Namespace) -> dict[str, Any]:
    return leak(args) if args.case == "steps" else growth(args)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=jobs.count, default=10_000)
    parser.add_argument("--rounds", type=jobs.count, default=9)
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.set_defaults(threads=1, device="cpu", rows=MODES, share=0.01, least=0.05)
    args = parser.parse_args()
    if args.steps < 10:
        parser.error("--steps must be at least 10")
    print("| 10 times the | Time grows | Memory grows |\n|---|---|---|", flush=True)
    results = {}
    for case in *STACKS, "steps":
        found = jobs.launch("growth", argparse.Namespace(case=case, **vars(args)), 2)
        print(f"| {case} | {found['time']:.1f} times | {found['memory']:.2f} times |", flush=True)
        results[case] = found
    jobs.save(args.json, args, **results)
    grown = results["steps"]["grown"]
    changes = ", ".join(f"{amount:+,} {kind}" for kind, amount in grown.items())
    print(f"\nFrom step {args.steps // 10:,} to step {args.steps:,}: {changes}")
    if any(grown[kind] > ALLOWED[kind] for kind in ALLOWED):
        sys.exit("that is a leak")


if __name__ == "__main__":
    main()
