"""What it costs a rank to agree with the others on one step, as the ranks of one host grow.

equal   all say the same, as in a steady step, so their signatures suffice
unequal each has a value of its own, so each sends a message to all the others

The time is the process's CPU time, which stays meaningful when ranks outnumber cores.
"""

import argparse
import multiprocessing
import statistics
import time
from typing import Any

import jobs

from singa import opt, singa_wrap

TOPIC = "backward_and_update of 161 parameters, 25557032 elements, in 11 groups"


def measure(holder: singa_wrap.NcclIdHolder, rank: int, size: int, steps: int) -> None:
    sgd = opt.DistOpt(opt.SGD(0.1, 0.9), holder, rank, size)
    group, sent = sgd.communicator.job.group, []
    channel: Any = group.channel
    send = channel.send

    def counted(peer: int, message: bytes) -> None:
        sent.append(peer)
        send(peer, message)

    channel.send, cells = counted, []
    for value in None, rank:
        report = [sgd.opt.shared_settings([]), value]
        group.gather("starting together")
        sent.clear()
        start = time.process_time()
        for _ in range(steps):
            group.gather(TOPIC, report)
        own = len(sent) / steps, (time.process_time() - start) / steps * 1e6
        everyones = zip(*group.gather("results", own), strict=True)
        cells += [f"{statistics.mean(each):.1f}" for each in everyones]
    if rank == 0:
        print(f"| {size} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=jobs.count, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--steps", type=jobs.count, default=500)
    args = parser.parse_args()
    print(f"| Ranks | Equal: messages | µs | Unequal: messages | µs |\n{'|---' * 5}|", flush=True)
    for size in args.ranks:
        holder = singa_wrap.NcclIdHolder()
        ranks = [
            multiprocessing.Process(target=measure, args=(holder, rank, size, args.steps))
            for rank in range(size)
        ]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()


if __name__ == "__main__":
    main()
