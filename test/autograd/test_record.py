"""`record()`, `no_grad()`, writes in place, and what a kept result holds."""

import copy
import pickle
import threading
import warnings
import weakref

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal, parameter

from singa import autograd, layer, opt, sonnx, tensor
from singa.errors import ArgumentError, GradientWarning, GraphError


@pytest.fixture(autouse=True)
def _flag_off(_training):
    autograd.training = False


def gradient(loss, of):
    return tensor.to_numpy(autograd.gradients(loss)[of])


def test_it_belongs_to_its_thread():
    w, seen = parameter([3.0]), []

    def other():
        seen.append((autograd.training, (w * 2).origin))

    with autograd.record():
        thread = threading.Thread(target=other)
        thread.start(), thread.join()
        assert autograd.training
        assert_equal(gradient(w * 2, w), [2])
    assert seen == [(False, None)] and not autograd.training


def test_the_blocks_nest_decorate_and_end_with_an_exception():
    w = parameter([3.0])

    @autograd.no_grad()
    def constant(depth):
        return constant(depth - 1) if depth else w * w

    with autograd.record():
        with pytest.raises(ZeroDivisionError), autograd.no_grad():
            with autograd.record():
                inner = w * 5
            raise ZeroDivisionError
        assert_equal(gradient(constant(2) * w + inner, w), [14])
    assert isinstance(pickle.loads(pickle.dumps(autograd.record())), autograd.record)


def test_assigning_the_flag_in_the_block_lasts_until_its_end():
    x = tensor.ones((100,))
    with autograd.record():
        autograd.training = False
        assert_equal(autograd.dropout(x), np.ones(100))
        autograd.training = True
        assert tensor.to_numpy(autograd.dropout(x)).min() == 0
    assert not autograd.training


def test_detach_shares_memory_and_stops_the_gradient(dev):
    w = parameter([3.0], dev)
    with autograd.record():
        assert_equal(gradient(w * w.detach(), w), [3])
    w.detach().set_value(1)
    assert w.item() == 1


def test_item_gives_a_python_number():
    count = tensor.from_numpy(np.array([[2**31 - 1]])).item()
    assert (type(count), count) == (int, 2**31 - 1)
    assert f"{tensor.ones((1,)) / 4:.3f}" == "0.250"
    with pytest.raises(ArgumentError, match="one number"):
        tensor.ones((2,)).item()


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda w: w.detach() * 2, r"detach\(\) cut its history at .*test_record.py"),
        (autograd.no_grad()(lambda w: autograd.mul(w, w)), "no_grad"),
        (autograd.no_grad()(lambda w: w * w), "no history"),
        (lambda w: tensor.ones((1,)) * 2, "data, frozen or detached"),
    ],
)
def test_a_loss_that_reaches_no_parameter_is_refused(loss, cause):
    with autograd.record(), pytest.raises(GraphError, match=cause):
        opt.SGD(0.1)(loss(parameter([3.0])))


def test_types_are_those_outside(dev):
    half = parameter(normal(3, 3).astype(np.float16), dev)
    whole = tensor.from_numpy(np.arange(9).reshape(3, 3), dev)

    def results():
        return [half * 0.1, 3 / half, half + whole, half @ whole, half.as_type("float") @ half]

    outside = results()
    with autograd.record():
        for ours, plain in zip(results(), outside, strict=True):
            assert ours.dtype == plain.dtype
            assert_equal(ours, tensor.to_numpy(plain))
            assert autograd.gradients(tensor.sum(ours))[half].dtype == tensor.float16


def test_the_average_of_a_vector_is_a_tensor_only_if_it_has_a_history():
    w = parameter([1.0, 3.0])
    with autograd.record():
        assert type(tensor.average(w.detach())) is float
        assert_equal(gradient(tensor.average(w), w), [0.5, 0.5])


# Writes in place.


def test_a_sum_in_place_is_differentiated_and_seen_by_every_name(dev):
    w = parameter([3.0], dev)
    total = alias = tensor.zeros((1,), dev)
    with autograd.record():
        for factor in 1, 2:
            total += w * factor
        total *= w
    assert alias.item() == 27
    assert_equal(gradient(alias, w), [18])


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.set_value(1),
        lambda t: t.__iadd__(1),
        lambda t: t.detach().reshape((1, 2)).__imul__(2),
        lambda t: t.data.copy_from_array([1, 2]),
    ],
)
@pytest.mark.parametrize("victim", ["input", "parameter", "result"])
def test_overwriting_what_a_gradient_needs_raises_before_any_update(dev, write, victim):
    x, w, b = tensor.ones((2,), dev), parameter([1.0, 2.0], dev), parameter([1.0], dev)
    with autograd.record():
        y = tensor.exp(x * w * w)
        loss = tensor.sum(y) + b
        write({"input": x, "parameter": w, "result": y}[victim])
    with pytest.raises(GraphError, match="overwritten"):
        opt.SGD(0.1)(loss)
    assert b.item() == 1


def test_a_write_that_spoils_nothing_is_allowed():
    w = parameter([3.0])
    with autograd.record():
        h = w + 1
        y = h * 2
        h += w
        assert_equal(gradient(y + h, w), [4])
        np.from_dlpack(w)


def test_a_step_spoils_a_retained_graph():
    w, sgd = parameter([3.0]), opt.SGD(0.1)
    with autograd.record():
        sgd(loss := w * w, retain_graph=True)
        with pytest.raises(GraphError, match="optimizer's step"):
            sgd(loss)


def test_writes_that_a_view_would_miss_are_refused():
    w = parameter([1.0, 2.0])
    with autograd.record():
        view = tensor.zeros((2, 1)).reshape((2,))
        with pytest.raises(GraphError, match="view"):
            view += w
        h = w + 1
        view = h.reshape((2, 1))
        h *= 2
        with pytest.raises(GraphError, match="another tensor on its memory"):
            tensor.sum(view)


def test_an_update_in_the_block_is_not_recorded():
    w, average = parameter([3.0]), parameter([0.0])
    average.stores_grad = False  # As a frozen layer's.
    with autograd.record():
        for _ in range(2):
            for each, dw in autograd.backward(w * w + average):
                each -= 0.1 * dw + 0.05 * each
            average += w
    assert w.origin is average.origin is None
    assert_close(w, [3 * 0.75**2])


# Operators.


class Cube(autograd.Operator):
    """As SINGA's users write them."""

    def forward(self, x):
        x = tensor.from_raw_tensor(x)
        if autograd.training:
            self.x = x
        y = x * x
        y *= x
        assert y.origin is None
        return y.data

    def backward(self, dy):
        return (tensor.from_raw_tensor(dy) * self.x * self.x * 3).data


def test_a_programs_operator_is_told_to_keep_its_input_even_in_evaluation():
    w, net = parameter([2.0]), layer.Sequential(lambda x: Cube()(x)[0])
    net.eval()
    with autograd.record():
        assert_equal(gradient(net(w) * 1, w), [12])


@pytest.mark.parametrize("name", ["mse_loss", "cross_entropy", "binary_cross_entropy", "smoothed"])
def test_a_target_gets_its_gradient(dev, name):
    torch = pytest.importorskip("torch")
    ours, theirs = {
        "mse_loss": (autograd.mse_loss, torch.nn.functional.mse_loss),
        "cross_entropy": (autograd.cross_entropy, lambda p, t: -(t * p.log()).sum() / 3),
        "binary_cross_entropy": (
            autograd.binary_cross_entropy,
            lambda p, t: -(t * (p + 1e-4).log() + (1 - t) * (1 - p + 1e-4).log()).sum() / 3,
        ),
        "smoothed": (
            lambda x, t: autograd.softmax_cross_entropy(x, t, label_smoothing=0.2),
            lambda x, t: torch.nn.functional.cross_entropy(x, t, label_smoothing=0.2),
        ),
    }[name]
    values = [normal(3, 4, seed=seed) for seed in (0, 1)]
    mine = [parameter(each, dev) for each in values]
    references = [torch.tensor(each, requires_grad=True) for each in values]
    with autograd.record():
        found = autograd.gradients(ours(*map(tensor.softmax, mine)) * 2)
    (theirs(*(each.softmax(-1) for each in references)) * 2).backward()
    for each, reference in zip(mine, references, strict=True):
        assert_close(found[each], reference.grad.numpy())


def test_a_setting_with_a_history_warns_in_the_block_too():
    slope = parameter([0.1])
    with autograd.record(), pytest.warns(GradientWarning, match="the slope of leakyrelu"):
        autograd.leakyrelu(tensor.ones((2,)), slope)


def test_what_was_recorded_is_exported():
    runtime = pytest.importorskip("onnxruntime")
    w = parameter(normal(4, 3))

    def network(x):
        h = tensor.square(x[:, ::-1] * 2) @ w
        return tensor.softmax(h / (1 + (h >= 0)) - tensor.sum_columns(x))

    x, other = tensor.from_numpy(normal(2, 4)), normal(2, 4, seed=1)
    with autograd.record():
        exported = sonnx.to_onnx([x], [network(x)])
    session = runtime.InferenceSession(exported.SerializeToString())
    (actual,) = session.run(None, {exported.graph.input[0].name: other})
    assert_close(network(tensor.from_numpy(other)), actual)


# Memory.


@pytest.mark.parametrize("block", [autograd.no_grad, autograd.record, threading.Lock])
def test_kept_results_do_not_keep_their_batches(block):
    net, sgd, kept, storages = layer.Linear(1), opt.SGD(0), [], []
    for _ in range(16):
        x, y = tensor.zeros((2**20, 1)), tensor.zeros((2**20, 1))
        storages += weakref.ref(x.data.storage), weakref.ref(y.data.storage)
        with block():
            kept.append(autograd.mse_loss(net(x), y))
        if block is autograd.record:
            sgd(kept[-1])
    assert sum(each() is not None for each in storages) <= 5  # 16 MiB, and y.


def test_an_export_says_so_when_a_constant_has_been_freed():
    x = tensor.zeros((2**22,))
    y = autograd.add(autograd.add(x, tensor.ones(x.shape)), tensor.ones(x.shape))
    with pytest.raises(ArgumentError, match="has been freed"):
        sonnx.to_onnx([x], [y])


def test_a_very_long_graph_is_freed_without_recursion():
    y = w = parameter([1.0])
    with autograd.record():
        for _ in range(50_000):
            y = autograd.identity(y)
    reference = weakref.ref(w)
    del y, w
    assert reference() is None


@pytest.mark.parametrize(
    "compute",
    [
        tensor.sum,
        tensor.sum_rows,
        tensor.sum_columns,
        lambda w: w[0, 1:],
        lambda w: w @ tensor.ones((2,)),
        lambda w: tensor.tensordot(w, tensor.ones((2, 2))),
    ],
)
def test_a_result_that_was_reshaped_on_its_way_out_is_no_view(compute):
    w = parameter([[1.0, 2.0], [3.0, 4.0]])
    with autograd.record():
        plain, scaled = compute(w), compute(w)
        scaled *= 3
        assert_equal(gradient(tensor.sum(scaled), w), 3 * gradient(tensor.sum(plain), w))


def test_a_sum_that_a_layer_keeps_in_an_attribute_is_differentiated():
    class Penalised(layer.Layer):
        def initialize(self, x):
            self.w = parameter([3.0])

        def forward(self, x):
            self.penalty = tensor.zeros((1,))
            self.penalty += self.w**2

    net = Penalised()
    with autograd.record():
        net(None)
    assert_equal(gradient(net.penalty, net.w), [6])


def test_a_parameter_that_was_computed_in_the_block_is_updated_in_place():
    with autograd.record():
        w = tensor.ones((1,)) * 4
        w.stores_grad = True
        for _ in range(2):
            w -= 0.25 * autograd.gradients(w * w)[w]
    assert w.item() == 1


def test_a_term_that_is_added_after_the_block_warns():
    w = parameter([3.0])
    with autograd.record():
        loss = w * 2
    loss += w * w
    with pytest.warns(GradientWarning, match="ignores the write"):
        gradient(loss, w)


def test_clearing_requires_grad_warns_that_it_freezes_nothing():
    w = parameter([3.0])
    w.requires_grad = False
    with autograd.record(), pytest.warns(GradientWarning, match="freeze"):
        gradient(w * tensor.ones((1,)), w)


@pytest.mark.parametrize(
    ("norm", "values", "slope"),
    [("l1", [3, -4], [0.5, -0.5]), ("l2", [3, -4], [0.3, -0.4]), ("l2", [0, 0], [0, 0])],
)
def test_a_norm_can_be_a_term_of_the_loss(norm, values, slope):
    w = parameter(np.float32(values))
    with autograd.record():
        loss = 2 * getattr(w, norm)()
        assert type(loss.l1()) is float
    assert loss.item() == 2 * getattr(w, norm)()
    assert_close(gradient(loss, w), 2 * np.float32(slope))


def test_buffers_that_a_step_updates_are_still_saved():
    class Tracking(layer.Layer):
        def __init__(self):
            self.w = parameter([3.0])
            self.count, self.mean, self.total, self.h = (tensor.zeros((1,)) for _ in range(4))

        def forward(self):
            self.h = self.w * 2
            self.count = self.count + 1
            self.mean = 0.5 * self.mean + 0.5 * self.h.detach()
            self.total += self.h

    net = Tracking()
    with autograd.record():
        net(), net()
    saved = {name: each.item() for name, each in net.get_states().items()}
    assert saved == {"w": 3, "count": 2, "mean": 4.5, "total": 12}


def test_a_frozen_parameter_that_began_as_a_copy_is_quiet():
    autograd.training = True
    first, second = layer.Linear(2, 2), layer.Linear(2, 2)
    second.W = first.W.clone()
    second.W.stores_grad = True
    second.freeze()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        second(tensor.ones((1, 2)))


def test_a_running_average_keeps_a_bounded_history():
    with autograd.record():
        average = tensor.zeros((1,)) + 1
        first = weakref.ref(average.origin.node)
        for _ in range(20_010):
            average = autograd.identity(average)
    assert first() is None and average.item() == 1


def test_an_earlier_view_of_what_was_given_a_history_is_refused():
    with autograd.record():
        total = tensor.zeros((2, 1))
        view = total.reshape((2,))
        total += parameter([1.0])
        with pytest.raises(GraphError, match="another tensor on its memory"):
            tensor.sum(view)


def test_copies_that_are_never_differentiated_warn():
    w = parameter([3.0])
    before = w * 2
    with autograd.record():
        for cut in before, copy.copy(w * 2), tensor.zeros((1,)).set_value(w * 2):
            with pytest.warns(GradientWarning, match="no gradient flows back"):
                cut * w


def test_params_that_leave_out_lazy_layers_warn():
    net = layer.Sequential(layer.Linear(3, 3), layer.Linear(1))
    with pytest.warns(RuntimeWarning, match="will make at its first call"):
        opt.SGD(0.1, params=net.get_params())
    opt.SGD(0.1, params=net)
    net(tensor.ones((1, 3)))
    opt.SGD(0.1, params=net.get_params())


def test_a_penalty_on_a_gradient_warns():
    w = parameter([3.0])
    with autograd.record():
        slope = autograd.gradients(w * w)[w]
        autograd.gradients(w + slope.detach() ** 2)
        with pytest.warns(GradientWarning, match="no second derivatives"):
            autograd.gradients(w + slope**2)
