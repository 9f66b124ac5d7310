"""The host and the GPUs. Nothing here touches CUDA until a GPU is asked for."""

from __future__ import annotations

import operator
import os
import platform
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, ClassVar, NoReturn
from weakref import WeakSet

import numpy as np

from singa._core import tensor as _raw
from singa._core.storage import recording
from singa._runtime import cores, environment
from singa.backend.array import ArrayBackend
from singa.backend.cpu.backend import CpuBackend
from singa.backend.cuda import libraries as cuda
from singa.backend.cuda.backend import CudaBackend
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Key
from singa.errors import ArgumentError, DeviceError
from singa.profiling.timing import Profiler

_HOST_ID = -1
_KEYS_APART = 0x9E3779B97F4A7C15  # Odd, so no two ranks get one key.
_devices: WeakSet[Device] = WeakSet()


class Device:
    """There is one object for each device, so `==` and `is` agree.

    `device` makes the back end. Classic programs pass a Device to wrap it, and get that one back.
    """

    rank: ClassVar[int | None] = None
    """This process's, once it has joined a job of several."""

    def __new__(cls, id: int, device: Device | Callable[[Device], ArrayBackend]) -> Device:
        return device if isinstance(device, Device) else super().__new__(cls)

    def __init__(self, id: int, device: Device | Callable[[Device], ArrayBackend]) -> None:
        if not isinstance(device, Device):
            self._id: int = id
            self._graph_enabled = False
            self._random: np.random.Generator | None = None
            self.backend: ArrayBackend = device(self)
            self.profiler = Profiler(self.Sync)
            _devices.add(self)

    def __repr__(self) -> str:
        return "cpu" if self._id == _HOST_ID else f"cuda:{self._id}"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._id == _HOST_ID:
            return create_cpu_device, ()
        return create_cuda_gpu_on, (self._id,)

    @property
    def random(self) -> np.random.Generator:
        """Runs on the host for every device, so that a seed gives the same first weights on all.

        Unseeded, the host's starts from the same state in every process, and a GPU's does not.
        """
        if step := recording():
            step.fall_back("it draws random numbers on the host")
        return self._generator()

    @random.setter
    def random(self, generator: np.random.Generator) -> None:
        if step := recording():
            step.fall_back("it seeds a device")
        self._random = generator

    def _generator(self) -> np.random.Generator:
        if self._random is None:
            self._random = np.random.default_rng(0 if self._id == _HOST_ID else None)
        return self._random

    def noise(self) -> np.random.Generator:
        """For one draw, such as a dropout mask, in which the ranks of a job must differ.

        They each take 64 bits from `random`, so ranks that were seeded alike go on to draw the
        same weights, whatever their batches, and a checkpoint needs no other generator.
        """
        shared = self.random
        if self.rank is None:
            return shared
        return np.random.default_rng([shared.bit_generator.random_raw(), self.rank])

    def random_key(self) -> Key:
        """The same as 64 bits, from which a kernel makes as many numbers as it needs."""

        def draw() -> int:
            bits = int(self._generator().bit_generator.random_raw())
            return (bits + (self.rank or 0) * _KEYS_APART) % 2**64 - 2**63

        step = recording()
        if step is None:
            return Key(draw())
        bits = self._generator().bit_generator
        step.on_rollback(partial(setattr, bits, "state", bits.state))
        return Key(*step.live(draw, Key.pack))

    def id(self) -> int:
        return self._id

    def host(self) -> Device:
        return _host_device

    def Sync(self) -> None:
        self.backend.synchronize()

    def SetRandSeed(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def Reset(self) -> None:
        """Put the graph flag and the profiler back as they started."""
        self.Sync()
        self.ResetGraph()
        self._graph_enabled = False
        self.profiler.reset()

    # SINGA's devices queue work for replay while this flag is set. Ours run it when it is issued.

    def EnableGraph(self, enable: bool) -> None:
        self._graph_enabled = bool(enable)

    def graph_enabled(self) -> bool:
        return self._graph_enabled

    def RunGraph(self, serial: bool = False) -> None:
        """Nothing is left to run."""

    def ResetGraph(self) -> None:
        """Free the memory of this device's CUDA graphs, which are captured again when needed."""
        if isinstance(self.backend, CupyBackend):
            self.backend.release_graphs()

    # Profiling of the training steps of a Model.

    def SetVerbosity(self, verbosity: int) -> None:
        """Time nothing (0), forward and backward (1), each operation (2) or communication (3)."""
        self.profiler.set_verbosity(verbosity)

    def SetSkipIteration(self, skip_iteration: int) -> None:
        """Leave this many steps of warm-up untimed. The default is 5."""
        self.profiler.set_skip(skip_iteration)

    def PrintTimeProfiling(self) -> None:
        print(self.profiler.report(), end="")

    # The classic spellings.
    get_id, get_host, set_rand_seed, enable_graph = id, host, SetRandSeed, EnableGraph


_host_device = Device(_HOST_ID, CpuBackend)
_raw.use_as_default(_host_device)

default_device = _host_device
"""The default at the start. `get_default_device` follows `set_default_device`."""


def create_cpu_device() -> Device:
    return _host_device


def get_default_device() -> Device:
    return _raw.default()


def set_default_device(device: Device) -> None:
    if not isinstance(device, Device):
        raise ArgumentError(f"set_default_device: {device!r} is not a device")
    _raw.use_as_default(device)


def set_precision(precision: str) -> None:
    """As SINGA_PRECISION, for every device: "tf32", "fp32" or "bf16"."""
    if precision not in environment.PRECISIONS:
        choices = ", ".join(environment.PRECISIONS)
        raise ArgumentError(f"set_precision: {precision!r} is not one of {choices}")
    environment.chosen_precision = precision
    for device in _devices:
        device.backend.precision = precision


def get_precision() -> str:
    return _host_device.backend.precision


def get_num_gpus() -> int:
    """How many GPUs can be used. Counting starts CUDA, which a child forked later cannot use."""
    try:
        return 0 if environment.cpu_only() else cuda.count_gpus()
    except DeviceError:
        return 0


def get_gpu_ids() -> list[int]:
    return list(range(get_num_gpus()))


def create_cuda_gpu_on(device_id: int, set_default: bool = False) -> Device:
    """The GPU with this id, or the host under SINGA_DEVICE=cpu."""
    device_id = operator.index(device_id)
    if device_id < 0:
        raise DeviceError(f"there is no GPU {device_id}: ids start at 0")
    device = _host_device if environment.cpu_only() else _gpu(_usable_id(device_id))
    if set_default:
        set_default_device(device)
    return device


def create_cuda_gpu(set_default: bool = False) -> Device:
    return create_cuda_gpu_on(0, set_default)


def create_cuda_gpus_on(device_ids: Iterable[int]) -> list[Device]:
    return [create_cuda_gpu_on(device_id) for device_id in device_ids]


def create_cuda_gpus(num: int) -> list[Device]:
    return create_cuda_gpus_on(range(num))


def get_gpu_mem_size(id: int) -> tuple[int, int]:
    """Free and total bytes. What singa's own pool holds for reuse does not count as free."""
    device = create_cuda_gpu_on(id)
    if device is _host_device:
        page, pages = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_PHYS_PAGES")
        free = os.sysconf("SC_AVPHYS_PAGES") if "SC_AVPHYS_PAGES" in os.sysconf_names else pages
        return free * page, pages * page
    free, total = device.backend.xp.cuda.runtime.memGetInfo()
    return free, total


def device_query(id: int, verbose: bool = False) -> str:
    """A description of a GPU, which with `verbose` has every property that CUDA reports."""
    device = create_cuda_gpu_on(id)
    if device is _host_device:
        return f"Device id: {_HOST_ID}\nName: {platform.machine()} CPU (SINGA_DEVICE=cpu)\n"
    properties = device.backend.xp.cuda.runtime.getDeviceProperties(device.id())
    facts = {
        "Device id": device.id(),
        "Name": properties["name"].decode(),
        "Compute capability": f"{properties['major']}.{properties['minor']}",
        "Total global memory": properties["totalGlobalMem"],
        "Number of multiprocessors": properties["multiProcessorCount"],
    }
    if verbose:
        facts |= {key: value for key, value in properties.items() if not isinstance(value, bytes)}
    return "".join(f"{key}: {value}\n" for key, value in facts.items())


def enable_lazy_alloc(enable: bool) -> None:
    """Without effect: a tensor gets its memory, from a pool, when it is made."""


enbale_lazy_alloc = enable_lazy_alloc  # As the classic era spells it.


def create_opencl_device() -> NoReturn:
    raise DeviceError("singa has no OpenCL back end; use create_cuda_gpu or create_cpu_device")


get_num_opencl_platforms = get_num_opencl_devices = create_opencl_device


def _usable_id(device_id: int) -> int:
    try:
        count = cuda.count_gpus()
    except DeviceError as error:
        raise DeviceError(
            f"no usable GPU: {error}. Set SINGA_DEVICE=cpu to run this program on the CPU."
        ) from None
    if device_id < count or environment.share_gpu():
        return device_id % count
    ranks = f" for {cores.local_ranks} ranks" if cores.local_ranks > count else ""
    raise DeviceError(
        f"there is no GPU {device_id}: this host has {count} GPU{'s' * (count > 1)}{ranks}."
        " Set SINGA_SHARE_GPU=1 to let ranks share GPUs, or SINGA_DEVICE=cpu to run on the CPU."
    )


@cache
def _gpu(device_id: int) -> Device:
    return Device(device_id, CudaBackend)
