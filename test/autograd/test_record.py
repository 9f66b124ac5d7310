"""`record()`, `no_grad()`, writes in place, and what a kept result holds."""

import pickle
import threading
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
