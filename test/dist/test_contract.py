"""The contract of `singa.dist`: every collective, on every transport and in a world of one."""

import time
from threading import Event

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import jobs
from support.exchange import assert_identical, loss_with, normal, selected, values
from support.ranks import TRANSPORTS, worlds

from singa import autograd, dist, tensor
from singa.dist.control.waiting import Deadline
from singa.dist.host import HostTransport, Wire
from singa.dist.transport import network, poll
from singa.errors import ArgumentError, DistributedError

TYPES = "float32", "float16", "int32"
# Around what rides with a signature, and beyond a chunk of shared memory and of the pipeline.
SIZES = 0, 1, 1001, 9001, 700_001
REDUCTIONS = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}
everywhere = worlds(transports=TRANSPORTS)


def term(index, shape, dtype="float32"):
    """Whole numbers that differ by rank and by place. Each type holds them and their sums."""
    places = np.arange(np.prod(shape)).reshape(shape)
    return ((places * (index + 3)) % 23 * 12 - 12 * 4**index % 132).astype(dtype)


def terms(rank, shape, dtype="float32"):
    return np.array([term(index, shape, dtype) for index in range(rank.size)])


def check(result, expected):
    assert_array_equal(tensor.to_numpy(result), expected, strict=True)


def window(whole, start, size):
    return tensor.from_raw_tensor(whole.data.window(start, (size,)))


@everywhere
def test_places(ranks):
    def places(rank):
        return dist.rank(), dist.local_rank(), dist.world_size(), dist.contributors()

    hosts, size = 2 if ranks.transport in ("hosts", "gloo") else 1, ranks.size
    assert ranks(places) == [(i, i // hosts, size, size) for i in range(size)]


@everywhere
def test_a_local_sum_is_of_the_ranks_of_one_host(ranks):
    def total(rank):
        sgd, hosts = rank.optimizer(), 2 if ranks_are_apart else 1
        here = slice(rank.index % hosts, None, hosts)
        assert dist.local_world_size() == len(range(rank.size)[here])
        for shape, dtype in ((0,), "float32"), ((3, 5), "float16"), ((9001,), "float32"):
            t = rank.tensor(term(rank.index, shape, dtype).T.copy())
            t = t.T() if len(shape) > 1 else t
            dist.all_reduce_local(t)
            check(t, terms(rank, shape, dtype)[here].sum(0))
        assert sgd.stats()["bytes_sent"] == 0

    ranks_are_apart = ranks.transport in ("hosts", "gloo")
    ranks(total)


@worlds(3, transports=["hosts"])
def test_a_local_sum_does_not_queue_behind_the_link(ranks):
    def overtake(rank):
        wire, free = rank.optimizer().communicator.job.transport(rank.device).wire, Event()
        far, near = rank.tensor([1.0]), rank.tensor([1.0])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(wire, "sum", lambda *a, run=wire.sum: (free.wait(), run(*a)))
            dist.all_reduce(far)
            dist.all_reduce_local(near)
            first = tensor.to_numpy(near).item()
            free.set()
            return first, tensor.to_numpy(far).item()

    assert ranks(overtake) == [(2, 3), (1, 3), (2, 3)]


@everywhere
def test_no_rank_leaves_a_barrier_before_the_last_has_come(ranks):
    def meet(rank):
        time.sleep(0.05 * (rank.index == rank.size - 1))
        came = time.monotonic()
        dist.barrier()
        return came, time.monotonic()

    came, left = zip(*ranks(meet), strict=True)
    assert max(came) <= min(left)


@everywhere
@pytest.mark.parametrize("dtype", TYPES)
def test_all_reduce(ranks, dtype):
    def reduce(rank):
        for op, function in REDUCTIONS.items():
            for size in SIZES if op == "sum" else SIZES[:3] * (dtype != "int32" or op != "mean"):
                t = rank.tensor(term(rank.index, size, dtype))
                dist.all_reduce(t, op)
                check(t, expected := function(terms(rank, size, dtype), axis=0).astype(dtype))
                dist.all_reduce(t, op)  # Stale state would show.
                check(t, expected * rank.size if op == "sum" else expected)

    ranks(reduce)


@worlds(3, transports=["mpi", "hosts", "gloo"])
def test_a_network_carries_long_vectors_in_pieces(ranks):
    def in_pieces(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(network, "MESSAGE", 37)
            patch.setattr(network, "SHORT", 20)
            for size, dtype in (456, "float32"), (480, "float16"), (228, "int32"):
                t, everyones = rank.tensor(term(rank.index, size, dtype)), terms(rank, size, dtype)
                total = everyones.sum(0).astype(dtype)
                check(dist.all_gather(t), everyones)
                check(dist.reduce_scatter(t), np.split(total, rank.size)[rank.index])
                dist.broadcast(copy := t.clone(), rank.size - 1)
                check(copy, everyones[-1])
                dist.all_reduce(t)
                check(t, total)

    ranks(in_pieces)


@worlds(3, transports=TRANSPORTS)
def test_a_nan_survives_every_reduction_and_a_mean_does_not_overflow(ranks):
    def reduce(rank):
        for op in REDUCTIONS:
            t = rank.tensor(np.where(np.arange(4) == rank.index, np.nan, 1))
            dist.all_reduce(t, op)
            assert np.isnan(tensor.to_numpy(t)).tolist() == [True, True, True, False]
        t = rank.tensor(large := np.full(3, 60_000, np.float16))
        check(dist.reduce_scatter(t, "mean"), large[:1])
        dist.all_reduce(t, "mean")
        check(t, large)

    ranks(reduce)


@everywhere
@pytest.mark.parametrize("dtype", TYPES)
def test_broadcast_and_all_gather(ranks, dtype):
    def copy(rank):
        for root, size in enumerate(SIZES):
            t = rank.tensor(term(rank.index, size, dtype))
            rows = dist.all_gather(t)
            dist.broadcast(t, root % rank.size)
            check(rows, terms(rank, size, dtype))
            check(t, term(root % rank.size, size, dtype))

    ranks(copy)


@everywhere
@pytest.mark.parametrize("dtype", TYPES)
def test_reduce_scatter(ranks, dtype):
    def scatter(rank):
        for op in ["sum", "mean"][: 1 + (dtype != "int32")]:
            for shape in (0,), (rank.size,), (2 * rank.size, 5), (rank.size * 200_001,):
                t = rank.tensor(own := term(rank.index, shape, dtype))
                total = REDUCTIONS[op](terms(rank, shape, dtype), axis=0).astype(dtype)
                check(dist.reduce_scatter(t, op), np.split(total, rank.size)[rank.index])
                check(t, own)

    ranks(scatter)


@everywhere
@pytest.mark.parametrize("shift", [0, 1], ids=["own part", "another's part"])
def test_a_part_of_the_whole_serves_as_out_and_as_source(ranks, shift):
    def in_place(rank):
        whole = rank.tensor(term(rank.index, 501 * rank.size))
        part = window(whole, 501 * ((rank.index + shift) % rank.size), 501)
        assert dist.reduce_scatter(whole, "mean", out=part) is part
        assert dist.all_gather(part, out=whole) is whole
        check(whole, terms(rank, 501 * rank.size).mean(0))

    ranks(in_place)


@everywhere
def test_elements_pair_up_whatever_each_ranks_layout(ranks):
    def mixed(rank):
        def new():
            own = term(rank.index, shape)
            return rank.tensor(own.T.copy()).T() if rank.index % 2 == 0 else rank.tensor(own)

        everyones = terms(rank, shape := (2 * rank.size, 3))
        check(dist.all_gather(new()), everyones)
        check(dist.reduce_scatter(new()), everyones.sum(0)[2 * rank.index :][:2])
        dist.broadcast(t := new(), rank.size - 1)
        check(t, everyones[-1])
        for op, function in REDUCTIONS.items():
            dist.all_reduce(t := new(), op)
            check(t, function(everyones, axis=0))

    ranks(mixed)


@everywhere
def test_later_use_is_ordered_after_a_collective(ranks):
    def hurry(rank):
        size = 12_000 * rank.size
        written, source, dropped = (rank.tensor(term(rank.index, size)) for _ in range(3))
        part, rows = dist.reduce_scatter(source), dist.all_gather(source)
        dist.all_reduce(written, "mean")
        dist.all_reduce(dropped)
        del dropped
        heir = rank.tensor(np.full(size, -1.0))  # It would get the dropped tensor's memory.
        source.set_value(7)
        written += 1
        everyones = terms(rank, size)
        check(part, np.split(everyones.sum(0), rank.size)[rank.index])
        check(rows, everyones)
        check(written, everyones.mean(0) + 1)
        check(heir, np.full(size, -1, np.float32))

    ranks(hurry)


@worlds(2, transports=["shm", "mpi"])
def test_a_collective_returns_before_the_other_ranks_have_come(ranks, tmp_path):
    def one_by_one(rank):
        while rank.index and not (tmp_path / "started").exists():
            time.sleep(0.01)
        tensors = [rank.tensor(term(rank.index, size)) for size in (4, 4, 50_000, 4)]
        for each in tensors:
            dist.all_reduce(each)
        (tmp_path / "started").touch()
        for each in reversed(tensors):
            check(each, terms(rank, each.size()).sum(0))

    ranks(one_by_one)


@worlds(2, transports=["shm"])
def test_memory_that_numpy_shares_has_the_result_on_return(ranks):
    def shared(rank):
        for op, size in ("sum", 4), ("sum", 50_000), ("mean", 4), ("max", 4):
            view = (t := rank.tensor(term(rank.index, size))).data.export()
            time.sleep(0.01 * rank.index)
            dist.all_reduce(t, op)
            assert_array_equal(view, REDUCTIONS[op](terms(rank, size), axis=0))

    ranks(shared)


@worlds(2, transports=["shm", "nccl"])
def test_backward_can_use_a_tensor_that_was_only_sent(ranks):
    def forward(rank):
        x, w = rank.tensor([1.0, 2.0]), rank.parameter([3.0, 4.0])
        y = autograd.mul(x, w)
        dist.all_gather(x), dist.reduce_scatter(x)
        check(dict(autograd.backward(autograd.reduce_sum(y)))[w], np.float32([1, 2]))

    ranks(forward)


@everywhere
def test_half_rounds_to_float16_and_clips(ranks):
    def exchange(rank):
        (t,) = map(rank.tensor, normal([(10_001,)], rank.index))
        dist.all_reduce_half(t, clip=2)
        return tensor.to_numpy(t)

    assert_identical(sums := ranks(exchange))
    own = np.array([normal([(10_001,)], index)[0] for index in range(ranks.size)]).clip(-2, 2)
    # Each term, and each partial sum, is rounded once.
    assert (abs(sums[0] - own.sum(0)) <= ranks.size * 2**-11 * abs(own).sum(0) + 1e-9).all()
    assert not (sums[0].view(np.int32) & 0x1FFF).any()


@everywhere
@pytest.mark.parametrize("choice", [{"top": 32}, {"top": 999}, {"threshold": 1.5}], ids=str)
def test_sparse_keeps_the_rest(ranks, choice):
    def steps(rank):
        kept, rests = rank.tensor(np.zeros(512)), np.zeros((rank.size, 512), np.float32)
        for step in range(3):
            t = rank.tensor(normal([512], step, rank.index)[0])
            dist.all_reduce_sparse(t, residual=kept, **choice)
            rests += [normal([512], step, index)[0] for index in range(rank.size)]
            spars = choice.get("threshold") or choice["top"] / 512
            sent = np.array([selected(each, spars, "top" in choice) for each in rests])
            rests -= sent
            assert_allclose(tensor.to_numpy(t), sent.sum(0), atol=2e-6)
            check(kept, rests[rank.index])
        return values([t])

    assert_identical(ranks(steps))


@everywhere
def test_objects(ranks):
    def value(index):
        arrays = [np.arange(6, dtype=">i2").reshape(2, 3).T * index, np.array(1j), np.ones(0, bool)]
        return {"array": arrays, "dict": [None, True, 2**70 + index, "é\n", -np.inf], "": index}

    def share(rank):
        assert dist.all_gather_object((np.int64(rank.index), 0))[-1] == [rank.size - 1, 0]
        everyones = dist.all_gather_object(value(rank.index))
        last = dist.broadcast_object(
            value(7) if rank.index == rank.size - 1 else ..., rank.size - 1
        )
        assert repr([*everyones, last]) == repr([value(each) for each in (*range(rank.size), 7)])

    ranks(share)


@worlds(3)
def test_idle_ranks_take_no_part_within_join(ranks):
    def uneven(rank):
        sgd, p = rank.optimizer(), rank.parameter([0.0])
        sgd.backward_and_update(loss_with([p], [np.float32([1])]))
        with sgd.join():
            if rank.index == 1:
                return None
            for op, expected in ("sum", -4), ("mean", -2), ("max", -1), ("min", -3):
                dist.all_reduce(t := rank.tensor([-1.0 - rank.index]), op)
                check(t, np.float32([expected]))
            dist.barrier()
            dist.broadcast(t := rank.tensor([1.0 + rank.index]), 2)
            check(dist.all_gather(t), np.float32([[3], [0], [3]]))
            return dist.contributors(), dist.all_gather_object([np.arange(2)])[1:]

    first, _, last = ranks(uneven)
    assert repr(first) == repr(last) == repr((2, [None, [np.arange(2)]]))


@worlds(2, transports=["shm"])
@pytest.mark.parametrize("call", [dist.reduce_scatter, dist.broadcast, dist.all_reduce_local])
def test_what_needs_an_idle_rank_is_refused(doomed_ranks, call):
    def uneven(rank):
        t = rank.tensor([1.0, 2.0])
        refusal = pytest.raises(DistributedError, match="needs the data of rank 0, which has run")
        with refusal, rank.optimizer().join():
            if rank.index:
                call(t)

    doomed_ranks(uneven)


@worlds(1, 2, transports=["shm"])
def test_bad_arguments_change_nothing_and_the_job_goes_on(ranks):
    def refused(rank):
        t, whole, endless = rank.tensor([1.0, 2.0]), rank.tensor([1, 2]), []
        endless.append(endless)
        calls = {
            "all_reduce: expected a tensor, not ndarray": lambda: dist.all_reduce(np.ones(2)),
            "op must be one of 'sum', 'mean', 'max', 'min'": lambda: dist.all_reduce(t, "avg"),
            "op must be one of 'sum', 'mean', not 'max'": lambda: dist.reduce_scatter(t, "max"),
            "a mean is of floats": lambda: dist.all_reduce(whole, "mean"),
            "root must be a rank .* not 2": lambda: dist.broadcast(t, 2),
            "root must be a rank .* not -1": lambda: dist.broadcast_object(1, -1),
            "out needs the size": lambda: dist.all_gather(t, rank.tensor([0.0])),
            "and the type": lambda: dist.reduce_scatter(t, out=whole),
            "row-major": lambda: dist.all_gather(
                rank.tensor(np.ones(4)), rank.tensor(np.ones((2, 2 * rank.size))).T()
            ),
            "clip must be a positive": lambda: dist.all_reduce_half(t, 0),
            "must be floats": lambda: dist.all_reduce_half(whole),
            "local: the tensors must be floats": lambda: dist.all_reduce_local(whole),
            "either top or threshold": lambda: dist.all_reduce_sparse(t),
            "number of entries": lambda: dist.all_reduce_sparse(t, top=0.5),
            "0 or more, not nan": lambda: dist.all_reduce_sparse(t, threshold=np.nan),
            "residual shares": lambda: dist.all_reduce_sparse(t, top=1, residual=t),
            "can be sent, not Tensor": lambda: dist.all_gather_object([t]),
            "can be sent, not object": lambda: dist.all_gather_object(np.array([None])),
            "must be strings, not 1": lambda: dist.all_gather_object({1: 2}),
            "holds itself": lambda: dist.all_gather_object(endless),
        }
        if rank.size > 1:
            calls["does not divide among 2"] = lambda: dist.reduce_scatter(rank.tensor([1.0]))
        for message, call in calls.items():
            with pytest.raises(ArgumentError, match=message):
                call()
        dist.all_reduce(t)
        check(t, np.float32([1, 2]) * rank.size)

    ranks(refused)


def mismatch(usual, odd, message):
    """The last rank makes the odd call. All must raise, with their tensors as they were."""

    def differ(rank):
        dist.all_reduce(rank.tensor([0.0]))
        dist.barrier()
        view = (t := rank.tensor(own := term(rank.index, (2, 3)))).data.read()
        with pytest.raises((DistributedError, ArgumentError), match=message):
            (odd if rank.index == rank.size - 1 else usual)(t)
            dist.barrier()
        assert rank.device.id() >= 0 or (view == own).all()

    return differ


@worlds(3)
def test_other_shapes_of_one_size_are_an_error_on_every_rank(doomed_ranks):
    message = r"ranks 0, 1 began all_reduce of float32 \(2, 3\).* rank 2 began .* \(3, 2\)"
    doomed_ranks(mismatch(dist.all_reduce, lambda t: dist.all_reduce(t.reshape((3, 2))), message))


@worlds(3, transports=["hosts"])
def test_a_local_sum_that_differs_on_one_host_is_an_error_on_the_other_too(doomed_ranks):
    local, message = dist.all_reduce_local, r"rank 2 began all_reduce_local .* \(3, 2\)"
    doomed_ranks(lambda rank: local(rank.tensor([0.0])))
    doomed_ranks(mismatch(local, lambda t: local(t.reshape((3, 2))), message))


@worlds(2, transports=["shm"])
@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (dist.all_reduce, lambda t: dist.all_reduce(t, "mean"), r"began all_reduce \(mean\)"),
        (dist.all_reduce, lambda t: dist.all_gather_object(1), "1 began all_gather_object"),
        (dist.all_reduce, lambda t: dist.all_reduce(t, "avg"), "op must be one of"),
        (dist.broadcast, lambda t: dist.broadcast(t, 1), "1 began broadcast from rank 1"),
    ],
    ids=["op", "kind", "bad argument", "root"],
)
def test_other_calls_are_an_error_on_every_rank(doomed_ranks, usual, odd, message):
    doomed_ranks(mismatch(usual, odd, message))


@worlds(2, transports=["shm"])
@pytest.mark.parametrize("place", ["a collective's checks", "a strategy's description"])
def test_a_rank_that_survives_an_error_is_not_a_call_behind(doomed_ranks, place):
    class Fragile(dist.Dense):
        def describe(self, buckets):
            return f"a step of {1 / self.divisor}"

    def behind(rank):
        strategy = Fragile()
        sgd, p = rank.optimizer(strategy=strategy), rank.parameter([0.0])

        def call(divisor):
            strategy.divisor = divisor
            if place == "a strategy's description":
                sgd(loss_with([p], [np.float32([1])]))
            else:
                sgd.fused_all_reduce(rank.tensor([1 / divisor]) for _ in range(1))
                sgd.wait()

        if rank.index:
            with pytest.raises(ZeroDivisionError):
                call(0)
        with pytest.raises(DistributedError, match=r"rank 1 began .* with ZeroDivisionError"):
            call(1)

    doomed_ranks(behind)


@worlds(2, 3, transports=["shm", "mpi"])
def test_ranks_may_wait_at_different_points_and_timing_changes_no_bit(ranks):
    def jitter(rank):
        chance, results = np.random.default_rng(), []
        for turn in range(60):
            size = (5, 1000, 40_000)[turn % 3]
            dist.all_reduce(t := rank.tensor(normal([size], turn, rank.index)[0]))
            results.append(t)
            time.sleep(chance.choice([0, 0, 0, 1e-3]))
            if chance.random() < 0.5:
                tensor.to_numpy(t)
            if turn % 4 == 0:
                dist.barrier()
        return values(results)

    results = ranks(jitter)
    assert_identical([*results, *ranks(jitter)])
    for turn, result in enumerate(results[0]):
        each = [normal([result.size], turn, index)[0] for index in range(ranks.size)]
        assert_allclose(result, sum(each), atol=2e-6)


@worlds(3)
def test_ranks_that_agree_send_no_control_message(ranks):
    def count(rank):
        sgd, p, sent = rank.optimizer(), rank.parameter([0.0]), []

        def step():
            sgd.backward_and_update(loss_with([p], [np.float32([rank.index])]))
            dist.all_gather(p), dist.barrier()

        step()
        with pytest.MonkeyPatch.context() as patch:
            channel = sgd.communicator.job.group.channel
            patch.setattr(channel, "send", lambda *a, run=channel.send: (sent.append(a), run(*a)))
            patch.setattr(Deadline, "is_long", False)  # The machine may be busy.
            dist.barrier()
            step(), step()
            steady = sum(b"round" in message for _, message in sent)
            dist.all_gather_object(rank.index)
        return steady, sum(b"round" in message for _, message in sent)

    assert ranks(count) == [(0, 2)] * 3


def test_the_first_use_joins_the_job_and_importing_starts_nothing():
    code = """if True:
        import os, sys, singa
        assert not {"singa.dist.job", "mpi4py.MPI"} & set(sys.modules)
        singa.dist.all_reduce(t := singa.tensor.ones((1,)))
        assert singa.opt.DistOpt().global_rank == singa.dist.rank()
        os.write(1, f"{float(t)} ".encode())
    """
    assert jobs.python(code) == (0, "1.0 ")
    assert jobs.python(code, *jobs.mpiexec(2)) == (0, "2.0 2.0 ")


@worlds(3, transports=["mpi"])
def test_a_programs_own_wire_needs_only_sum_and_gather(ranks):
    def replace(rank):
        from mpi4py import MPI

        class Backwards(Wire):
            """Its rows are in an order of its own."""

            name = "backwards"
            ranks = MPI.COMM_WORLD.Split(0, -rank.index)

            def gather(self, own, rows, check):
                poll(self.ranks.Iallgather(own.view(np.uint8), rows.view(np.uint8)).Test, check)

            def sum(self, values, check):
                self.gather(values, rows := np.empty((3, values.size), values.dtype), check)
                values[:] = rows.sum(axis=0)

        job, everyones = rank.optimizer().communicator.job, terms(rank, 6)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(job.transports, rank.device, own := HostTransport(job.group, Backwards()))
            t = rank.tensor(everyones[rank.index])
            check(dist.all_gather(t), everyones)
            check(dist.reduce_scatter(t), everyones.sum(0)[2 * rank.index :][:2])
            dist.broadcast(t, 2)
            check(t, everyones[2])
            for dtype in np.float32, np.float16:
                values = np.array([-0.0, np.nan, -1.5], dtype)
                dist.broadcast(t := rank.tensor(values if rank.index == 2 else abs(values)), 2)
                assert np.asarray(t).tobytes() == values.tobytes()
            own.close()

    ranks(replace)
