"""A rank that runs the functions which a test sends to it. See `support.ranks`."""

import multiprocessing
import os
import socket
import sys
from multiprocessing.connection import Client

import cloudpickle
import numpy as np

from singa import autograd, device, opt, singa_wrap, tensor


class Rank:
    def __init__(self, on_gpu, **place):
        self._place = place
        first = self.optimizer()
        self.index, self.size = first.global_rank, first.world_size
        self.device = (
            device.create_cuda_gpu_on(first.local_rank) if on_gpu else device.create_cpu_device()
        )

    def optimizer(self, inner=None, **settings):
        """By default each step subtracts the mean gradient itself."""
        return opt.DistOpt(inner or opt.SGD(1.0), **self._place, **settings)

    def tensor(self, array):
        return tensor.from_numpy(np.asarray(array), self.device)

    def parameter(self, array):
        result = self.tensor(array)
        result.stores_grad = True
        return result


def serve(address, transport, **place):
    if transport == "hosts":  # Odd and even ranks take themselves to be on two hosts.
        from mpi4py import MPI

        socket.gethostname = lambda: f"host{MPI.COMM_WORLD.rank % 2}"
    if transport == "gloo":
        socket.gethostname = lambda: f"host{int(os.environ['RANK']) % 2}"
    rank = Rank(transport == "nccl", **place)
    with Client(address) as test:
        test.send(rank.index)
        while request := test.recv_bytes():
            autograd.training = True
            test.send_bytes(cloudpickle.dumps(cloudpickle.loads(request)(rank)))


if __name__ == "__main__":
    _, address, transport, *children = sys.argv
    if children:
        size, holder = int(children[0]), singa_wrap.NcclIdHolder()
        for index in range(size):
            place = {"nccl_id": holder, "local_rank": index, "world_size": size}
            multiprocessing.Process(target=serve, args=(address, transport), kwargs=place).start()
    else:
        serve(address, transport)
