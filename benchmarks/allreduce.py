"""Time an in-place sum of float32 between the processes of one host, from 4 KB to 100 MB.

transport  singa's shared memory alone, which like MPI and gloo trusts the ranks to agree
singa      singa.dist.all_reduce and the wait for it, with its check that the ranks agree
DistOpt    DistOpt.all_reduce and wait, with the same check
MPI        the installed library's MPI_Allreduce
gloo       torch.distributed.all_reduce
copy       each rank copies the vector within its own memory

They take turns in one job. At the end each sums numbers that differ by rank, and every rank must
have the exact result.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from importlib import util
from pathlib import Path
from typing import Any

import jobs
import numpy as np
from numpy.typing import NDArray

from singa import dist, opt, tensor
from singa.dist.transport.host import HostTransport

SIZES = 4_096, 65_536, 1_724_320, 16_000_000, 100_000_000  # The third is the MNIST network's.


def contenders(
    sgd: opt.DistOpt, vector: tensor.Tensor, gloo: bool
) -> dict[str, Callable[[], object]]:
    """All sum the same memory."""
    from mpi4py import MPI

    array, transport = vector.data.write(), sgd.communicator.job.transport(vector.device)
    assert isinstance(transport, HostTransport)

    def public() -> None:
        dist.all_reduce(vector)
        vector.data.storage.settle()  # As any use of it does.

    def classic() -> None:
        sgd.all_reduce(vector)
        sgd.wait()

    sums: dict[str, Callable[[], object]] = {
        "transport": partial(transport.wire.sum, array, lambda: None),
        "singa": public,
        "DistOpt": classic,
        "MPI": partial(jobs.world().Allreduce, MPI.IN_PLACE, array),
    }
    if gloo:
        import torch

        sums["gloo"] = partial(torch.distributed.all_reduce, torch.from_numpy(array))
    return sums


def check(name: str, add: Callable[[], object], array: NDArray[np.float32]) -> None:
    rank, ranks = jobs.world().rank, jobs.world().size
    pattern = (np.arange(array.size, dtype=np.int32) % 251).astype(np.float32)
    array[...] = pattern * (rank + 1)
    add()
    if not np.array_equal(array, pattern * (ranks * (ranks + 1) // 2)):
        raise RuntimeError(f"{name} gave rank {rank} a wrong sum of {array.nbytes} bytes")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    from mpi4py import MPI

    sgd, seconds = opt.DistOpt(), {}
    if gloo := bool(util.find_spec("torch")):
        jobs.start_torch("gloo")
    for size in args.sizes:
        vector = tensor.zeros((-(-size // 4),))  # Zeros never overflow.
        array, sums = vector.data.write(), contenders(sgd, vector, gloo)
        copy = partial(np.copyto, np.empty_like(array), array)
        repeats = max(1, min(500, 50_000_000 // size))
        seconds[size] = jobs.take_turns(
            sums | {"copy": copy}, args.rounds, repeats, 1 + repeats // 10
        )
        for name, add in sums.items():
            check(name, add, array)
    return {"mpi": " ".join(map(str, MPI.get_vendor())), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=jobs.count, default=2)
    parser.add_argument("--sizes", type=jobs.count, nargs="+", default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=jobs.count, default=9)
    parser.add_argument("--json", type=Path, help="write every round's times here")
    parser.set_defaults(threads=1)
    args = parser.parse_args()
    if args.ranks < 2:
        parser.error("a sum needs at least 2 ranks")
    results = jobs.launch("allreduce", args, args.ranks)
    jobs.save(args.json, args, **results)

    names = [*next(iter(results["seconds"].values())), "transport ÷ MPI", "singa ÷ MPI"]
    print(f"{args.ranks} ranks, {results['mpi']}: µs a call, medians of {args.rounds} rounds\n")
    print(f"| Bytes | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for size, rounds in results["seconds"].items():
        medians = {name: statistics.median(each) for name, each in rounds.items()}
        cells = [f"{each * 1e6:,.1f}" for each in medians.values()]
        cells += [f"{medians[ours] / medians['MPI']:.2f}" for ours in ("transport", "singa")]
        print(f"| {int(size):,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
