"""What PyTorch exports has its values and gradients here, and can be exported again."""

import functools
import io
import os
import warnings

import numpy as np
import pytest
from support.arrays import assert_close, normal
from support.devices import require_module
from support.onnx_models import in_onnxruntime, model_of, node

from singa import autograd, layer, opt, sonnx, tensor

torch = require_module("torch")
nn, F = torch.nn, torch.nn.functional
FREE = {0: "batch", 1: "length"}


class Applied(nn.Module):
    def __init__(self, function, module=None):
        super().__init__()
        self.function, self.module = function, module

    def forward(self, x):
        return self.function(self.module, x) if self.module else self.function(x)


def recurrent(module):
    """All of its results count."""

    def run(module, x):
        y, last = module(x)
        return y + sum(each.sum() for each in last)

    return Applied(run, module)


def encoder(causal):
    def run(module, x):
        length = x.shape[1]
        mask = torch.full((length, length), -torch.inf).triu(1) if causal else None
        return module(x, mask, is_causal=causal)

    block = nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True)
    return Applied(
        run, nn.TransformerEncoder(block, 1 if causal else 2, enable_nested_tensor=False)
    )


def left_padded(x):
    """The first query sees no key."""
    heads, seen = x[:, None], torch.arange(x.shape[1]) > 0
    return F.scaled_dot_product_attention(heads, heads, heads, seen.expand(5, 5).tril())


PICKS = torch.tensor([[[4, 0], [4, 4], [1, 2]], [[0, 0], [3, 1], [2, 2]]])
SEQUENCES, IMAGES = (3, 5, 4), (2, 4, 3, 5)
NETWORKS = {  # Each is named for an operator that its export must have.
    "LayerNormalization": (lambda: nn.LayerNorm((3, 5)), IMAGES),
    "Gelu": (lambda: nn.GELU("tanh"), SEQUENCES),
    "HardSwish": (nn.Hardswish, SEQUENCES),
    "ConvTranspose": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2), IMAGES),
    "ConvTranspose 1d": (lambda: nn.ConvTranspose1d(5, 2, 3, 2, dilation=2), SEQUENCES),
    "ConvTranspose 3d": (lambda: nn.ConvTranspose3d(4, 2, 2, 2, 1, 1, 2), (*IMAGES, 2)),
    "InstanceNormalization": (lambda: nn.InstanceNorm2d(4, affine=True), IMAGES),
    "InstanceNormalization of groups": (lambda: nn.GroupNorm(2, 4), IMAGES),
    "LSTM": (lambda: recurrent(nn.LSTM(4, 3, 2, bidirectional=True)), SEQUENCES),
    "GRU": (lambda: recurrent(nn.GRU(4, 3, batch_first=True)), SEQUENCES),
    "RNN": (lambda: recurrent(nn.RNN(4, 3, nonlinearity="relu")), SEQUENCES),
    "LogSoftmax": (lambda: nn.LogSoftmax(1), SEQUENCES),
    "ReduceL2": (lambda: Applied(lambda x: F.normalize(x.relu()[..., :2], dim=1)), SEQUENCES),
    "ReduceMax": (lambda: Applied(lambda x: x.clamp(max=0.5).amax((0, 2))), SEQUENCES),
    "Mod": (lambda: Applied(lambda x: torch.fmod(3 * x, x[:1].abs() + 0.5)), SEQUENCES),
    "Trilu": (lambda: Applied(lambda x: x.tril(-1) + 2 * x.triu(1)), SEQUENCES),
    "CumSum": (lambda: Applied(lambda x: x.cumsum(1)), SEQUENCES),
    "Range": (lambda: Applied(lambda x: x * torch.arange(x.shape[1])[:, None]), SEQUENCES),
    "IsNaN after a row that sees no key": (lambda: Applied(left_padded), SEQUENCES),
    "GatherElements": (lambda: Applied(lambda x: x.gather(1, PICKS)), SEQUENCES),
    "Einsum": (
        lambda: Applied(lambda x: torch.einsum("bij,bkj,bk->bi", x, x, x[..., 0])),
        SEQUENCES,
    ),
    "LayerNormalization in an encoder": (lambda: encoder(False), SEQUENCES),
    "Trilu in a causal encoder": (lambda: encoder(True), SEQUENCES),
}


def exported(network, x):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network, (torch.tensor(x),), file, dynamo=False, opset_version=20, input_names=["x"],
            dynamic_axes={"x": FREE if x.shape == SEQUENCES else {0: "batch"}},
            do_constant_folding=False,
        )  # fmt: skip
    file.seek(0)
    return sonnx.load(file)


@functools.cache
def in_pytorch(name):
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    theirs, x = make(), torch.tensor(normal(*shape), requires_grad=True)
    for each in theirs.parameters():  # Ones and zeros would hide a mix-up.
        each.data += 0.3 * torch.randn(each.shape)
    original, y = exported(theirs, x.detach().numpy()), theirs(x)
    y.backward(torch.tensor(normal(*y.shape, seed=1)))
    return theirs, original, x, y


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_of_pytorch(name, dev):
    theirs, original, their_x, due = in_pytorch(name)
    assert name.split()[0] in {each.op_type for each in original.graph.node}
    array, weights = their_x.detach().numpy(), normal(*due.shape, seed=1)
    ours, x = sonnx.SONNXModel(original), tensor.from_numpy(array, dev)
    x.stores_grad = True
    with autograd.record():
        (y,) = ours.forward(x)
        found = autograd.gradients(tensor.sum(y * tensor.from_numpy(weights, dev)))
    assert_close(y, due.detach().numpy())
    assert_close(found[x], their_x.grad.numpy())
    assert set(ours.get_params()) == set(dict(theirs.named_parameters()))
    for key, each in theirs.named_parameters():
        assert_close(found[ours.get_params()[key]], each.grad.numpy())
    x = tensor.from_numpy(array, dev)
    again = sonnx.to_onnx([x], ours.forward(x))
    assert_close(in_onnxruntime(again, [array])[0], due.detach().numpy())


def test_a_model_goes_in_and_out_with_a_free_length():
    """Not the stock encoder, whose export has its length written into a Reshape."""

    def run(lstm, x):
        h = (lstm(x)[0] * torch.arange(x.shape[1])[:, None])[:, None]
        return F.scaled_dot_product_attention(h, h, h, is_causal=True)

    theirs, array = Applied(run, nn.LSTM(4, 6, batch_first=True)), normal(*SEQUENCES)
    original, other = exported(theirs, array), normal(2, 9, 4)
    again = sonnx.export(sonnx.SONNXModel(original), [array], FREE)
    for (found,) in sonnx.prepare(original).run([other]), in_onnxruntime(again, [other]):
        assert_close(found, theirs(torch.tensor(other)).detach().numpy())


def agrees_with_onnxruntime(original, *arrays):
    inputs = [tensor.from_numpy(each) for each in arrays]
    outputs = sonnx.prepare(original).run(inputs)
    again = sonnx.to_onnx(inputs, outputs, keep_order=True)
    runs = in_onnxruntime(original, arrays), in_onnxruntime(again, arrays)
    for ours, due, once_more in zip(outputs, *runs, strict=True):
        assert_close(ours, due)
        assert_close(once_more, due)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_an_lstm_with_lengths_and_first_states(direction):
    count = 1 + (direction == "bidirectional")
    inputs = {"x": normal(4, 3, 2), "n": np.int32([4, 1, 3]), "h": normal(count, 3, 5)}
    weights = {"w": (20, 2), "r": (20, 5), "b": (40,), "c": (3, 5)}
    lstm = node("LSTM", [*"xwrbnhc"], [*"yHC"], hidden_size=5, direction=direction)
    stored = {name: normal(count, *shape, seed=1) for name, shape in weights.items()}
    agrees_with_onnxruntime(model_of([lstm], inputs, "yHC", 14, **stored), *inputs.values())


@pytest.mark.parametrize(
    "settings",
    [
        {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"strides": [2, 2], "output_shape": [6, 8]},
        {"strides": [3, 2], "pads": [0, 2, 1, 0], "output_padding": [2, 1], "group": 2},
    ],
)
def test_the_padding_of_a_transposed_convolution(settings):
    x, nodes = normal(2, 2, 3, 4), [node("ConvTranspose", ["x", "w"], ["y"], **settings)]
    agrees_with_onnxruntime(model_of(nodes, {"x": x}, w=normal(2, 3, 3, 3)), x)


def test_the_gradient_of_a_reversed_exclusive_sum():
    nodes = [node("CumSum", ["x", "axis"], ["y"], exclusive=1, reverse=1)]
    original = model_of(nodes, {"x": normal(4)}, axis=np.int64(0))
    agrees_with_onnxruntime(original, normal(4))
    x = tensor.Tensor(data=normal(4), stores_grad=True)
    with autograd.record():
        loss = tensor.sum(sonnx.prepare(original).run([x])[0])
    assert_close(autograd.gradients(loss)[x], [0, 1, 2, 3])


@pytest.mark.skipif(os.environ.get("SINGA_TEST_PUBLISHED") != "1", reason="downloads 90 MB")
def test_minilm_agrees_with_onnxruntime_and_trains():
    hub = require_module("huggingface_hub")
    original = sonnx.load(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    encoder = sonnx.SONNXModel(original)

    def batch(size, length):
        ids = np.random.default_rng(length).integers(1000, 20000, (size, length))
        mask = np.arange(length) < length - 2 * np.arange(size)[:, None]
        return [ids, mask.astype(np.int64), np.zeros_like(ids)]

    def check(exported, dtype):
        autograd.training = False
        for inputs in batch(2, 7), batch(3, 40):
            (due,) = in_onnxruntime(exported, [each.astype(dtype) for each in inputs])
            np.testing.assert_allclose(encoder.forward(*inputs)[0], due, rtol=0, atol=2e-5)

    check(original, np.int64)
    *inputs, labels = map(tensor.from_numpy, [*batch(4, 12), np.int32([0, 1, 1, 0])])
    head, adam, losses = layer.Linear(384, 2), opt.Adam(1e-4), []
    head(tensor.zeros((1, 384)))
    head.freeze()  # So only the imported weights can lower the loss.
    before = {name: tensor.to_numpy(each) for name, each in encoder.get_params().items()}
    for _ in range(8):
        with autograd.record():
            features = autograd.reduce_mean(encoder.forward(*inputs)[0], [1], keepdims=0)
            loss = autograd.softmax_cross_entropy(head(features), labels)
        adam(loss)
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4
    for name, each in encoder.get_params().items():
        assert (tensor.to_numpy(each) != before[name]).any(), name
    check(sonnx.export(encoder, inputs, FREE), np.int32)
