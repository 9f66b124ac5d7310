"""What SINGA's own collectives add to those of test_contract.py."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.exchange import assert_identical, flat, normal, selected, values
from support.ranks import worlds

from singa import singa_wrap, tensor
from singa.errors import ArgumentError, DistributedError

SHAPES = [(3, 5), (1,), (2, 3, 4, 5), (0,), (1000,)]


@worlds()
def test_places_and_transport(ranks):
    def describe(rank):
        sgd = rank.optimizer()
        talk = sgd.communicator
        assert (sgd.rank_in_global, sgd.rank_in_local) == (sgd.global_rank, sgd.local_rank)
        classic = talk.MPIRankInGlobal, talk.MPIRankInLocal, talk.totalMPIRanksInGlobal
        assert classic == (talk.global_rank, talk.local_rank, talk.world_size)
        return *classic, talk.transport_name(rank.device)

    names = {"shm": "shared memory", "mpi": "MPI", "hosts": "shared memory and MPI", "nccl": "NCCL"}
    name = names[ranks.transport] if ranks.size > 1 else "none"
    hosts = 2 if ranks.transport == "hosts" else 1
    assert ranks(describe) == [(i, i // hosts, ranks.size, name) for i in range(ranks.size)]


@worlds(2, transports=["shm", "nccl"])
def test_sum_counts_each_rank_once(ranks):
    def twice(rank):
        sgd, t = rank.optimizer(), rank.tensor(np.arange(9.0) + 4**rank.index)
        sgd.all_reduce(t.data)
        singa_wrap.synch(t, sgd.communicator)
        sgd.wait()
        return tensor.to_numpy(t).tolist()

    assert ranks(twice) == [list(range(10, 46, 4))] * 2


@worlds(3)
def test_a_sum_of_integers_is_exact_or_raises_on_all_ranks(ranks):
    most = 2**31 - 1
    fitting = [  # Each rank's term. Some partial sums do not fit.
        [most - 2, 1, 1],
        [-most, -1, 0],
        [most, most, -most],
        [-most - 1, -most, most],
        [65535, 65535, -1],
    ]
    beyond = [[most - 1, 1, 1], [-most, -1, -1], [most, most, 2], [1_500_000_000] * 3]

    def count(rank):
        sgd = rank.optimizer()
        for terms in beyond:
            tokens, loss = rank.tensor([7, terms[rank.index]]), rank.tensor([0.5])
            for call in sgd.fused_all_reduce, sgd.fused_all_reduce_half:
                with pytest.raises(ArgumentError, match=f"is {sum(terms):,}, which does not fit"):
                    call([loss, tokens])
            with pytest.raises(ArgumentError, match=r"all_reduce: .* does not fit in int32"):
                sgd.all_reduce(tokens)
            assert flat(values([loss, tokens])).tolist() == [0.5, 7, terms[rank.index]]
        tokens, none = rank.tensor(np.int32(fitting)[:, rank.index]), rank.tensor(np.int32([]))
        sgd.fused_all_reduce([tokens, none])
        return tensor.to_numpy(tokens).tolist()

    assert ranks(count) == [[sum(terms) for terms in fitting]] * 3


@worlds(1, 3, transports=["shm", "nccl"])
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("staging", ["none", "one by one", "whole list"])
def test_fused_equals_unfused_beyond_the_buffer(ranks, half, staging):
    def both(rank):
        sgd = rank.optimizer(buffSize=8)
        one = sgd.all_reduce_half if half else sgd.all_reduce
        fuse = sgd.fused_all_reduce_half if half else sgd.fused_all_reduce
        # Multiples of 1/8, so that the order of a sum cannot show.
        arrays = [np.round(each * 8) / 8 for each in normal(SHAPES, rank.index)]
        arrays += [np.int32([2**24 + 1 + rank.index]), np.float16([0.5, rank.index])]
        fused, unfused = ([rank.tensor(each) for each in arrays] for _ in range(2))
        pieces = {"none": [], "one by one": [[each] for each in fused], "whole list": [fused]}
        for piece in pieces[staging]:
            fuse([each.data for each in piece], send=False)
        fuse([each.data for each in fused])
        exchanges = sgd.stats()["exchanges"]
        for each in unfused:
            one(each.data)
        return arrays, values(fused), values(unfused), exchanges

    results = ranks(both)
    sums = [sum(terms) for terms in zip(*(arrays for arrays, *_ in results), strict=True)]
    for _, fused, unfused, exchanges in results:
        assert exchanges == (0 if ranks.size == 1 else 2 if half else 3)  # One for each type.
        for expected, first, second in zip(sums, fused, unfused, strict=True):
            assert_array_equal(first, expected, strict=True)
            assert_array_equal(second, expected, strict=True)


@worlds(1, 3, transports=["shm", "nccl"])
def test_half_rounds_to_float16_and_sends_half(ranks):
    def exchange(rank):
        sgd, (t,) = rank.optimizer(), map(rank.tensor, normal([(10_001,)], rank.index))
        sgd.communicator.synchHalf(t.data)
        return tensor.to_numpy(t), sgd.stats()["bytes_sent"]

    sums, sent = zip(*ranks(exchange), strict=True)
    assert_identical(sums)
    terms = np.array([normal([(10_001,)], index)[0] for index in range(ranks.size)])
    # Each term, and each partial sum, is rounded once.
    assert (abs(sums[0] - terms.sum(0)) <= ranks.size * 2**-11 * abs(terms).sum(0) + 1e-9).all()
    assert not (sums[0].view(np.int32) & 0x1FFF).any()
    assert max(sent) <= 0.51 * 4 * 10_001


@worlds(1, 3, transports=["shm", "nccl"])
@pytest.mark.parametrize(("spars", "top"), [(0.07, True), (1, True), (1.5, False), (0.1, False)])
@pytest.mark.parametrize("fused", [False, True])
def test_sparsification_keeps_the_rest(ranks, spars, top, fused):
    shapes = SHAPES if fused else [(30, 20)]
    size = flat(normal(shapes, 0)).size

    def steps(rank):
        sgd, rest, sums = rank.optimizer(buffSize=8), rank.tensor(np.zeros(size)), []
        for step in range(3):
            tensors = [rank.tensor(each.T).T() for each in normal(shapes, step, rank.index)]
            if fused:
                sgd.fused_sparsification([each.data for each in tensors], rest.data, spars, top)
            else:
                sgd.sparsification(tensors[0].data, rest.data, spars, top)
            sums.append(flat(values(tensors)))
        return sums, tensor.to_numpy(rest)

    sums, rests = zip(*ranks(steps), strict=True)
    assert_identical(sums)
    rest = np.zeros((ranks.size, size), np.float32)
    for step in range(3):
        rest += [flat(normal(shapes, step, index)) for index in range(ranks.size)]
        sent = np.array([selected(each, spars, top) for each in rest])
        rest -= sent
        assert_allclose(sums[0][step], sent.sum(0), atol=2e-6)
    assert_array_equal(rests, rest)


@worlds()
def test_top_k_takes_the_first_of_equals_and_needs_no_accumulation(ranks):
    def ties(rank):
        talk = rank.optimizer().communicator
        first, second = (rank.tensor(np.tile([1.0, -2, 2, 0], 25)) for _ in range(2))
        talk.sparsification(first.data, 0.05, True)
        talk.fusedSparsification([second.data], None, 0.05, True)
        return values([first, second])

    expected = np.zeros(100)
    expected[[1, 2, 5, 6, 9]] = ranks.size * np.array([-2, 2, -2, 2, -2])
    for results in ranks(ties):
        assert_array_equal(results, [expected, expected])


@worlds(2, 3)
@pytest.mark.parametrize("counts", [(0, 0, 0), (0, 7, 1), (3000, 0, 0), (10_000,) * 3])
def test_sparse_never_costs_much_more_than_dense(ranks, counts):
    def lopsided(rank):
        sgd, t = rank.optimizer(), rank.tensor(np.arange(10_000.0) < counts[rank.index])
        sgd.sparsification(t, None, 0.5, False)
        return tensor.to_numpy(t), sgd.stats()["bytes_sent"]

    counts = counts[: ranks.size]
    for result, sent in ranks(lopsided):
        assert_array_equal(result, sum(np.arange(10_000) < count for count in counts))
        assert sent <= 4 + min(8 * max(counts), 4 * 10_000)


@pytest.mark.skipif(os.environ.get("SINGA_TEST_HUGE") != "1", reason="needs SINGA_TEST_HUGE=1")
@worlds(2, transports=["shm", "mpi"])
def test_more_elements_than_an_int_counts(doomed_ranks):
    def huge(rank):
        t = tensor.Tensor((2**31 + 5,), rank.device, tensor.float16).set_value(rank.index + 1)
        t.data.write()[-1] = 10 * (rank.index + 1)
        rank.optimizer().fused_all_reduce([t])
        bits = t.data.read().view(np.int16)
        return np.int16([bits[:-1].min(), bits[:-1].max(), bits[-1]]).view(np.float16).tolist()

    assert doomed_ranks(huge) == [[3, 3, 30]] * 2


@worlds(1, 2, transports=["shm", "nccl"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sgd, t, new: sgd.all_reduce([t]), "all_reduce: expected a tensor, not list"),
        (lambda sgd, t, new: sgd.fused_all_reduce(t), "expected a list of tensors"),
        (lambda sgd, t, new: sgd.fused_all_reduce_half([t, 1]), "expected a tensor, not int"),
        (lambda sgd, t, new: sgd.sparsification(t, None, 0, True), "above 0 and at most 1"),
        (lambda sgd, t, new: sgd.sparsification(t, None, 1.5, True), "above 0 and at most 1"),
        (lambda sgd, t, new: sgd.sparsification(t, None, -1, False), "0 or more, not -1"),
        (lambda sgd, t, new: sgd.sparsification(t, None, np.nan, False), "0 or more, not nan"),
        (lambda sgd, t, new: sgd.sparsification(t, None, None, True), "not None"),
        (lambda sgd, t, new: sgd.sparsification(t, new([0.0]), 0.5, True), "has 1 .* needs 2"),
        (lambda sgd, t, new: sgd.sparsification(t, t, 0.5, True), "shares its memory"),
        (lambda sgd, t, new: sgd.fused_sparsification([t, new([1])], None, 1, True), "int32"),
    ],
)
def test_bad_arguments_change_nothing_and_the_job_goes_on(ranks, call, message):
    def refused(rank):
        sgd, t = rank.optimizer(), rank.tensor([1.0, 2.0])
        with pytest.raises(ArgumentError, match=message):
            call(sgd, t, rank.tensor)
        sgd.fused_all_reduce([])
        sgd.all_reduce(t)
        return tensor.to_numpy(t).tolist()

    assert ranks(refused) == [[ranks.size, 2 * ranks.size]] * ranks.size


@worlds(2, transports=["shm"])
def test_waiting_within_an_exchange_is_an_error_and_no_hang(doomed_ranks):
    def interrupted(rank):
        sgd, first, second = rank.optimizer(), *map(rank.tensor, np.ones((2, 50_000)))
        transport = sgd.communicator.job.transport(rank.device)

        class Interrupted:
            def sum(self, values, check):
                tensor.to_numpy(second)  # As a signal handler might.

        transport.wire = Interrupted()
        transport._bell.ring, ring = lambda: None, transport._bell.ring  # The thread sleeps.
        sgd.all_reduce(first)
        sgd.all_reduce(second)
        with pytest.raises(DistributedError, match="signal handler"):
            tensor.to_numpy(first)
        transport._bell.ring = ring

    doomed_ranks(interrupted)
