"""Time a training step of singa beside PyTorch's, on the same work, in one run.

mnist     The network of mnist_cnn.py, batch 64. Every step uploads a batch and reads the logits
          and the loss back, as that script does.
resnet50  ResNet-50 on one batch of 224x224 images that stays on the device: 8 on the CPU, and 32
          on a GPU.

Both use SGD with momentum and weight decay.
Each contender has a process of its own, and they take turns, round by round. All start from the
same weights, and their losses must agree. Memory is the peak of the GPU's, or on the CPU how
much the process has grown at its peak since it imported its library.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import time
from importlib import import_module, util
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from workloads import WORKLOADS, Workload

OUR_MODES = {"cpu": ["eager"], "cuda": ["eager", "graph", "nccl"]}
TORCH_MODES = {
    "cpu": ["default", "tuned", "compile"],
    "cuda": ["default", "tuned", "graph", "compile"],
}
MODULES = {"singa": "workloads.ours", "torch": "workloads.peer"}
CHECKED_STEPS = {"mnist": 8, "resnet50": 3}


class Result(NamedTuple):
    first_step: float  # Seconds from the start of the process to the end of that step.
    loss: float
    rounds: list[float]
    peak_bytes: int


def peak_host_bytes() -> int:
    """On Linux only. `getrusage` would start from the peak of the parent process."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(peak[1]) << 10 if peak else 0


def serve(name: str, work: Workload, args: argparse.Namespace, requests: Connection) -> None:
    """Report the first step and the loss after a few; then time as many as are asked for."""
    library, mode = name.split()
    module = import_module(MODULES[library])
    imported = peak_host_bytes()
    contender = module.Contender(work, args.device, mode, args.precision)
    requests.send(contender.number(contender.step()))
    losses = [contender.number(contender.step()) for _ in range(CHECKED_STEPS[work.name] - 1)]
    requests.send(losses[-1])
    while steps := requests.recv():
        if steps > 1:
            contender.step()  # The other contenders have had the caches.
        contender.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            contender.step()
        contender.synchronize()
        requests.send((time.perf_counter() - start) * 1e3 / steps)
    if args.device == "cpu":
        requests.send(peak_host_bytes() - imported)
    else:  # A graph's memory is in a pool of its own.
        requests.send(contender.peak_gpu_bytes() if mode in ("eager", "default", "tuned") else 0)


def race(names: list[str], work: Workload, args: argparse.Namespace) -> dict[str, Result]:
    spawn = multiprocessing.get_context("spawn")
    lines, results = {}, {}
    for name in names:
        lines[name], theirs = spawn.Pipe()
        start = time.perf_counter()
        spawn.Process(target=serve, args=(name, work, args, theirs)).start()
        theirs.close()
        lines[name].recv()
        results[name] = Result(time.perf_counter() - start, lines[name].recv(), [], 0)
    for _ in range(args.rounds):
        for name, line in lines.items():
            time.sleep(0.05)  # Idle OpenMP threads spin for a while.
            line.send(args.steps)
            results[name].rounds.append(line.recv())
    for name, line in lines.items():
        line.send(0)
        results[name] = results[name]._replace(peak_bytes=line.recv())
    return results


def check_losses(results: dict[str, Result], args: argparse.Namespace) -> None:
    exact = args.precision == "fp32" or (args.precision, args.device) == ("tf32", "cpu")
    losses = {name: result.loss for name, result in results.items()}
    if not np.allclose(list(losses.values()), losses["singa eager"], 1e-3 if exact else 2e-2, 0):
        sys.exit(f"the losses after {CHECKED_STEPS[args.workload]} steps differ: {losses}")


def report(results: dict[str, Result]) -> None:
    medians = {name: statistics.median(result.rounds) for name, result in results.items()}
    print(f"{'':14} {'ms a step':>10} {'range':>22} {'peak MiB':>9} {'first step, s':>14}")
    for name, (first_step, _, rounds, peak) in results.items():
        spread = f"{min(rounds):.3f} to {max(rounds):.3f}"
        print(
            f"{name:14} {medians[name]:10.3f} {spread:>22} {peak >> 20 or '':9} {first_step:14.1f}"
        )
    peers = [name for name in results if name.startswith("torch")]
    best = min(peers, key=medians.__getitem__)
    for ours in (name for name in results if name not in peers):
        for peer in peers:
            line = f"{ours} / {peer}: time {medians[ours] / medians[peer]:.2f}"
            if results[ours].peak_bytes and results[peer].peak_bytes:
                line += f", memory {results[ours].peak_bytes / results[peer].peak_bytes:.2f}"
            print(line + " (PyTorch's best)" * (peer == best))
    if "singa nccl" in medians:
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
    parser.add_argument("--modes", nargs="+", choices=TORCH_MODES["cuda"], help="PyTorch's")
    parser.add_argument("--threads", type=int, help="for all contenders; default: the cores")
    parser.add_argument("--steps", type=int, help="in each round: 30, or 1 of ResNet on the CPU")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if any(each is not None and each < 1 for each in (args.batch, args.steps, args.rounds)):
        parser.error("--batch, --steps and --rounds must be at least 1")
    if not util.find_spec("torch"):
        sys.exit("this benchmark compares with PyTorch, which is not installed")
    from singa import _host, device  # Not in PyTorch's processes.

    args.device = args.device or ("cuda" if device.get_num_gpus() else "cpu")
    work, setting = WORKLOADS[args.workload], (args.workload, args.device)
    work = work._replace(batch=args.batch or {("resnet50", "cuda"): 32}.get(setting, work.batch))
    args.steps = args.steps or (1 if setting == ("resnet50", "cpu") else 30)
    threads = os.environ["OMP_NUM_THREADS"] = str(args.threads or _host.threads())
    names = [f"singa {mode}" for mode in OUR_MODES[args.device]]
    names += [f"torch {mode}" for mode in args.modes or TORCH_MODES[args.device]]
    results = race(names, work, args)
    check_losses(results, args)
    print(f"{work.name}, batch {work.batch}, {args.device}, {args.precision}, {threads} threads")
    report(results)


if __name__ == "__main__":
    main()
