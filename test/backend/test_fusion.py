"""Fused equals unfused, whatever a program does with the tensors in between."""

import gc
import itertools

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, computed, gradients, normal, parameter
from support.devices import require_module

from singa import autograd, layer, tensor
from singa._core.tensor import channels_last
from singa.backend.fusion import Fusion
from singa.errors import GradientWarning

DIMS = 3, 5, 4, 3


@pytest.fixture
def fused(dev, monkeypatch):
    if not isinstance(dev.backend, Fusion):
        pytest.skip("the plain back end fuses nothing")
    monkeypatch.setattr(dev.backend, "fuses", True)
    return dev


def image(dev, dims=DIMS, seed=0, shift=0.0):
    """Laid out as a convolution leaves it."""
    x = parameter(normal(*dims, seed=seed) + np.float32(shift), dev)
    x.data = x.data.with_strides(channels_last(dims))
    return x


def norm(dev, channels=DIMS[1], seed=0):
    made = layer.BatchNorm2d(channels)
    made.scale.copy_from_numpy(normal(channels, seed=seed + 10))
    made.bias.copy_from_numpy(normal(channels, seed=seed + 20))
    for each in made.get_states().values():
        each.to_device(dev)
    return made


def both_ways(dev, program, **tolerances):
    """The program returns arrays or tensors."""
    results = []
    for dev.backend.fuses in True, False:
        found = program()
        results.append([tensor.to_numpy(y) if isinstance(y, tensor.Tensor) else y for y in found])
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        assert_equal(np.isnan(actual), np.isnan(expected), f"NaN in result {index}")
        assert_close(np.nan_to_num(actual), np.nan_to_num(expected), str(index), **tolerances)
    computed(results[0][0])
    return results[0]


def with_gradients(y, *inputs):
    return [y, *gradients(y, normal(*y.shape, seed=9), *inputs)]


relu, add = autograd.relu, autograd.add

GRAPHS = {
    "norm": lambda a, b, x, r: a(x),
    "relu": lambda a, b, x, r: add(relu(a(x)), r),
    "add": lambda a, b, x, r: add(a(x), r),
    "residual first": lambda a, b, x, r: relu(add(r, a(x))),
    "two residuals": lambda a, b, x, r: relu(add(add(a(x), r), x)),
    "two norms": lambda a, b, x, r: relu(add(a(x), b(r))),
    "added to itself": lambda a, b, x, r: relu(add(y := a(x), y)),
    "norm used twice": lambda a, b, x, r: add(relu(y := a(x)), b(y)),
    "sum used twice": lambda a, b, x, r: add(relu(y := add(a(x), r)), y),
    "relu used thrice": lambda a, b, x, r: add(add(b(y := relu(a(x))), y), y),
    "relu twice": lambda a, b, x, r: relu(relu(a(x))),
    "two blocks": lambda a, b, x, r: relu(add(b(y := relu(add(a(x), r))), y)),
    "relu before norm": lambda a, b, x, r: b(relu(add(x, r))),
    "broadcast": lambda a, b, x, r: relu(add(a(x), autograd.globalaveragepool(r))),
    "transposed": lambda a, b, x, r: relu(autograd.transpose(a(x), (0, 1, 3, 2))),
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_values_and_gradients(fused, graph):
    def program():
        a, b, x, r = norm(fused), norm(fused, seed=1), image(fused), image(fused, seed=1)
        y = GRAPHS[graph](a, b, x, r)
        return [*with_gradients(y, x, *([] if graph == "relu before norm" else [a.scale, a.bias]))]

    both_ways(fused, program)


@pytest.mark.parametrize(
    "dims", [(2, 1, 3, 3), (5, 3, 7, 1), (2, 17, 5, 7), (33, 8), (3, 36, 9, 5)]
)
@pytest.mark.parametrize("shift", [0, 1000])
def test_a_block_against_pytorch(fused, dims, shift):
    torch = require_module("torch")
    a, b = norm(fused, dims[1]), norm(fused, dims[1], seed=1)
    x, r = image(fused, dims, shift=shift), image(fused, dims, seed=1)
    inputs = x, r, a.scale, a.bias, b.scale, b.bias
    ours = with_gradients(GRAPHS["two blocks"](a, b, x, r), *inputs)

    twins = [torch.tensor(computed(t), dtype=float, requires_grad=True) for t in inputs]
    y = (torch.nn.functional.batch_norm(twins[0], None, None, *twins[2:4], True) + twins[1]).relu()
    y = (torch.nn.functional.batch_norm(y, None, None, *twins[4:], True) + y).relu()
    y.backward(torch.tensor(normal(*dims, seed=9), dtype=float))
    for actual, expected in zip(ours, [y.detach(), *(t.grad for t in twins)], strict=True):
        # float32 holds a mean of 1000 to 3e-5, and that error is in every element of a channel.
        error = (1e-3 if shift else 1e-5) * max(1, float(expected.abs().max()))
        assert_close(actual, expected.numpy(), rtol=0, atol=error)


@pytest.mark.parametrize("outputs", [3, 8])
def test_convolution_bias_and_relu(fused, outputs):
    def program():
        fused.SetRandSeed(0)
        conv, dense = layer.Conv2d(DIMS[1], outputs, 3), layer.Linear(6 * outputs // 3, 7)
        for seed, each in enumerate([conv.W, conv.b, dense.W, dense.b]):
            each.copy_from_numpy(normal(*each.shape, seed=seed))
        x = image(fused)
        y = relu(dense(autograd.flatten(relu(conv(x)))))
        return with_gradients(y, x, conv.W, conv.b, dense.W, dense.b)

    both_ways(fused, program)


@pytest.mark.parametrize("read", list(itertools.permutations(range(3))))
def test_intermediates_can_be_read_in_any_order(fused, read):
    def program():
        x = image(fused)
        stages = [normed := norm(fused)(x), total := add(normed, image(fused, seed=1)), relu(total)]
        return [tensor.to_numpy(stages[i]) for i in read] + with_gradients(stages[2], x)

    both_ways(fused, program)


WRITES = {
    "fill": lambda t: t.set_value(7),
    "upload": lambda t: t.copy_from_numpy(np.full(t.shape, 7)),
    "in place": lambda t: t.__imul__(3),
    "through a view": lambda t: t.data.permuted().SetFloatValue(7),
    "retype": lambda t: t.data.ToType(tensor.float16),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("victim", range(7))
def test_an_input_overwritten_before_use(fused, victim, write):
    def program():
        autograd.training = False
        bn, x, r = norm(fused), image(fused), image(fused, seed=1)
        total = add(normed := bn(x), r)
        inputs = x, r, normed, bn.scale, bn.bias, bn.running_mean, bn.running_var
        WRITES[write](inputs[victim])
        return [relu(total), total, normed]

    both_ways(fused, program)


def test_a_result_overwritten_before_backward_loses_its_mask(fused):
    def program():
        x = image(fused)
        y = relu(norm(fused)(x))
        y.data.copy_from_array(normal(*DIMS, seed=3))
        with pytest.warns(GradientWarning, match="overwritten"):
            return with_gradients(y, x)

    both_ways(fused, program)


def test_an_input_may_take_its_own_result(fused):
    def program():
        x = image(fused)
        x += norm(fused)(x)
        return [x]

    both_ways(fused, program)


def test_nothing_is_deferred_on_exported_memory(fused):
    x = image(fused)
    before = norm(fused)(x)
    outside = x.data.export()
    after = norm(fused)(x)
    outside[...] = 0
    expected = computed(norm(fused)(image(fused)))
    assert_equal(before, expected)
    assert_equal(after, expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", ["x", "residual"])
def test_nan_spreads_as_it_would(fused, place, value):
    def program():
        arrays = {"x": image(fused), "residual": image(fused, seed=1)}
        poisoned = tensor.to_numpy(arrays[place])
        poisoned[1, 2, 0, 0] = value
        arrays[place].copy_from_numpy(poisoned)
        y = relu(add(norm(fused)(arrays["x"]), arrays["residual"]))
        return with_gradients(y, *arrays.values())

    y, *_ = both_ways(fused, program)
    assert not np.isfinite(y[1, 2, 0, 0])
    assert np.isfinite(y[:, 1]).all()


def test_a_block_takes_one_kernel_each_way(fused, monkeypatch):
    calls = []
    for name in "affine", "flow", "flow_through_norm":
        kernel = getattr(fused.backend, name)
        monkeypatch.setattr(
            fused.backend, name, lambda *a, n=name, k=kernel: calls.append(n) or k(*a)
        )
    a, b, x, r = norm(fused), norm(fused, seed=1), image(fused), image(fused, seed=1)
    r.stores_grad = False
    y = autograd.globalaveragepool(GRAPHS["two blocks"](a, b, x, r))
    gradients(y, normal(*y.shape), x)
    assert calls == ["affine"] * 2 + ["flow_through_norm"] * 2


def test_results_that_nobody_reads_leave_nothing_behind(fused):
    autograd.training = False
    bn, x = norm(fused), image(fused)

    def objects_after(steps):
        for _ in range(steps):
            bn(x)
        gc.collect()
        return len(gc.get_objects())

    assert objects_after(5) + 100 > objects_after(500)


@pytest.mark.parametrize(("value", "deferred"), [("", True), ("1", True), ("0", False)])
def test_the_variable_turns_it_off(fused, monkeypatch, value, deferred):
    monkeypatch.setenv("SINGA_FUSE", value)
    del fused.backend.fuses
    assert (norm(fused)(image(fused)).data.recipe is not None) == deferred


def test_a_residual_written_with_plus_is_fused_too(fused):
    x = image(fused)
    with autograd.record():
        total = norm(fused)(x) + x
    assert total.data.recipe.residual is not None
