"""Data-parallel training, as a wrapper around any optimizer."""

from collections.abc import Iterable
from functools import partial
from numbers import Real

from singa._core.tensor import Tensor as Raw
from singa.autograd import engine
from singa.dist import launcher
from singa.dist.buckets import Scheduler
from singa.dist.collectives import start_sum
from singa.dist.communicator import Communicator
from singa.dist.rendezvous import NcclIdHolder
from singa.dist.replicas import Replicas
from singa.errors import ArgumentError
from singa.opt.base import Optimizer, check_pair
from singa.opt.sgd import SGD
from singa.tensor import Tensor


class _WhoSums:
    """In some training loops the program sums the gradients, and in others `update` must.

    The first `update` of a backward pass decides: it sums unless the program has called a
    collective since the pass began.
    """

    def __init__(self) -> None:
        self.begin_pass()

    def begin_pass(self) -> None:
        self._calls_before = Communicator.calls
        self._decision: bool | None = None

    def update_sums(self) -> bool:
        if self._decision is None:
            self._decision = Communicator.calls == self._calls_before
        return self._decision


_who_sums = _WhoSums()
engine.pass_listeners.append(_who_sums.begin_pass)


class DistOpt:
    """Every rank applies the mean of all ranks' gradients.

    The ranks are those of the MPI launcher, or with `nccl_id` the `world_size` processes that
    were given it. `gpu_num` and `gpu_per_node` are the classic names of `local_rank` and
    `world_size`. With `sync_params`, all adopt rank 0's value of a parameter at its first update.
    """

    def __init__(
        self,
        opt: Optimizer | None = None,
        nccl_id: NcclIdHolder | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        buffSize: int = 4194304,
        *,
        gpu_num: int | None = None,
        gpu_per_node: int | None = None,
        sync_params: bool = True,
    ) -> None:
        self.opt = SGD() if opt is None else opt
        if not isinstance(self.opt, Optimizer):
            raise ArgumentError(f"DistOpt wraps an opt.Optimizer, not {type(opt).__name__}")
        rank = gpu_num if local_rank is None else local_rank
        size = gpu_per_node if world_size is None else world_size
        if nccl_id is not None:
            self.communicator = Communicator(rank, size, nccl_id, buffSize)
        elif size in (None, 1) or launcher.started_several():
            self.communicator = Communicator(buffSize)
        else:
            raise ArgumentError(f"DistOpt: a world of {size} needs an nccl_id, or mpiexec")
        self.world_size = self.communicator.world_size
        self.global_rank = self.rank_in_global = self.communicator.global_rank
        self.local_rank = self.rank_in_local = self.communicator.local_rank
        self._replicas = Replicas(self.communicator.job, sync_params)
        self._scheduler = Scheduler(self.communicator.job, self._replicas)

    def __call__(self, loss: Tensor, retain_graph: bool = False) -> None:
        self.backward_and_update(loss, retain_graph=retain_graph)

    def backward_and_update(
        self, loss: Tensor, threshold: float | None = None, retain_graph: bool = False
    ) -> None:
        """One step, whose gradients travel while backward goes on.

        Gradients of up to `threshold` elements share an exchange. It only affects the speed.
        """
        if threshold is not None and not (isinstance(threshold, Real) and threshold >= 0):
            raise ArgumentError(f"threshold must be a number of elements, not {threshold!r}")
        backward = engine.BackwardPass(loss)
        differentiate = partial(backward.run, None, retain_graph=retain_graph)
        self._scheduler.step(backward.parameters, differentiate, self.opt.update_all, threshold)
        self.step()

    def update(self, param: Tensor, grad: Tensor) -> None:
        """Update with the mean gradient, summing `grad` first unless the program has."""
        check_pair(param, grad)
        gradient = grad.data
        if _who_sums.update_sums():
            gradient = gradient.Clone()
            what = f"update, for parameter {self._replicas.number(param)},"
            start_sum(self.communicator.job, [gradient], what)
        self._replicas.adopt([param])
        self.opt.update_all([(param, gradient)], 1 / self.world_size)

    def step(self) -> None:
        self.opt.step()

    def all_reduce(self, tensor: Raw | Tensor) -> None:
        self.communicator.synch(tensor)

    def fused_all_reduce(self, tensor: Iterable[Raw | Tensor], send: bool = True) -> None:
        self.communicator.fusedSynch(tensor, send)

    def wait(self) -> None:
        self.communicator.wait()
