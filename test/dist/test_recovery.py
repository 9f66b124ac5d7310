"""After an exception in a step, a world of one goes on, and a half applied step is reported."""

import signal
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.exchange import flat, loss_with, normal, values
from support.ranks import worlds
from support.resumable import MODES

from singa import checkpoint, opt, tensor
from singa.errors import DistributedError

SHAPES = [(30,), (31,), (32,)]  # Each is a bucket.


def press_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)


def exhaust_memory():
    np.empty(2**60, np.uint8)


MISHAPS = pytest.mark.parametrize(
    ("mishap", "error"), [(press_ctrl_c, KeyboardInterrupt), (exhaust_memory, MemoryError)]
)


def fresh(inner=None):
    parameters = [tensor.Tensor(shape, stores_grad=True) for shape in SHAPES]
    return opt.DistOpt(inner or opt.SGD(0.1, 0.9)), parameters


@MISHAPS
@pytest.mark.parametrize("mode", MODES)
def test_an_exception_in_backward_leaves_no_trace_or_is_reported(tmp_path, mode, mishap, error):
    def train(interrupted):
        sgd, parameters = fresh()
        MODES[mode](sgd, loss_with(parameters, normal(SHAPES, 0)))
        if interrupted:
            before = flat(values(parameters))
            with pytest.raises(error):
                MODES[mode](sgd, loss_with(parameters, [*normal(SHAPES, 9)[:2], mishap]))
            assert sgd.opt.half_applied == (before != flat(values(parameters))).any()
            assert sgd.opt.half_applied == (mode == "partial")  # It updates during backward.
        MODES[mode](sgd, loss_with(parameters, normal(SHAPES, 1)))
        assert (sgd.opt.iter, sgd.opt.half_applied) == (2, False)
        checkpoint.save(tmp_path / "job", parameters, sgd)
        return flat(values(parameters))

    found, expected = train(interrupted=True), train(interrupted=False)
    if mode in (
        "dense",
        "half",
    ):  # The sparse modes have kept a part of the broken step's gradient.
        assert_array_equal(found, expected)


class Breaking(opt.SGD):
    """It fails between two buckets."""

    mishap = None

    def update_all(self, pairs, grad_scale=1.0):
        if Breaking.mishap and pairs[0][0].shape == SHAPES[1]:
            Breaking.mishap()
        super().update_all(pairs, grad_scale)


@MISHAPS
def test_a_checkpoint_of_a_half_applied_step_says_so(tmp_path, monkeypatch, mishap, error):
    sgd, parameters = fresh(Breaking(1.0))
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Breaking, "mishap", mishap)
        sgd.backward_and_update(loss_with(parameters, normal(SHAPES, 0)), 0)
    assert [each.any() for each in values(parameters)] == [True, False, False]
    checkpoint.save(tmp_path / "broken", parameters, sgd)
    sgd.backward_and_update(loss_with(parameters, normal(SHAPES, 0)), 0)
    checkpoint.save(tmp_path / "whole", parameters, sgd)

    checkpoint.load(tmp_path / "whole", parameters, sgd)  # A warning would be an error.
    with pytest.warns(Warning, match="only some of its parameters have had that step"):
        checkpoint.load(tmp_path / "broken", parameters, sgd)


@worlds(2, transports=["shm"])
def test_a_rescue_checkpoint_after_a_failure_between_buckets_says_so(doomed_ranks, tmp_path):
    def rescue(rank):
        sgd, path = rank.optimizer(), tmp_path / f"rescue-{rank.index}"
        parameters = [rank.parameter(np.zeros(shape)) for shape in SHAPES]
        wire = sgd.communicator.job.transport(rank.device).wire

        def lose_the_second(vector, check, run=wire.sum):
            if rank.index and vector.size == SHAPES[1][0]:
                raise DistributedError("the link is down")
            run(vector, check)

        sgd.backward_and_update(loss_with(parameters, normal(SHAPES, rank.index)), 0)
        before, wire.sum = values(parameters), lose_the_second
        with pytest.raises(DistributedError, match="the link is down"):
            sgd.backward_and_update(loss_with(parameters, normal(SHAPES, rank.index)), 0)
        changed = [(old != new).any() for old, new in zip(before, values(parameters), strict=True)]
        checkpoint.save(path, parameters, sgd.opt)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            checkpoint.load(path, parameters, sgd.opt)
        return changed, ["only some of its parameters" in str(each.message) for each in caught]

    assert doomed_ranks(rescue) == [([True, False, False], [True])] * 2
