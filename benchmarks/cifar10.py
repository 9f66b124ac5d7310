"""Train ResNet-18 on CIFAR-10 at 32 pixels on two CPU ranks, in each way of exchanging.

Every row, PyTorch's too, starts from the same weights and sees the same batches, with SGD whose
rate rises linearly to --lr and then falls to zero. The table gives the mean test accuracy of the
last three epochs, the bytes that rank 0 sent, and the time spent training, without evaluation.
It goes to standard output, and each epoch's figures to standard error.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from importlib import util
from pathlib import Path
from typing import Any, NamedTuple

import cifar10_work as recipe
from cli import EXCHANGES, Parser, brief_errors, fail, positive, seed

from singa import singa_wrap, tensor
from singa._runtime import cores

ROWS = *EXCHANGES, "torch"


class Epoch(NamedTuple):
    """One rank's. The bytes and seconds count from the start."""

    hits: int
    seen: int
    bytes_sent: int
    seconds: float


def make_trainer(row: str, work: recipe.Work, meeting_place: Any) -> recipe.Trainer:
    if row == "torch":
        from cifar10_torch import TorchTrainer

        return TorchTrainer(work, meeting_place)
    from cifar10_singa import SingaTrainer

    return SingaTrainer(work, row, meeting_place)


@brief_errors()
def run_rank(row: str, rank: int, args: argparse.Namespace, meeting_place: Any, pipe: Any) -> None:
    work = recipe.Work(rank, args)
    trainer, seconds = make_trainer(row, work, meeting_place), 0.0
    for _ in range(args.epochs):
        start = time.perf_counter()
        for images, labels in work.epoch(work.train):
            trainer.step(images, labels)
        trainer.end_epoch()
        seconds += time.perf_counter() - start
        hits = seen = 0
        for images, labels in work.epoch(work.test):
            hits += int((trainer.predict(images).argmax(axis=1) == tensor.to_numpy(labels)).sum())
            seen += labels.size()
        pipe.send(Epoch(hits, seen, trainer.bytes_sent(), seconds))
    trainer.close()


def run_row(row: str, args: argparse.Namespace, meeting_place: Any) -> str:
    spawn = multiprocessing.get_context("spawn")
    ranks, pipes, accuracies = [], [], []
    for rank in range(recipe.RANKS):
        ours, theirs = spawn.Pipe(duplex=False)
        arguments = row, rank, args, meeting_place, theirs
        ranks.append(spawn.Process(target=run_rank, args=arguments, daemon=True))
        ranks[-1].start()
        theirs.close()
        pipes.append(ours)
    for number in range(args.epochs):
        try:
            epochs: list[Epoch] = [pipe.recv() for pipe in pipes]
        except EOFError:
            fail(f"a rank of the row {row} has failed")
        accuracies.append(sum(each.hits for each in epochs) / sum(each.seen for each in epochs))
        seconds = max(each.seconds for each in epochs)
        print(f"{row}, epoch {number}: {accuracies[-1]:.2%} after {seconds:.1f} s", file=sys.stderr)
    for process in ranks:
        process.join()
    details = {"topk": f" {args.share:.0%}", "threshold": f" {args.threshold}", "torch": " DDP"}
    details |= {"powersgd": f" {args.powersgd_rank}", "diloco": f" {args.diloco_every}"}
    return (
        f"| {row}{details.get(row, '')} | {statistics.mean(accuracies[-3:]):.2%}"
        f" | {epochs[0].bytes_sent / 1e6:,.0f} MB | {seconds:.0f} s |"
    )


@brief_errors()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=ROWS, help="run in this order")
    parser.add_epochs(5, default_data="the download in this folder, or else in /tmp")
    parser.add_count("--batch-size", 256, "images per rank and step")
    add("--lr", type=positive(float), default=0.1, help="the highest learning rate")
    add("--share", type=positive(float), default=0.05, help="of the entries, for topk")
    add("--threshold", type=positive(float), default=0.05, help="the least magnitude sent")
    parser.add_strategy_settings()
    add("--seed", type=seed, default=0, help="of the weights and batches")
    args = parser.parse_args()
    if "torch" in args.rows and not util.find_spec("torch"):
        fail("the row torch needs PyTorch, which is not installed; choose others with --rows")
    if not (steps := recipe.Work(0, args).steps):
        fail(f"--batch-size {args.batch_size} is more than a rank's images")
    threads = os.environ["OMP_NUM_THREADS"] = str(max(1, cores.threads() // recipe.RANKS))

    print(
        f"ResNet-18, {recipe.RANKS} ranks of {threads} thread(s), {args.epochs} epochs of {steps}"
        f" steps, batch {args.batch_size} per rank, lr {args.lr}, seed {args.seed}\n\n"
        "| Exchange | Accuracy | Sent by a rank | Training time |\n|---|---|---|---|",
        flush=True,
    )
    for row in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            meeting_place = Path(folder, "store") if row == "torch" else singa_wrap.NcclIdHolder()
            print(run_row(row, args, meeting_place), flush=True)


if __name__ == "__main__":
    main()
