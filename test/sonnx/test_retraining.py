"""Imported models train as the originals do, alone and across ranks, and can be saved."""

import copy
import io
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal
from support.devices import require_module
from support.onnx_models import in_onnxruntime, model_of, node
from support.ranks import worlds

from singa import autograd, checkpoint, layer, opt, sonnx, tensor

GOLDEN = Path(__file__).parents[1] / "golden/resnet.onnx"
X, LABELS = normal(4, 2, 8, 8), np.int32([0, 1, 2, 1])


def torch_resnet():
    torch = require_module("torch")
    nn = torch.nn

    def unit(inputs, outputs, kernel, stride, **settings):
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs, **settings))

    class ResNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(unit(2, 4, 3, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
            self.block = nn.Sequential(unit(4, 6, 3, 2), nn.ReLU(), unit(6, 6, 3, 1, eps=0.01))
            self.shortcut, self.fc = unit(4, 6, 1, 2, momentum=0.3), nn.Linear(6, 3)

        def forward(self, x):
            y = self.stem(x)
            y = nn.functional.adaptive_avg_pool2d((self.block(y) + self.shortcut(y)).relu(), 1)
            return self.fc(y.view(y.size(0), -1))

    torch.manual_seed(0)
    return torch, ResNet()


def exported(torch, network, **settings):
    """By the exporter that needs nothing but PyTorch."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network, (torch.tensor(X),), file, dynamo=False, input_names=["x"],
            dynamic_axes={"x": {0: "batch"}}, **settings,
        )  # fmt: skip
    file.seek(0)
    return sonnx.load(file)


class Classifier(sonnx.SONNXModel):
    def forward(self, x):
        return super().forward(x)[0]

    def train_one_batch(self, x, labels, optimizer):
        loss = autograd.softmax_cross_entropy(self.forward(x), labels)
        optimizer(loss)
        return loss


@pytest.mark.parametrize(("opset", "mode"), [(9, "EVAL"), (20, "TRAINING")])
def test_a_resnet_from_pytorch_trains_as_it_does_there(opset, mode, dev):
    torch, theirs = torch_resnet()
    training = getattr(torch.onnx.TrainingMode, mode)
    ours = Classifier(
        exported(torch, theirs, opset_version=opset, training=training, do_constant_folding=False)
    )
    x, labels = tensor.from_numpy(X, dev), tensor.from_numpy(LABELS, dev)
    ours.compile([x], is_train=True)
    assert set(ours.get_params()) == set(dict(theirs.named_parameters()))
    sgd = opt.SGD(0.1)
    for _ in range(3):
        theirs.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            theirs(torch.tensor(X)), torch.tensor(LABELS).long()
        )
        loss.backward()
        for each in theirs.parameters():  # torch.optim takes seconds to import.
            each.data -= 0.1 * each.grad
        our_loss = autograd.softmax_cross_entropy(ours.forward(x), labels)
        assert_close(our_loss, [loss.item()])
        for parameter, gradient in autograd.backward(our_loss):
            assert_close(
                gradient, theirs.get_parameter(parameter.name).grad.numpy(), parameter.name
            )
            sgd.update(parameter, gradient)
    for name, state in ours.get_states().items():
        assert_close(state, theirs.state_dict()[name].numpy(), name)
    ours.eval()
    expected = theirs.eval()(torch.tensor(X[:3])).detach().numpy()
    assert_close(ours(X[:3]), expected)
    assert_close(in_onnxruntime(sonnx.to_onnx([x], [ours(x)]), [X[:3]])[0], expected)


def test_pytorchs_default_export_matches_and_learns():
    torch, theirs = torch_resnet()
    theirs(torch.tensor(X))
    ours, x, sgd = Classifier(exported(torch, theirs)), tensor.from_numpy(X), opt.SGD(0.1)
    assert_close(ours.forward(x), theirs.eval()(torch.tensor(X)).detach().numpy())
    losses = [float(ours(x, tensor.from_numpy(LABELS), sgd)) for _ in range(5)]
    assert (np.diff(losses) < 0).all()


def test_what_trains():
    ones = np.ones(2, "f")
    nodes = [
        node("BatchNormalization", ["x", "ones", "bias", "ones", "ones"], ["a"]),
        node("Mul", ["a", "half"], ["b"]),
        node("Clip", ["b", "low"], ["c"]),
        node("Add", ["c", "forward"], ["y"]),
    ]
    stored = {
        "ones": ones,
        "bias": ones,
        "half": np.float32(0.5),
        "low": -ones[:1],
        "forward": ones,
    }
    x = tensor.from_numpy(normal(5, 2))
    model = sonnx.SONNXModel(model_of(nodes, {"x": normal(5, 2)}, **stored))
    assert set(model.get_params()) == {"ones", "bias", "forward"}
    model.sg_ir.tensor_map["bias"].stores_grad = False
    model.sg_ir.tensor_map["half"].stores_grad = True
    found = autograd.gradients(autograd.reduce_sum(model.forward(x)[0]))
    assert {each.name for each in found} == {"ones", "half", "forward"}
    states = model.get_states()
    assert_equal(states["ones"], ones)  # The statistics that began as this tensor have left it.
    assert_close(states["BatchNormalization_0.mean"], 0.9 + 0.1 * normal(5, 2).mean(0))
    model.set_params({"forward": 3 * ones})
    assert_equal(states["forward"], 3 * ones)


def test_constants_stay_constant_through_an_export():
    """If the exponent trained, its gradient for a negative base would make everything NaN."""
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Pow", ["a", "two"], ["b"]),
        node("Constant", [], ["mask"], value_floats=[1.0, 0.0]),
        node("Mul", ["b", "mask"], ["y"]),
    ]
    rows, w = normal(4, 3), normal(3, 2, seed=1)
    x = tensor.from_numpy(rows)
    first = sonnx.SONNXModel(model_of(nodes, {"x": rows}, opset=13, w=w, two=np.float32(2)))
    second = sonnx.SONNXModel(sonnx.to_onnx([x], first.forward(x)))
    ((weight, gradient),) = autograd.backward(autograd.reduce_sum(second.forward(x)[0]))
    assert weight.name == "w"
    assert_close(gradient, rows.T @ (2 * rows @ w * [1, 0]))


def test_a_classic_program_flags_every_initializer():
    nodes = [
        node("BatchNormalization", ["x", "scale", "bias", "mean", "var"], ["a"]),
        node("Reshape", ["a", "shape"], ["y"]),
    ]
    stored = dict.fromkeys(["scale", "bias", "mean", "var"], np.ones(2, "f"))
    rep = sonnx.prepare(model_of(nodes, {"x": X}, shape=[-1, 2], **stored))
    for each in rep.tensor_map.values():
        each.requires_grad = each.stores_grad = True
    found = autograd.gradients(autograd.reduce_sum(rep.run([tensor.from_numpy(X)])[0]))
    assert {each.name for each in found} == {"scale", "bias"}


class NewHead(Classifier):
    def __init__(self):
        super().__init__(GOLDEN)
        self.fc = layer.Linear(3)

    def forward(self, x):
        return self.fc(sonnx.SONNXModel.forward(self, x, last_layers=-4)[0])


def compiled(dev=None):
    model, x = NewHead(), tensor.from_numpy(X, dev)
    model.compile([x])
    return model, x, tensor.from_numpy(LABELS, dev)


def arrays(model):
    return {name: tensor.to_numpy(each) for name, each in model.get_states().items()}


def test_a_frozen_model_keeps_its_weights_and_statistics():
    model, x, labels = compiled()
    model.imported.freeze()
    before = arrays(model)
    model(x, labels, opt.SGD(0.1))
    assert {name for name, now in arrays(model).items() if (now != before[name]).any()} == {
        "fc.W",
        "fc.b",
    }


def test_saved_states_checkpoints_and_pickles(tmp_path, dev):
    (model, x, labels), sgd = compiled(dev), opt.SGD(0.1, 0.9)
    model(x, labels, sgd)
    model.save_states(tmp_path / "states.zip")
    checkpoint.save(tmp_path / "job", model, sgd)
    loaded, resumed, new_sgd = compiled(dev)[0], compiled(dev)[0], opt.SGD(0.1, 0.9)
    loaded.load_states(tmp_path / "states.zip")
    assert len(arrays(loaded)) == 16
    np.testing.assert_equal(arrays(loaded), arrays(model))
    checkpoint.load(tmp_path / "job", resumed, new_sgd)
    model(x, labels, sgd)
    resumed(x, labels, new_sgd)
    np.testing.assert_equal(arrays(resumed), arrays(model))


def test_a_copy_is_a_model_of_its_own():
    model, x, labels = compiled()
    before = arrays(model)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin(x, labels, opt.SGD(0.1))
        assert sum((now != before[name]).any() for name, now in arrays(twin).items()) == 14
    np.testing.assert_equal(arrays(model), before)


def test_a_checkpoint_of_what_prepare_returns(tmp_path):
    rep, other, sgd = sonnx.prepare(GOLDEN), sonnx.prepare(GOLDEN), opt.SGD(0.1)
    sgd(
        autograd.softmax_cross_entropy(
            rep.run([tensor.from_numpy(X)])[0], tensor.from_numpy(LABELS)
        )
    )
    checkpoint.save(tmp_path / "job", rep, sgd)
    checkpoint.load(tmp_path / "job", other, opt.SGD(0.1))
    np.testing.assert_equal(arrays(other.weights), arrays(rep.weights))


@worlds(2, transports=("shm", "nccl"))
def test_ranks_apply_the_mean_gradient(ranks):
    def step(optimizer, share, dev):
        model = Classifier(GOLDEN)
        x, labels = (tensor.from_numpy(each[share::2], dev) for each in (X, LABELS))
        model(x, labels, optimizer)
        return [tensor.to_numpy(each) for each in model.get_params().values()]

    first, second = ranks(lambda rank: step(rank.optimizer(), rank.index, rank.device))
    np.testing.assert_equal(first, second)
    alone = zip(*(step(opt.SGD(1.0), share, None) for share in (0, 1)), strict=True)
    for found, (a, b) in zip(first, alone, strict=True):
        assert_close(found, (a + b) / 2)
