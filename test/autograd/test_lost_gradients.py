"""Outside `record()` SINGA's meaning stays, and a lost gradient is named."""

import inspect
import warnings

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal, parameter

from singa import autograd, layer, opt, tensor
from singa.errors import GradientWarning, GraphError

X = tensor.from_numpy(normal(4, 4))


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def test_a_cut_warns_once_and_names_its_line_and_the_cure():
    stem, head, sgd = layer.Linear(4), layer.Linear(4), opt.SGD(0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            line = next_line()
            h = stem(X) + X
            sgd(autograd.mse_loss(head(tensor.tanh(h * 2)), X))
    (warning,) = caught
    assert (warning.category, warning.filename, warning.lineno) == (GradientWarning, __file__, line)
    assert "autograd.record()" in str(warning.message)
    assert_equal(stem.b, np.zeros(4))  # As in SINGA.


@pytest.mark.parametrize("flag", [True, False])
def test_a_cut_loss_raises(flag):
    with autograd.record():
        loss = autograd.mse_loss(layer.Linear(4)(X), X)
    autograd.training = flag
    with pytest.raises(GraphError, match=f"{__file__}:{next_line()}.*record"):
        opt.SGD(0.1)(loss / 4)


def test_a_loss_behind_a_cut_raises():
    with pytest.warns(GradientWarning):
        loss = autograd.mse_loss(X @ parameter(normal(4, 4)), X)
    with pytest.raises(GraphError, match="reaches no parameter"):
        opt.SGD(0.1)(loss)


def test_scaling_the_loss_in_place_warns():
    w = parameter([3.0])
    loss = autograd.mul(w, w)
    loss += 1
    assert_equal(autograd.gradients(loss)[w], [6])
    loss /= 4
    with pytest.warns(GradientWarning, match="ignores the write"):
        autograd.gradients(loss)


@pytest.mark.parametrize(
    "use",
    [
        lambda h: autograd.mse_loss(X, h),
        lambda h: autograd.mse_loss(X, h * 2),
        lambda h: autograd.MeanSquareError()(X, h),
        lambda h: layer.SoftMaxCrossEntropy()(X, h),
        lambda h: autograd.scatter_elements(X, np.zeros((4, 4)), h),
        lambda h: autograd.clip(X, autograd.reduce_mean(h)),
        lambda h: autograd.pad(X, "constant", [1] * 4, autograd.reduce_mean(h)),
        lambda h: autograd.gemm(X, X, alpha=autograd.reduce_mean(h)),
    ],
)
def test_an_argument_that_gets_no_gradient_warns(use):
    h = layer.Linear(4)(X)
    with pytest.warns(GradientWarning, match="no gradient flows back") as caught:
        use(h)
    assert [each.filename for each in caught] == [__file__]
    use(h.detach())
    with autograd.no_grad():
        use(h)


def test_logging_masks_and_hand_written_updates_are_quiet():
    w, total = parameter(normal(4, 4)), tensor.zeros((1,))
    first = None
    for _ in range(3):
        h = autograd.matmul(X * 2, w)
        loss = autograd.mse_loss(autograd.mul(h, h > 0), X)
        total += loss / 3
        first = first or loss.item()
        for p, g in autograd.backward(loss):
            p -= 0.01 * (g + 0.1 * p)
            tensor.axpy(-0.01, g, p)
            p.copy_data(p * 0.99)
        w = w * 0.99
        w.stores_grad = True
    assert loss.item() < first


def test_refilling_a_batch_before_its_backward_pass_warns():
    x = X.clone()
    loss = autograd.mse_loss(layer.Linear(4)(x), X)
    x.set_value(0)
    with pytest.warns(GradientWarning, match="matmul needs"):
        autograd.gradients(loss)


@pytest.mark.parametrize(
    "reset",
    [
        lambda h: h.set_value(0),
        lambda h: h.copy_from_numpy(np.zeros(h.shape)),
        lambda h: h.copy_data(tensor.zeros_like(h)),
        lambda h: h.reset_like(h),
        lambda h: tensor.gaussian(0, 0, h),
        lambda h: tensor.add(tensor.zeros_like(h), 0, h),
    ],
)
def test_an_overwritten_state_has_no_history(reset):
    dense = layer.Linear(4)
    h = dense(X)
    reset(h)
    found = autograd.gradients(autograd.reduce_sum(dense(h)))
    assert_equal(found[dense.W], np.zeros((4, 4)))
    assert_close(found[dense.b], np.full(4, 4))


def test_a_bare_zero_for_dropout_is_questioned():
    for call in (lambda: autograd.dropout(X, 0)), (lambda: autograd.Dropout(0)):
        with pytest.warns(RuntimeWarning, match="ratio=0"):
            call()
    assert autograd.Dropout(seed=0).ratio == 0.5 and autograd.Dropout(0, ratio=0.2).ratio == 0.2
    assert_equal(autograd.dropout(X, 0.0), normal(4, 4))
