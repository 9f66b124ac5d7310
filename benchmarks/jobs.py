"""Starting ranks, and timing contenders in turn on them.

Every rank is one MPI process that holds all the contenders, PyTorch's too.
"""

import argparse
import gc
import json
import os
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
Work = Callable[[], object]


def launch(module: str, args: argparse.Namespace, ranks: int, rate: str | None = None) -> Any:
    """What rank 0's `module.measure(args)` returns. With a rate, the ranks are on two hosts."""
    beside_python = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    mpiexec = shutil.which("mpiexec", path=beside_python)
    if mpiexec is None:
        sys.exit("this benchmark needs mpiexec; singa's `mpi` extra has one")
    launcher = [str(HERE / "two_hosts.sh")] if rate else [mpiexec, "-n", str(ranks)]
    variables = {"OMP_NUM_THREADS": str(args.threads), "MPIEXEC": mpiexec, "LIMIT": "86400"}
    variables |= {"RATE": rate or "", "SLOTS": str(ranks // 2)}
    variables["GLOO_SOCKET_IFNAME"] = "eth0" if rate else "lo" if sys.platform == "linux" else "lo0"
    with tempfile.TemporaryDirectory() as folder:
        settings = json.dumps(vars(args), default=str)
        command = [*launcher, sys.executable, __file__, module, settings, folder]
        if subprocess.run(command, env=os.environ | variables).returncode:
            sys.exit("the ranks have failed")
        return json.loads(Path(folder, "result").read_text())


def world() -> Any:
    from mpi4py import MPI  # Importing it starts MPI.

    return MPI.COMM_WORLD


def start_torch(backend: str) -> None:
    from torch import distributed

    ranks = world()
    distributed.init_process_group(
        backend, Path(sys.argv[-1], "store").as_uri(), rank=ranks.rank, world_size=ranks.size
    )


def timed(work: Work, repeats: int, synchronize: Work = lambda: None) -> float:
    """Seconds a call on the slowest rank, all having started together."""
    synchronize()
    world().Barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return float(max(world().allgather(time.perf_counter() - start))) / repeats


def take_turns(
    contenders: Mapping[str, Work],
    rounds: int,
    repeats: int,
    warm_up: int,
    synchronize: Work = lambda: None,
) -> dict[str, list[float]]:
    """Each one's seconds a call in every round. A turn begins with `warm_up` calls, untimed."""
    gc.collect()
    gc.freeze()  # Or one contender's collections would walk the others' objects.
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            for _ in range(warm_up):
                contenders[name]()
            seconds[name].append(timed(contenders[name], repeats, synchronize))
    return seconds


def save(path: Path | None, args: argparse.Namespace, **results: Any) -> None:
    if path is None:
        return
    from singa import __version__
    from singa._runtime import cores

    machine = {"host": socket.gethostname(), "cpu": _cpu_name(), "cores": len(cores.cores())}
    versions = {"python": platform.python_version(), "singa": __version__}
    versions |= {
        name: each.version
        for name in ("torch", "mpich")
        for each in metadata.distributions(name=name)
    }
    content = {"settings": vars(args), "machine": machine, "versions": versions, **results}
    path.write_text(json.dumps(content, indent=1, default=str) + "\n")


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def _be_a_rank(module: str, settings: str, folder: str) -> None:
    import singa  # noqa: F401  It ends the job if this rank raises.

    result = import_module(module).measure(argparse.Namespace(**json.loads(settings)))
    if world().rank == 0:
        Path(folder, "result").write_text(json.dumps(result))
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
