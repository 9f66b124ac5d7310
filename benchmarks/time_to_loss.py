"""Train a GPT on a text on two CPU ranks, and time each run to the first run's final loss.

A run is a row with its own flags, such as "diloco --steps 2500". All start from the same weights
and see the same batches, with AdamW at a rate that warms up and then follows a cosine. They take
turns, and the validation loss is measured after each turn, off the clock. plot_loss.py draws them.
"""

import argparse
import math
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import contenders
import jobs
import numpy as np
from contenders import Contender, Tokens
from workloads import add_gpt_arguments, chosen

from singa import dist

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

RANKS = 2
WARM_UP, VALIDATION = 0.1, 0.1  # The shares of the steps and of the text, as in train_gpt.py.
VALIDATION_BATCHES = 32
Windows = tuple[Tokens, Tokens]


class Point(NamedTuple):
    """The seconds and bytes count from the start. PyTorch does not count its bytes."""

    step: int
    seconds: float
    bytes_sent: float
    loss: float


def read_windows(args: argparse.Namespace) -> tuple[Windows, Windows]:
    """Those for training and for validation, in the tokens of train_gpt.py."""
    from text_common import read_text
    from train_gpt import new_tokenizer, windows

    text = read_text(Path(args.text), args.encoding)
    cut = round(len(text) * (1 - VALIDATION))
    tokenizer = new_tokenizer(text[:cut], args.vocabulary)
    return (
        windows(text[:cut], tokenizer, args.length, "training", 1),
        windows(text[cut:], tokenizer, args.length, "validation", 1),
    )


def rate(step: int, run: argparse.Namespace) -> float:
    rise = math.ceil(WARM_UP * run.steps)
    if step < rise:
        return float(run.lr * (step + 1) / rise)
    return float(run.lr * (0.55 + 0.45 * math.cos(math.pi * (step - rise) / (run.steps - rise))))


def train(
    contender: Contender, run: argparse.Namespace, training: Windows, validation: Windows
) -> Iterator[Point]:
    """It yields after each turn."""
    random = np.random.default_rng([run.seed, dist.rank()])
    spread = np.linspace(
        0, len(validation[0]) - 1, VALIDATION_BATCHES * RANKS * run.batch, dtype=int
    )
    own = spread.reshape(RANKS, VALIDATION_BATCHES, run.batch)[dist.rank()]
    held_out = [(validation[0][each], validation[1][each]) for each in own]
    step, seconds, sent = 0, 0.0, 0.0

    def take_step() -> None:
        nonlocal step
        drawn = random.integers(len(training[0]), size=run.batch)
        contender.set_rate(rate(step, run))
        contender.train(training[0][drawn], training[1][drawn])
        step += 1

    while count := min(run.turn, run.steps - step):
        before = contender.bytes_sent() or 0
        seconds += count * jobs.timed(take_step, count, contender.synchronize)
        sent += (contender.bytes_sent() or 0) - before
        yield Point(step, seconds, sent, jobs.world().allreduce(contender.loss(held_out)) / RANKS)


def measure(args: argparse.Namespace) -> dict[str, list[Point]]:
    data, built, running = read_windows(args), {}, {}
    for name, own in args.runs.items():
        run = argparse.Namespace(**own)
        (built[name],) = contenders.build(chosen(run), run.lr, run).values()
        running[name] = train(built[name], run, *data)
    curves: dict[str, list[Point]] = {name: [] for name in running}
    while turns := {name: point for name in running if (point := next(running[name], None))}:
        for name, point in turns.items():
            curves[name].append(point)
            if dist.rank() == 0:
                progress = f"step {point.step}, {point.seconds:.1f} s, loss {point.loss:.4f}"
                print(f"{name}: {progress}", file=sys.stderr)
    contenders.require_agreement(built)
    return curves


def report(curves: dict[str, list[Point]]) -> None:
    first = next(iter(curves))
    goal = curves[first][-1].loss
    times = {
        name: next((each.seconds for each in curve if each.loss <= goal), math.inf)
        for name, curve in curves.items()
    }
    print(f"| Run | Final loss | MB sent a step | ms a step | s to {goal:.4f} | ÷ {first} |")
    print("|---" * 6 + "|")
    for name, (*_, last) in curves.items():
        sent = f"{last.bytes_sent / last.step / 1e6:.3f}" if last.bytes_sent else ""
        pace, time = last.seconds / last.step * 1e3, times[name]
        reached = f"{time:.1f} | {time / times[first]:.3f}" if time < math.inf else "never | "
        print(f"| {name} | {last.loss:.4f} | {sent} | {pace:.1f} | {reached} |")


def main() -> None:
    of_a_run = argparse.ArgumentParser(add_help=False, usage='"ROW [FLAG ...]"')
    add = of_a_run.add_argument
    add("--steps", type=jobs.count, default=2000, help="of the whole schedule")
    add("--lr", type=float, default=3e-3, help="the highest rate")
    add("--seed", type=int, default=0, help="of the batches")
    add("--turn", type=jobs.count, default=100, help="steps between evaluations")
    contenders.add_settings(of_a_run)
    parser = argparse.ArgumentParser(description=__doc__, parents=[of_a_run])
    add = parser.add_argument
    add("text", type=Path, help="its last tenth is for validation")
    add(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a row of scaling.py, and the flags in which it differs",
    )
    add("--encoding", default="utf-8-sig", help="of the text")
    add("--rate", help="run on two hosts joined at this rate, such as 100mbit; needs root")
    add("--batch", type=jobs.count, default=8, help="of each rank")
    add("--json", type=Path, help="write the curves here")
    add_gpt_arguments(parser)
    parser.set_defaults(layers=2, width=128, heads=4, length=64, vocabulary=1024)
    parser.set_defaults(workload="gpt", threads=1, device="cpu")
    args = parser.parse_args()
    rows = [row for row in contenders.ROWS if row not in contenders.ALONE]
    of_a_run.add_argument("rows", nargs=1, choices=rows)
    args.runs = {
        run: vars(of_a_run.parse_args(shlex.split(run), argparse.Namespace(**vars(args))))
        for run in args.runs
    }
    contenders.require_torch(parser, [run["rows"][0] for run in args.runs.values()])
    curves = jobs.launch("time_to_loss", args, RANKS, args.rate)
    jobs.save(args.json, args, curves=curves)
    report({name: [Point(*each) for each in curve] for name, curve in curves.items()})


if __name__ == "__main__":
    main()
