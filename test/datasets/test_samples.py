"""DataLoader: any data set, with each sample once an epoch on any number of ranks."""

from collections import UserDict, namedtuple
from itertools import islice, product

import numpy as np
import pytest
from support.ranks import worlds

from singa import checkpoint, tensor
from singa.datasets import DataLoader
from singa.errors import ArgumentError, DataError
from singa.layer import Linear


def loaders(count, size, ranks, **options):
    return [
        DataLoader(range(count), size, collate=list, workers=0, rank=r, world_size=ranks, **options)
        for r in range(ranks)
    ]


def flat(shares):
    return [each for share in shares for batch in share for each in batch]


def test_each_sample_once_an_epoch_wherever_the_ranks_change():
    for count, size, old, new in product((9, 13, 16, 25), (1, 2, 3), (1, 3, 4), (1, 3, 4)):
        whole = [list(each) for each in loaders(count, size, old, train=True)]
        for stop in range(len(whole[0]) + 1):
            before, after = (loaders(count, size, ranks, train=True) for ranks in (old, new))
            loops = list(map(iter, before))  # They stay open, as when a step saves.
            first = [list(islice(each, stop)) for each in loops]
            left = count - before[0].position
            for each in after:
                each.set_states(before[0].get_states())
            second = [list(each) for each in after]
            assert len(set(map(len, second))) == 1 and {each.epoch for each in after} == {1}
            assert all(0 < len(batch) <= size for share in second for batch in share)
            seen = flat(first + second)
            assert set(seen) == set(range(count))
            assert len(seen) == count or size == 1 or 0 < left < new
            if old == new:
                assert [a + b for a, b in zip(first, second, strict=True)] == whole


@pytest.mark.parametrize("loop", [zip, lambda a, b: zip(islice(a, len(a)), b, strict=False)])
def test_a_loop_that_was_left_after_its_last_batch_resumes_with_the_next_epoch(loop):
    def pair():
        return [loaders(8, 2, 1, train=True, seed=seed)[0] for seed in (0, 1)]

    straight, resumed = pair(), pair()
    list(loop(*straight))
    assert [each.epoch for each in straight] == [1, 1]
    for old, new in zip(straight, resumed, strict=True):
        new.set_states(old.get_states())
    assert list(loop(*resumed)) == (second := list(loop(*straight)))
    assert len(second) == 4


def test_an_open_loop_follows_a_rollback():
    (loader,), (straight,), seen = loaders(8, 1, 1, train=True), loaders(8, 1, 1, train=True), []
    for count, batch in enumerate(loader, 1):
        seen.append(batch)
        if count == 2:
            saved = loader.get_states()
        elif count == 6:
            loader.set_states(saved)
    expected = list(straight)
    assert (seen, loader.epoch) == (expected[:6] + expected[2:], 1)


def test_a_checkpoint_warns_that_other_data_begin_the_epoch_again(tmp_path):
    (old,), (new,), model = loaders(8, 2, 1, train=True), loaders(9, 2, 1, train=True), Linear(1, 1)
    next(iter(old))
    checkpoint.save(tmp_path / "c", model, None, loader=old)
    with pytest.warns(RuntimeWarning, match="begins again, with 9 samples in place of 8"):
        checkpoint.load(tmp_path / "c", model, None, loader=new)
    assert new.position == 0


def test_epochs_differ_and_evaluation_is_in_order():
    (shuffled,), (plain,) = loaders(9, 4, 1, train=True, drop_last=True), loaders(9, 4, 1)
    first, second = list(shuffled), list(shuffled)
    assert first != second and [*map(len, first)] == [4, 4] and len(shuffled) == 2
    assert list(plain) == list(plain) == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]


Pair = namedtuple("Pair", "x name")


def test_fields_are_stacked_on_the_device(dev):
    pairs = [Pair(np.full(2, n / 2), f"n{n}") for n in range(3)]
    ones = [tensor.ones((1,))] * 3
    data = {"pair": pairs, "more": ([[n, 1] for n in range(3)], np.arange(3), ones)}
    batch = next(iter(DataLoader(data, 2, dev, workers=2)))
    tensors = batch["pair"].x, *batch["more"]
    assert [tensor.to_numpy(each).tolist() for each in tensors] == [
        [[0, 0], [0.5, 0.5]], [[0, 1], [1, 1]], [0, 1], [[1], [1]]
    ]  # fmt: skip
    assert {each.device for each in tensors} == {dev}
    assert (batch["pair"].name, tensors[1].dtype) == (["n0", "n1"], tensor.int32)


def test_columns_are_read_by_position_and_keep_their_shapes():
    series, rows = UserDict({1: 10, 0: 20}), np.arange(4.0).reshape(2, 2)
    series.iloc = [10, 20]  # As a shuffled column of pandas has it.
    (batch,) = DataLoader((series, tensor.from_numpy(rows)), 2)
    assert [tensor.to_numpy(each).tolist() for each in batch] == [[10, 20], rows.tolist()]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stray_stop_iteration_does_not_end_an_epoch(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(range(4), 2, collate=lambda _: next(iter(())), workers=workers))


@worlds(2, transports=["shm"])
def test_the_ranks_are_the_jobs(ranks):
    def load(rank):
        rank.optimizer()
        return list(DataLoader(range(5), 2, collate=list))

    assert ranks(load) == [[[0, 1], [3]], [[2], [4]]]


@pytest.mark.parametrize(
    ("data", "error", "complaint"),
    [
        (([1, 2], [1]), ArgumentError, r"one length, not \[2, 1\]"),
        (iter([1]), ArgumentError, "a length and indexing"),
        ("data.csv", ArgumentError, "is not text"),
        ([], ArgumentError, "no samples"),
        ([[1], [1, 2]], DataError, "a collate function that pads"),
        ([1, None], DataError, "cannot stack"),
        ([{"a": 1}, {"b": 1}], DataError, "the keys"),
        ([(1,), (1, 2)], DataError, "tuples of"),
    ],
)
def test_bad_data(data, error, complaint):
    with pytest.raises(error, match=complaint):
        list(DataLoader(data, 2, train=True))
