"""AdamW, and clipping by the global norm, against PyTorch."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal, parameter
from support.devices import require_module
from support.exchange import loss_with

from singa import checkpoint, opt, tensor
from singa.errors import ArgumentError

SHAPES = [(5, 3), (2, 3, 2, 2), (1,)]


def gradients(step):
    """Every other step's norm is below the limit of 2."""
    return [normal(*shape, seed=step + 1) * (0.01 if step % 2 else 1) for shape in SHAPES]


def trained(optimizer, parameters, steps=range(4)):
    for step in steps:
        optimizer(loss_with(parameters, gradients(step)))
    return np.concatenate([tensor.to_numpy(each).ravel() for each in parameters])


def new_parameters(dev):
    return [parameter(normal(*shape), dev) for shape in SHAPES]


def trained_by_torch(kind, limit, *settings):
    torch = require_module("torch")
    twins = [torch.tensor(normal(*shape), requires_grad=True) for shape in SHAPES]
    optimizer = getattr(torch.optim, kind)(twins, *settings)
    for step in range(4):
        for twin, gradient in zip(twins, gradients(step), strict=True):
            twin.grad = torch.tensor(gradient)
        if limit:
            torch.nn.utils.clip_grad_norm_(twins, limit)
        optimizer.step()
    return np.concatenate([each.detach().numpy().ravel() for each in twins])


@pytest.mark.parametrize("limit", [None, 2])
def test_adamw(dev, limit):
    ours = trained(opt.AdamW(0.1, 0.8, 0.9, 1e-3, 0.5, clip_norm=limit), new_parameters(dev))
    assert_close(ours, trained_by_torch("AdamW", limit, 0.1, (0.8, 0.9), 1e-3, 0.5))


def test_adamw_has_torchs_defaults():
    assert_close(trained(opt.AdamW(), new_parameters(None)), trained_by_torch("AdamW", None), "", 0)


class Applies(opt.SGD):
    def apply(self, param_name, param_value, param_grad):
        super().apply(param_name, param_value, param_grad)


class SkipsInit(opt.Optimizer):
    def __init__(self, lr):
        self.rate = lr

    def update(self, param, grad):
        tensor.axpy(-self.rate, grad, param)

    def step(self):
        pass


@pytest.mark.parametrize("kind", [opt.SGD, Applies, SkipsInit])
def test_any_optimizer_clips(dev, kind):
    optimizer = kind(0.1)
    optimizer.set_clip_norm(2)
    assert_close(trained(optimizer, new_parameters(dev)), trained_by_torch("SGD", 2, 0.1))


@pytest.mark.parametrize("kind", [opt.SGD, Applies])
@pytest.mark.parametrize(("scale", "length"), [(0.1, 0.5), (0.5, 1), (-0.5, -1)])
def test_the_scaled_gradients_are_clipped_across_devices_and_types(dev, kind, scale, length):
    weights = [parameter(np.float16([0]), dev), parameter(np.float32([0]))]
    given = [tensor.from_numpy(np.float16([3]), dev), tensor.from_numpy(np.float32([4]))]
    pairs = [(weight, each.data) for weight, each in zip(weights, given, strict=True)]
    kind(1, clip_norm=1).update_all(pairs, scale)
    assert_close(weights[0], [-0.6 * length], rtol=1e-3)
    assert_close(weights[1], [-0.8 * length])
    assert_equal([each.l1() for each in given], [3, 4])


def test_a_nan_gradient_is_not_hidden(dev):
    weights = [parameter(np.zeros(1), dev) for _ in range(2)]
    opt.SGD(1, clip_norm=1)(loss_with(weights, np.float32([[np.nan], [1]])))
    assert np.isnan(tensor.to_numpy(weights[1])).all()


def test_a_checkpoint_carries_adamw_on(dev, tmp_path):
    first, second = (opt.AdamW(0.1, clip_norm=2) for _ in range(2))
    parameters, resumed = new_parameters(dev), new_parameters(dev)
    trained(first, parameters, range(2))
    checkpoint.save(tmp_path / "run", parameters, first)
    checkpoint.load(tmp_path / "run", resumed, second)
    assert_equal(trained(second, resumed, range(2, 4)), trained(first, parameters, range(2, 4)))


@pytest.mark.parametrize("limit", [0, -1, np.nan, np.inf, "1", True])
def test_a_bad_limit(limit):
    with pytest.raises(ArgumentError, match="clip_norm must be a positive number"):
        opt.Adam(clip_norm=limit)


def test_one_gradient_at_a_time_is_refused_rather_than_left_unclipped():
    sgd, weight = Applies(1, clip_norm=1), parameter(np.ones(1))
    sgd(loss_with([weight], [np.float32([0])]))
    with pytest.raises(ArgumentError, match="cannot serve clip_norm"):
        sgd.update(weight, weight)
    sgd.set_clip_norm(None)
    sgd.update(weight, weight)
    assert_equal(weight, [0])


class AmsGrad:
    state_names = "m", "v", "largest"

    def __init__(self, *settings, **keywords):
        super().__init__(*settings, **keywords)
        self.largest = {}

    def direction(self, parameter, gradient, mean, square, largest):
        super().direction(parameter, gradient, mean, square)
        xp, steps = parameter.data.backend.xp, self.iter + 1
        largest[...] = xp.maximum(largest, square)
        return mean / (1 - 0.8**steps) / (xp.sqrt(largest / (1 - 0.5**steps)) + 1e-3)


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("applies", [False, True])
def test_a_subclass_gives_the_direction(dev, name, limit, applies):
    class Own(AmsGrad, getattr(opt, name)):
        if applies:

            def apply(self, *arguments):
                super().apply(*arguments)

    ours = trained(Own(0.1, 0.8, 0.5, 1e-3, 0.5, clip_norm=limit), new_parameters(dev))
    assert_close(ours, trained_by_torch(name, limit, 0.1, (0.8, 0.5), 1e-3, 0.5, True))


@pytest.mark.parametrize("kind", [opt.RMSProp, opt.AdaGrad, opt.Adam])
def test_a_subclass_gives_each_parameter_its_settings(dev, kind):
    class ByAxes(kind):
        def setting(self, name, parameter=None):
            usual = super().setting(name, parameter)
            return usual * parameter.ndim() if name == "lr" and parameter is not None else usual

    grouped, parameters = kind(0.1, weight_decay=0.2), new_parameters(dev)
    for each in parameters:
        grouped.register([each], {"lr": 0.1 * each.ndim()})
    ours = trained(ByAxes(0.1, weight_decay=0.2), new_parameters(dev))
    assert_close(ours, trained(grouped, parameters))


class ClipsEach(opt.SGD):
    def limit(self):
        return self.clip_norm

    def apply(self, param_name, param_value, param_grad):
        length = np.linalg.norm(tensor.to_numpy(param_grad))
        scale = min(1, self.limit() / length) if self.limit() else 1
        super().apply(param_name, param_value, param_grad * float(scale))


class ByAttribute(ClipsEach):
    def __init__(self, lr):
        self.clip_norm = 0  # Off.
        super().__init__(lr)
        self.clip_norm = 2


class ByClass(ClipsEach):
    clip_norm = 2


class ByConfig(ClipsEach):
    def __init__(self, lr):
        super().__init__(lr)
        self.default_config["clip_norm"] = 2

    def limit(self):
        return self.default_config["clip_norm"]


@pytest.mark.parametrize("kind", [ByAttribute, ByClass, ByConfig])
def test_a_subclass_keeps_a_clip_norm_of_its_own(kind, tmp_path):
    sgd, weights = kind(1), [parameter(np.zeros(1)) for _ in range(2)]
    sgd(loss_with(weights, np.float32([[3], [1]])))
    checkpoint.save(tmp_path / "run", weights, sgd)
    checkpoint.load(tmp_path / "run", weights, sgd := kind(1))
    sgd.update(weights[0], tensor.from_numpy(np.float32([5])))
    assert_close(np.concatenate(weights), [-4, -1])
