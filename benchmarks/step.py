"""Time a training step of singa beside PyTorch's, on the same work, in one run.

mnist: the network of mnist_cnn.py, batch 64, SGD with momentum and weight decay. Every step
uploads a batch and reads the logits and the loss back, as that script does.

Each contender has a process of its own, and they take turns, round by round. All start from the
same weights, and their losses must agree.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from importlib import import_module, util
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

TORCH_MODES = {
    "cpu": ["default", "tuned", "compile"],
    "cuda": ["default", "tuned", "graph", "compile"],
}
CHECKED_STEPS = 8
LOSS_TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}  # Relative. GPUs convolve in TF32.


def serve(contender: str, device: str, requests: Connection) -> None:
    """Report the loss after a few steps; then time as many steps as are asked for."""
    library, _, mode = contender.partition(" ")
    step = import_module(f"mnist_{library}").build_step(device, mode)
    requests.send([step() for _ in range(CHECKED_STEPS)][-1])
    while steps := requests.recv():
        step()  # The other contenders have had the caches.
        start = time.perf_counter()
        for _ in range(steps):
            step()  # It reads the loss back, so a GPU has finished.
        requests.send((time.perf_counter() - start) * 1e3 / steps)


def race(contenders: list[str], args: argparse.Namespace) -> dict[str, list[float]]:
    spawn = multiprocessing.get_context("spawn")
    lines: dict[str, Any] = {}
    losses = {}
    for contender in contenders:
        lines[contender], theirs = spawn.Pipe()
        spawn.Process(target=serve, args=(contender, args.device, theirs)).start()
        theirs.close()
        losses[contender] = lines[contender].recv()
    times: dict[str, list[float]] = {contender: [] for contender in contenders}
    for _ in range(args.rounds):
        for contender, line in lines.items():
            time.sleep(0.05)  # Idle OpenMP threads spin for a while.
            line.send(args.steps)
            times[contender].append(line.recv())
    for line in lines.values():
        line.send(0)
    if not np.allclose(list(losses.values()), losses["singa"], LOSS_TOLERANCE[args.device], 0):
        sys.exit(f"the losses after {CHECKED_STEPS} steps differ: {losses}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=["mnist"])
    parser.add_argument("--device", choices=TORCH_MODES, help="default: a GPU if there is one")
    parser.add_argument("--modes", nargs="+", choices=TORCH_MODES["cuda"], help="PyTorch's")
    parser.add_argument("--threads", type=int, help="for all contenders; default: the cores")
    parser.add_argument("--steps", type=int, default=30, help="in each round")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if min(args.steps, args.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    if not util.find_spec("torch"):
        sys.exit("this benchmark compares with PyTorch, which is not installed")
    from singa import _host, device  # Not in PyTorch's processes.

    args.device = args.device or ("cuda" if device.get_num_gpus() else "cpu")
    threads = os.environ["OMP_NUM_THREADS"] = str(args.threads or _host.threads())
    peers = [f"torch {mode}" for mode in args.modes or TORCH_MODES[args.device]]
    times = race(["singa", *peers], args)

    print(f"{args.workload} on {args.device}, {threads} threads: ms a step, median (range)")
    medians = {contender: statistics.median(rounds) for contender, rounds in times.items()}
    for contender, rounds in times.items():
        print(f"{contender:14} {medians[contender]:8.3f}  ({min(rounds):.3f} to {max(rounds):.3f})")
    best = min(peers, key=medians.__getitem__)
    for peer in dict.fromkeys([best, *{"torch graph"}.intersection(peers)]):
        note = ", PyTorch's best" if peer == best else ""
        print(f"singa / {peer}{note}: {medians['singa'] / medians[peer]:.2f}")


if __name__ == "__main__":
    main()
