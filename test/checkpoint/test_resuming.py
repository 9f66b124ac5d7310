"""A run that is saved and taken up again is the run that was never stopped."""

import os
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.ranks import Ranks, worlds
from support.resumable import MODES, OPTIMIZERS, contents, fresh, train

from singa import checkpoint, device, opt
from singa.errors import ArgumentError, DataError, DistributedError


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_one_process(dev, kind, tmp_path):
    model, sgd = fresh(dev, 0), OPTIMIZERS[kind]()
    train(model, sgd, dev, 3)
    sgd.lr.init_value *= 0.5
    checkpoint.save(tmp_path / "c", model, sgd)
    whole = train(model, sgd, dev, 3)
    model, sgd = fresh(dev, 1), OPTIMIZERS[kind]()
    assert checkpoint.load(tmp_path / "c", model, sgd) == {}
    assert_array_equal(train(model, sgd, dev, 3), whole)


def every_case(folder, cases, resume):
    def run(rank):
        results = {}
        for kind, mode in cases:
            path, sgd = folder / f"{kind}-{mode}", rank.optimizer(OPTIMIZERS[kind]())
            model = fresh(rank.device, int(resume), rank.index)
            if resume:
                assert checkpoint.load(path, model, sgd) == {"who": rank.index}
            else:
                train(model, sgd, rank.device, 10, mode)
                checkpoint.save(path, model, sgd, who=rank.index)
            results[kind, mode] = train(model, sgd, rank.device, 10, mode).tobytes()
        return results

    return run


@worlds(3, transports=["shm", "mpi", "nccl"])
def test_every_optimizer_and_mode_in_new_processes(ranks, tmp_path):
    kinds = OPTIMIZERS if ranks.transport == "shm" else ["sgd"]
    cases = [(kind, mode) for kind in kinds for mode in MODES]
    whole, restarted = ranks(every_case(tmp_path, cases, False)), Ranks(ranks.transport, 3)
    try:
        assert restarted(every_case(tmp_path, cases, True)) == whole
    finally:
        restarted.close()


@worlds(2, transports=["shm", "nccl"])
def test_another_number_of_ranks_and_another_device_get_the_mean(ranks, tmp_path):
    def save(rank):
        model, sgd = fresh(rank.device, 0, rank.index), rank.optimizer(opt.SGD(0.1, 0.9))
        train(model, sgd, rank.device, 2, "top")
        held = train(model, sgd, rank.device, 2, "partial")
        checkpoint.save(tmp_path / "c", model, sgd, epoch=7)
        return held, float(sgd._residuals[model.layers[0].b][0])

    held, residuals = zip(*ranks(save), strict=True)
    assert not np.array_equal(*held)

    def load(rank):
        model, sgd = fresh(rank.device, 1, rank.index), rank.optimizer(opt.SGD(0.1, 0.9))
        assert checkpoint.load(tmp_path / "c", model, sgd) == {"epoch": 7}
        start = contents(model), float(sgd._residuals[model.layers[0].b][0])
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            train(model, sgd, rank.device, 1, "top")
        return *start, sgd.opt.iter, np.random.rand()

    three = Ranks("shm", 3)
    try:
        results = three(load)
    finally:
        three.close()
    for start, residual, steps, _ in results:
        assert_allclose(start, np.mean(held, 0), rtol=1e-6, atol=1e-7)
        assert (residual, steps) == (pytest.approx(np.mean(residuals), rel=1e-5), 5)
    assert len({draw for *_, draw in results}) == 3

    alone = fresh(device.create_cpu_device(), 1)
    checkpoint.load(tmp_path / "c", alone, None)
    assert_array_equal(contents(alone), results[0][0])


@worlds(2, transports=["shm", "mpi"])
def test_one_ranks_trouble_is_raised_on_all_and_the_job_goes_on(ranks, tmp_path):
    def trouble(rank):
        model, sgd = fresh(rank.device, 0, rank.index), rank.optimizer(opt.SGD())
        before = train(model, sgd, rank.device, 1)
        with pytest.raises(ArgumentError, match=r"\['odd'\] is a set"):
            checkpoint.save(tmp_path / "c", model, sgd, odd={1} if rank.index else 1)
        with pytest.raises(OSError, match="No such file"):
            checkpoint.save(tmp_path / "absent/c", model, sgd)
        for name in "cd":
            checkpoint.save(tmp_path / name, model, sgd, name=name)
        after = train(model, sgd, rank.device, 1)
        assert not np.array_equal(after, before)
        with pytest.raises(DataError, match="No such file"):
            checkpoint.load(tmp_path / "ce"[rank.index], model, sgd)
        with pytest.raises(DataError, match="different files"):
            checkpoint.load(tmp_path / "cd"[rank.index], model, sgd)
        return np.array_equal(contents(model), after)

    assert ranks(trouble) == [True, True]
    assert sorted(os.listdir(tmp_path)) == ["c", "d"]


@worlds(2, transports=["shm"])
def test_saving_on_one_rank_says_that_all_must(doomed_ranks, tmp_path):
    def lopsided(rank):
        model, sgd = fresh(rank.device, 0), rank.optimizer()
        with pytest.raises(DistributedError) as caught:
            if rank.index == 0:
                checkpoint.save(tmp_path / "c", model, sgd)
            train(model, sgd, rank.device, 1)
        return "checkpoint.save, which all ranks must call" in str(caught.value)

    assert doomed_ranks(lopsided) == [True, True]
