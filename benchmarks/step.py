"""Time a training step of singa beside PyTorch's, on the same work, in one run.

mnist     The network of mnist_cnn.py, batch 64. Every step uploads a batch and reads the logits
          and the loss back, as that script does.
resnet50  ResNet-50 on one batch of 224x224 images that stays on the device: 8 on the CPU, and 32
          on a GPU.
gpt       GPT-2's network with a tied output layer, on one batch of tokens. The row `products alone`
          is the floor: its matrix products as singa computes them, without those inside attention.

The first two use SGD with momentum and weight decay, and gpt uses AdamW with clipping.
Each contender has a process of its own, and they take turns, round by round. One that fails or
hangs is named, and the others go on. All start from the same weights, and their losses must agree.
A graph must be replayed, with the losses of the eager step. Memory is the most that a step has
allocated on the GPU, or on the CPU how much the process has grown at its peak since it imported
its library.
"""

import argparse
import json
import os
import statistics
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
from race import COMPILING_FACTOR, UNSTEADY_STEPS, Result, Rules, race
from reporting.machine import stand_in
from workloads import WORKLOADS, add_gpt_arguments, chosen

OUR_MODES = {"cpu": ["eager"], "cuda": ["eager", "graph", "nccl"]}
TORCH_MODES = {
    "cpu": ["default", "tuned", "compile"],
    "cuda": ["default", "tuned", "graph", "compile"],
}
COMPARED_STEPS = {"mnist": 8, "resnet50": 3, "gpt": 4}  # After more, rounding has grown.
CHECKED_REPLAYS = 4
REFERENCE = "singa eager"
FLOOR = "products alone"


def check_losses(results: dict[str, Result], rules: Rules) -> None:
    """Give a problem to each contender that does other work than our eager step."""
    exact = rules.precision == "fp32" or (rules.precision, rules.device) == ("tf32", "cpu")
    expected = results[REFERENCE].losses
    for name, result in results.items():
        if result.problem or name == FLOOR:
            continue
        is_ours = name.startswith("singa")
        steps = slice(None if is_ours else COMPARED_STEPS[rules.work.name])
        found = result.losses[steps]
        tolerance = np.full(len(found), 1e-5 if is_ours else 1e-3 if exact else 2e-2)
        if is_ours and rules.work.gpt and rules.device == "cuda":
            # A GPU adds to the gradients of attention and embeddings in any order. In bfloat16,
            # another order moved a loss by up to 1e-4 in 8 steps, and a step moves it by 1e-2.
            tolerance[1:] = 1e-3
        if not np.isfinite(found).all() or not (any(found) or stand_in()):
            result.problem = f"its losses are {found}"
        elif not expected:
            result.problem = f"its losses are unchecked, since {REFERENCE} has none"
        elif not np.allclose(found, expected[steps], tolerance, 0):
            result.problem = f"its losses are {found}, and those of {REFERENCE} {expected[steps]}"


def print_times(results: dict[str, Result]) -> None:
    print(f"{'':14} {'ms a step':>10} {'range':>22} {'peak MiB':>9} {'first step, s':>14}")
    for name, each in results.items():
        if each.problem:
            print(f"{name:14} {each.problem}")
            continue
        median, peak = statistics.median(each.rounds), each.peak_bytes >> 20 or ""
        spread = f"{min(each.rounds):.3f} to {max(each.rounds):.3f}"
        print(f"{name:14} {median:10.3f} {spread:>22} {peak:9} {each.first_step:14.1f}")


def print_ratios(results: dict[str, Result]) -> None:
    medians = {
        name: statistics.median(each.rounds) for name, each in results.items() if not each.problem
    }
    peers = [name for name in medians if name.startswith("torch")]
    best = min(peers, key=medians.__getitem__, default=None)
    for ours in (name for name in medians if name not in peers):
        for peer in peers:
            line = f"{ours} / {peer}: time {medians[ours] / medians[peer]:.2f}"
            if ours != FLOOR and results[ours].peak_bytes and results[peer].peak_bytes:
                line += f", memory {results[ours].peak_bytes / results[peer].peak_bytes:.2f}"
            print(line + " (PyTorch's best)" * (peer == best))
    if {"singa nccl", "singa graph"} <= medians.keys():
        ratio = medians["singa nccl"] / medians["singa graph"]
        print(f"singa nccl / singa graph: time {ratio:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--device", choices=TORCH_MODES, help="default: a GPU if there is one")
    parser.add_argument("--precision", choices=["tf32", "fp32", "bf16"], default="tf32")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--ours", nargs="+", choices=OUR_MODES["cuda"], help="modes beside eager")
    parser.add_argument("--modes", nargs="+", choices=TORCH_MODES["cuda"], help="PyTorch's")
    parser.add_argument("--threads", type=int, help="for all contenders; default: the cores")
    parser.add_argument("--steps", type=int, help="in each round: 30, or on a CPU 1 but for mnist")
    parser.add_argument("--rounds", type=int, default=9)
    meaning = f"seconds for a contender's turn, or {COMPILING_FACTOR} times as many to compile"
    parser.add_argument("--deadline", type=int, default=600, help=meaning)
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the results here")
    add_gpt_arguments(parser)
    args = parser.parse_args()
    counts = args.batch, args.steps, args.rounds, args.deadline
    if any(each is not None and each < 1 for each in counts):
        parser.error("--batch, --steps, --rounds and --deadline must be at least 1")
    from singa import device  # Not in PyTorch's processes.
    from singa._runtime import cores  # Not in PyTorch's processes.

    args.device = args.device or ("cuda" if device.get_num_gpus() else "cpu")
    work, setting = chosen(args), (args.workload, args.device)
    work = work._replace(batch=args.batch or {("resnet50", "cuda"): 32}.get(setting, work.batch))
    steps = args.steps or (1 if work.name != "mnist" and args.device == "cpu" else 30)
    checked = COMPARED_STEPS[work.name]
    if args.device == "cuda":
        checked = max(checked, UNSTEADY_STEPS + CHECKED_REPLAYS)
    elif set(args.ours or ()) - {"eager"}:
        parser.error("on the CPU, our only mode is eager")
    rules = Rules(work, args.device, args.precision, checked, args.rounds, steps, args.deadline)
    threads = os.environ["OMP_NUM_THREADS"] = str(args.threads or cores.threads())
    names = [REFERENCE, *(f"singa {mode}" for mode in args.ours or OUR_MODES[args.device])]
    names += [f"torch {mode}" for mode in args.modes or TORCH_MODES[args.device]]
    results = race(list(dict.fromkeys(names + [FLOOR] * bool(work.gpt))), rules)
    check_losses(results, rules)
    driver = stand_in() if args.device == "cuda" else None
    if args.json:
        contenders = {name: asdict(each) for name, each in results.items()}
        args.json.write_text(json.dumps({"stand_in": driver, "contenders": contenders}) + "\n")
    print(f"{work.name}, batch {work.batch}, {args.device}, {args.precision}, {threads} threads")
    if work.gpt:
        print(", ".join(f"{name} {size}" for name, size in work.gpt._asdict().items()))
    if driver:
        print(f"This ran over {driver}. These are not a GPU's times, so there are no ratios.")
    print_times(results)
    if not driver:
        print_ratios(results)
    if failed := [name for name, each in results.items() if each.problem]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
