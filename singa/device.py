"""The host and the GPUs. Nothing here touches CUDA until a GPU is asked for."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any

import numpy as np

from singa import _host, _settings
from singa._core import tensor as _raw
from singa.backend import cuda
from singa.backend.array import ArrayBackend
from singa.backend.cpu import CpuBackend
from singa.errors import ArgumentError, DeviceError

_HOST_ID = -1


class Device:
    """There is one object for each device, so `==` and `is` agree."""

    def __init__(self, device_id: int, make_backend: Callable[[Device], ArrayBackend]) -> None:
        self._id = device_id
        self.backend = make_backend(self)

    def __repr__(self) -> str:
        return "cpu" if self._id == _HOST_ID else f"cuda:{self._id}"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._id == _HOST_ID:
            return create_cpu_device, ()
        return create_cuda_gpu_on, (self._id,)

    @cached_property
    def random(self) -> np.random.Generator:
        """Runs on the host for every device, so that a seed gives the same numbers on all.

        Unseeded, the host's starts from the same state in every process, and a GPU's does not.
        """
        return np.random.default_rng(0 if self._id == _HOST_ID else None)

    def id(self) -> int:
        return self._id

    def host(self) -> Device:
        return _host_device

    def Sync(self) -> None:
        self.backend.synchronize()

    def SetRandSeed(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)


_host_device = Device(_HOST_ID, CpuBackend)
_raw.use_as_default(_host_device)


def create_cpu_device() -> Device:
    return _host_device


def get_default_device() -> Device:
    return _raw.default()


def set_default_device(device: Device) -> None:
    if not isinstance(device, Device):
        raise ArgumentError(f"set_default_device: {device!r} is not a device")
    _raw.use_as_default(device)


def get_num_gpus() -> int:
    """How many GPUs can be used. Counting starts CUDA, which a child forked later cannot use."""
    try:
        return 0 if _settings.cpu_only() else cuda.count_gpus()
    except DeviceError:
        return 0


def get_gpu_ids() -> list[int]:
    return list(range(get_num_gpus()))


def create_cuda_gpu_on(device_id: int, set_default: bool = False) -> Device:
    """The GPU with this id, or the host under SINGA_DEVICE=cpu."""
    device_id = operator.index(device_id)
    if device_id < 0:
        raise DeviceError(f"there is no GPU {device_id}: ids start at 0")
    device = _host_device if _settings.cpu_only() else _gpu(_usable_id(device_id))
    if set_default:
        set_default_device(device)
    return device


def create_cuda_gpu(set_default: bool = False) -> Device:
    return create_cuda_gpu_on(0, set_default)


def create_cuda_gpus_on(device_ids: Iterable[int]) -> list[Device]:
    return [create_cuda_gpu_on(device_id) for device_id in device_ids]


def create_cuda_gpus(num: int) -> list[Device]:
    return create_cuda_gpus_on(range(num))


def _usable_id(device_id: int) -> int:
    try:
        count = cuda.count_gpus()
    except DeviceError as error:
        raise DeviceError(
            f"no usable GPU: {error}. Set SINGA_DEVICE=cpu to run this program on the CPU."
        ) from None
    if device_id < count or _settings.share_gpu():
        return device_id % count
    ranks = f" for {_host.local_ranks} ranks" if _host.local_ranks > count else ""
    raise DeviceError(
        f"there is no GPU {device_id}: this host has {count} GPU{'s' * (count > 1)}{ranks}."
        " Set SINGA_SHARE_GPU=1 to let ranks share GPUs, or SINGA_DEVICE=cpu to run on the CPU."
    )


@cache
def _gpu(device_id: int) -> Device:
    return Device(device_id, cuda.CudaBackend)
