"""An optimizer that is kept lets go of the models that are not."""

import copy
import gc
import weakref

import pytest
from support.arrays import assert_equal

from singa import autograd, layer, opt, tensor
from singa._core.storage import Storage


def by_update(sgd, loss):
    for p, g in autograd.backward(loss):
        sgd.update(p, g)


def accumulated(sgd, loss):
    with sgd.accumulate():
        sgd(loss)


def trained(sgd, step=lambda sgd, loss: sgd(loss), net=None):
    autograd.training, net = True, net or layer.Linear(100, 100)
    step(sgd, autograd.mse_loss(net(tensor.ones((1, 100))), tensor.ones((1, 100))))
    return net


@pytest.fixture(autouse=True)
def only_new_objects():
    """Searching all that the test run has imported would take seconds."""
    gc.freeze()
    yield
    gc.unfreeze()


def large_storages():
    return sum(type(each) is Storage and each.nbytes >= 40000 for each in gc.get_objects())


@pytest.mark.parametrize(
    ("wrap", "step"),
    [
        (lambda inner: inner, opt.Adam.backward_and_update),
        (opt.DistOpt, opt.DistOpt.backward_and_update),
        (opt.DistOpt, opt.DistOpt.backward_and_sparse_update),
        (opt.DistOpt, by_update),
        (opt.DistOpt, accumulated),
    ],
)
def test_a_dropped_model_takes_its_state_along(wrap, step):
    before, net = large_storages(), layer.Linear(100, 100)
    sgd = wrap(opt.Adam(params=net))
    sgd.register([net.W], {"lr": 1})
    weight = weakref.ref(trained(sgd, step, net).W)
    assert large_storages() > before + 1
    del net
    gc.collect()
    assert weight() is None
    assert large_storages() == before


def test_the_next_model_starts_afresh_and_other_models_keep_their_state():
    sgd = opt.SGD(1, 0.9)
    kept = trained(sgd)
    momentum = sgd.moments[sgd.names[kept.W]]
    trained(sgd)
    gc.collect()
    assert sorted(sgd.moments) == ["W", "b"]
    assert sgd.moments["W"] is momentum
    assert sgd.names[trained(sgd).W] == "W#3"


def test_states_and_copies_outlive_the_model():
    net = trained(sgd := opt.SGD(1, 0.9))
    expected = tensor.to_numpy(sgd.moments["W"])
    states, twin = sgd.get_states(), copy.deepcopy(sgd)
    del net
    gc.collect()
    for each in states, twin.get_states():
        assert_equal(each["moments"]["W"], expected)
    with pytest.warns(RuntimeWarning, match="dropped its state"):
        assert sgd.get_states()["moments"] == {}
