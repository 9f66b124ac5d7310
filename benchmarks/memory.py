"""Measure a rank's optimizer state and peak memory, for a GPT with AdamW on CPU ranks.

Each strategy has a job of its own. Peak memory is the largest resident size of any rank's process,
which includes Python and the libraries.
"""

import argparse
import resource
import sys
from typing import Any

import jobs
from workloads import add_gpt_arguments, chosen, ours
from workloads.ours_gpt import build_adamw

from singa import device, opt, state


def measure(args: argparse.Namespace) -> dict[str, Any]:
    work, sgd = chosen(args), opt.DistOpt(build_adamw(), strategy=args.strategy)
    network = ours.build_network(work)
    step = ours.build_step(work, device.create_cpu_device(), network, sgd, sgd.global_rank)
    for _ in range(3):
        float(step())
    entries = (each for name in sgd.opt.state_names for each in sgd.get_states()[name].values())
    held = sum((e.values if isinstance(e, state.Shard) else e).memsize() for e in entries)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return {
        "parameters": sum(each.size() for each in network.get_params().values()),
        "state": max(jobs.world().allgather(held)),
        "peak": max(jobs.world().allgather(peak)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=jobs.count, default=4)
    parser.add_argument("--batch", type=jobs.count, default=1, help="of each rank")
    parser.add_argument("--strategies", nargs="+", default=["dense", "sharded"])
    add_gpt_arguments(parser)
    parser.set_defaults(workload="gpt", threads=1)
    args, first = parser.parse_args(), None
    print("| Strategy | Parameters | State, MB | ÷ the first | Peak, MB | ÷ the first |")
    print("|---" * 6 + "|")
    for strategy in args.strategies:
        args.strategy = strategy
        run = jobs.launch("memory", args, args.ranks)
        first = first or run
        cells = (
            f"{run[key] / 1e6:,.0f} | {run[key] / first[key]:.3f}" for key in ("state", "peak")
        )
        print(f"| {args.strategy} | {run['parameters']:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
