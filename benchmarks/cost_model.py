"""A model of a data-parallel step: check it against scaling.py's runs, then predict for GPUs.

Buckets cross one link in turn, each as soon as backward has filled it. A ring of N ranks takes

    2 (N - 1) * (latency + bytes / N / bandwidth)

for one. A step is as long as on one rank, plus whatever of the last exchange outlasts backward.
The model leaves out slow ranks, and the computation that an exchange takes from backward.
"""

import argparse
import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

TCP_PAYLOAD = 1448 / 1514  # Of an Ethernet frame.
TCP_LATENCY = 50e-6
BYTES = {"dense": 4, "no-overlap": 4, "half": 2 + 4 / 128}  # For each element.
GPUS = 8, 16, 32, 64, 128


class Link(NamedTuple):
    bytes_per_second: float
    latency: float

    def ring(self, size: float, ranks: int) -> float:
        return 2 * (ranks - 1) * (self.latency + size / ranks / self.bytes_per_second)


class Cluster(NamedTuple):
    """A ring within each host, and one between the hosts. `between` is a whole host's link."""

    within: Link
    between: Link
    per_host: int

    def exchange(self, size: float, ranks: int) -> float:
        local = min(ranks, self.per_host)
        return self.within.ring(size, local) + self.between.ring(size, ranks // local)


NVLINK, PCIE = Link(300e9, 2e-6), Link(12e9, 5e-6)
CLUSTERS = {
    "NVLink, 400 Gbit/s": Cluster(NVLINK, Link(45e9, 5e-6), 8),
    "NVLink, 100 Gbit/s": Cluster(NVLINK, Link(11e9, 10e-6), 8),
    "PCIe, 25 Gbit/s": Cluster(PCIE, Link(2.8e9, 30e-6), 8),
}


def step(alone: float, buckets: Sequence[Any], row: str, cluster: Cluster, ranks: int) -> float:
    """A bucket is its elements, and the share of `alone` left to backward when it is full."""
    free = -alone  # When the link is, counted from the end of backward.
    for elements, left in buckets:
        full = 0 if row == "no-overlap" else -left * alone
        free = max(free, full) + cluster.exchange(elements * BYTES[row], ranks)
    return alone + free


def bytes_per_second(rate: str) -> float:
    if not (parts := re.fullmatch(r"([\d.]+)([kmg])bit", rate.lower())):
        raise SystemExit(f"cannot read the rate {rate}; expected one like 100mbit")
    return float(parts[1]) * 1000.0 ** (1 + "kmg".index(parts[2])) / 8


def check(results: Sequence[Any]) -> None:
    print("| Network | Link | Row | Model, ms | Measured, ms | Error |\n" + "|---" * 6 + "|")
    for settings, run in ((each["settings"], run) for each in results for run in each["runs"]):
        if not settings["rate"] or run["ranks"] != 2 or "buckets" not in run:
            continue
        link = Link(bytes_per_second(settings["rate"]) * TCP_PAYLOAD, TCP_LATENCY)
        measured = {row: statistics.median(each) for row, each in run["seconds"].items()}
        for row in (row for row in BYTES if row in measured):
            model = step(measured["alone"], run["buckets"], row, Cluster(link, link, 1), 2)
            print(
                f"| {settings['workload']} | {settings['rate']} | {row} | {model * 1e3:,.1f}"
                f" | {measured[row] * 1e3:,.1f} | {model / measured[row] - 1:+.0%} |"
            )


def predict(buckets: Sequence[Any], alone: float) -> None:
    print(
        f"\nA prediction of ResNet-50's efficiency, at {alone * 1e3:g} ms a step on one GPU\n\n"
        f"| Assumed links | Mode | {' | '.join(f'{n} GPUs' for n in GPUS)} |\n"
        + "|---" * (len(GPUS) + 2)
        + "|"
    )
    for name, cluster in CLUSTERS.items():
        for row in "dense", "half":
            cells = (f"{alone / step(alone, buckets, row, cluster, n):.0%}" for n in GPUS)
            print(f"| {name} | {row} | {' | '.join(cells)} |")
    print()
    for name, (*links, per_host) in CLUSTERS.items():
        within, between = (f"{each[0] / 1e9:g} GB/s and {each[1] * 1e6:g} µs" for each in links)
        print(f"- {name}: {per_host} GPUs a host; {within} within it, {between} between hosts.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("results", type=Path, nargs="+", help="from scaling.py --json, with the row alone")
    add("--step-ms", type=float, default=15, help="assumed for ResNet-50 on one GPU")
    args = parser.parse_args()
    results = [json.loads(path.read_text()) for path in args.results]
    check(results)
    runs = [
        run
        for each in results
        if each["settings"]["workload"] == "resnet50"
        for run in each["runs"]
    ]
    buckets = next((run["buckets"] for run in runs if "buckets" in run), None)
    if buckets is None:
        parser.error("a prediction needs a run of resnet50, for when its buckets fill")
    predict(buckets, args.step_ms / 1e3)


if __name__ == "__main__":
    main()
