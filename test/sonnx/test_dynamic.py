"""`export` gives a model that is right for other lengths, or refuses."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal
from support.onnx_models import in_onnxruntime

from singa import autograd, layer, model, sonnx, tensor, zoo
from singa.errors import ArgumentError

FREE = {0: "batch", 1: "length"}


def lengths(port):
    return [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]


def check(exported, network, *inputs):
    autograd.training = False
    due = network(*map(tensor.from_numpy, inputs))
    for (found,) in in_onnxruntime(exported, inputs), sonnx.prepare(exported).run(inputs):
        assert_close(due, found)


def tokens(batch, length):
    return np.random.default_rng(length).integers(0, 11, (batch, length), np.int32)


class Gpt(model.Model):
    """As users write one, with the lengths spelled out."""

    def __init__(self):
        self.tokens, self.positions = layer.Embedding(11, 8), layer.Embedding(12, 8)
        self.norm, self.qkv, self.drop = layer.LayerNorm(8), layer.Linear(24), layer.Dropout(0.5)
        self.rms = layer.RMSNorm(8)
        self.attention = layer.MultiHeadAttention(8, 4, key_heads=2, causal=True, rotary_base=50)
        self.mlp = layer.Sequential(layer.Linear(16), layer.GELU("tanh"), layer.Linear(8))

    def forward(self, ids):
        batch, length = ids.shape
        x = self.tokens(ids) + self.positions(tensor.from_numpy(np.arange(length), ids.device))
        q, k, v = (
            each.reshape((batch, length, 2, 4)).transpose((0, 2, 1, 3))
            for each in autograd.split(self.qkv(self.norm(self.drop(x))), 2, None, 3)
        )
        x += autograd.attention(q, k, v, True).transpose((0, 2, 1, 3)).reshape(x.shape)
        x = x + self.attention(self.rms(x))
        x = x + self.mlp(x.reshape((batch * length, 8))).reshape((batch, length, 8))
        return self.tokens.attend(x)


# A length that equals the width, the batch or the table's length must not confuse it.
@pytest.mark.real_gpu  # Its five runs take too long on the simulator.
@pytest.mark.parametrize("example", [(1, 8), (12, 12)])
def test_a_gpt_takes_any_batch_and_length(example, dev):
    gpt = Gpt()
    exported = sonnx.export(gpt, [tensor.from_numpy(tokens(*example), dev)], FREE)
    assert lengths(exported.graph.input[0]) == ["batch", "length"]
    assert lengths(exported.graph.output[0]) == ["batch", "length", 11]
    assert {"LayerNormalization", "Gelu"} <= {each.op_type for each in exported.graph.node}
    assert len(sonnx.SONNXModel(exported).get_params()) == len(gpt.get_params())
    for shape in (1, 1), (2, 5), (3, 12):
        check(exported, gpt.forward, tokens(*shape))


def test_a_padding_mask_and_a_second_length():
    attention = layer.MultiHeadAttention(4, 2)

    def network(x, context, mask):
        return attention(x, context, key_mask=mask)

    def inputs(batch, queries, keys):
        mask = np.arange(keys) < np.arange(batch)[:, None] * 2  # The first row sees nothing.
        return normal(batch, queries, 4), normal(batch, keys, 4), mask.astype(np.int32)

    keys = {0: "batch", 1: "keys"}
    exported = sonnx.export(network, inputs(2, 5, 5), [FREE, keys, keys])
    check(exported, network, *inputs(3, 2, 7))


def constant(make):
    """Adds to x, which is (batch, length, length), an array that is made from its lengths."""
    return lambda x: autograd.add(x, tensor.from_numpy(np.float32(make(*x.shape[:2]))))


FOLLOWED = {
    "zeros": constant(lambda b, n: np.zeros((b, n, n))),
    "repeated": lambda x: autograd.matmul(
        x, tensor.from_numpy(np.float32([[1, 2.5]] * x.shape[1]))
    ),
    "a count": constant(lambda b, n: [b * (n - 1) + 3]),
    "countdown": constant(lambda b, n: np.arange(n)[::-1, None] * 2),
    "lower": constant(lambda b, n: np.tri(n)),
    "strictly lower": constant(lambda b, n: np.tri(n, k=-1) * 3),
    "upper": constant(lambda b, n: np.triu(np.full((b, n, n), -9), 1)),
    "a condition": lambda x: autograd.where(x, -x, np.tri(x.shape[1])),
    "a mean": lambda x: tensor.sum(x, 1) / x.shape[1],
    "the last": lambda x: x[:, x.shape[1] - 1],
    "reversed": lambda x: autograd.gather(x, 1, np.arange(x.shape[1])[::-1]),
    "softmax of two axes": lambda x: autograd.softmax(autograd.gelu(x), 1),
    "einsum": lambda x: tensor.einsum("...iJ,...Jk->...ki", x, x),
    "group norm": lambda x: autograd.group_norm(
        autograd.cat([autograd.unsqueeze(each, 1) for each in (x, x * x)], 1), 1, tensor.ones((2,))
    ),
}
SQUARE = {0: "batch", 1: "n", 2: "n"}


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_follows_from_the_lengths(name):
    exported = sonnx.export(FOLLOWED[name], [normal(2, 6, 6)], SQUARE)
    check(exported, FOLLOWED[name], normal(5, 9, 9))


REFUSED = {
    "a root": (lambda x: x / x.shape[1] ** 0.5, "cannot follow"),
    "a quarter": (lambda x: x[:, : x.shape[1] // 4], "cannot follow"),
    "a table": (constant(lambda b, n: np.sin(np.arange(n))), "cannot follow"),
    "a band": (constant(lambda b, n: np.tri(n) - np.tri(n, k=-2)), "cannot follow"),
    "a loop": (lambda x: autograd.sum(*x), "something else"),
    "through NumPy": (lambda x: x + tensor.from_numpy(np.asarray(x)), "cannot follow"),
    "detached": (lambda x: x + x.detach(), "as a constant"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_does_not_is_refused(name):
    function, reason = REFUSED[name]
    with pytest.raises(sonnx.UnsupportedError, match=reason):
        sonnx.export(function, [normal(2, 7, 7)], SQUARE)


def test_what_was_read_from_a_mask_of_ones_is_noticed():
    def places(x, mask):
        return x * mask * tensor.from_numpy(tensor.to_numpy(mask).cumsum(1) - 1.0)

    with pytest.raises(sonnx.UnsupportedError, match="elements"):
        sonnx.export(places, [normal(1, 6), np.ones((1, 6), "f")], {1: "length"})


@pytest.mark.parametrize("length", [4, 5, 7])
def test_a_sliding_window_holds_beyond_the_example(length):
    config = SMALL | {"model_type": "mistral", "num_key_value_heads": 1, "sliding_window": 4}
    network = zoo.from_config(config | {"initializer_range": 0.3})
    check(sonnx.export(network, [tokens(1, length)], FREE), network.forward, tokens(2, 9))


def test_elements_that_were_read_on_the_host_are_noticed_with_no_free_axis():
    with pytest.raises(sonnx.UnsupportedError, match="elements"):
        sonnx.export(lambda x: x * x[0, 0].item(), [normal(2, 3)], {})


@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        ("lstm", {"num_layers": 2, "bidirectional": True}),
        ("gru", {"batch_first": False, "bias": False}),
        ("relu", {"return_sequences": False, "bidirectional": True}),
        ("tanh", {}),
    ],
)
def test_a_recurrent_stack(cell, settings):
    rnn = layer.CudnnRNN(3, rnn_mode=cell, **settings)
    exported = sonnx.export(rnn, [normal(2, 5, 4)], FREE)
    assert exported.opset_import[0].version == 11
    check(exported, rnn, normal(3, 7, 4))


def test_the_first_states_of_a_recurrent_stack():
    rnn = layer.CudnnRNN(3, num_layers=2)
    inputs = [normal(2, 5, 4), normal(2, 2, 3), normal(2, 2, 3, seed=1)]
    exported = sonnx.export(rnn, inputs, [FREE, {1: "batch"}, {1: "batch"}])
    check(exported, rnn, normal(3, 7, 4), normal(2, 3, 3), normal(2, 3, 3, seed=1))
    x, h, c = map(tensor.from_numpy, inputs)
    assert lengths(sonnx.to_onnx([x], [rnn(x, h, c)]).graph.input[0]) == [2, 5, 4]


def test_an_export_moves_no_running_statistics():
    autograd.training = True
    network = layer.Sequential(layer.Conv2d(2, 3), layer.BatchNorm2d(), layer.Flatten())
    x = tensor.from_numpy(normal(2, 1, 4, 4))
    network(x)
    before = {name: tensor.to_numpy(each) for name, each in network.get_states().items()}
    exported = sonnx.export(network, [x])
    for name, each in network.get_states().items():
        assert_equal(each, before[name])
    check(exported, network, normal(5, 1, 4, 4))


@pytest.mark.parametrize(
    ("inputs", "axes", "reason"),
    [
        (normal(2, 3), None, "list of inputs"),
        ([normal(2, 3)], [0, 1], "dynamic_axes is a dict"),
        ([normal(2, 3)], {0: 5}, "dynamic_axes is a dict"),
        ([normal(2, 3)], {2: "length"}, "names axis 2"),
        ([normal(2, 3)], {0: "n", 1: "n"}, "2 long in one place and 3"),
        ([normal(2, 3)], FREE, r"does not run on inputs \[\(4, 4\)\]"),
    ],
)
def test_bad_arguments(inputs, axes, reason):
    with pytest.raises(ArgumentError, match=reason):
        sonnx.export(lambda x: x @ tensor.ones((3, 2)), inputs, axes)


SMALL = {"vocab_size": 11, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
SMALL |= {"intermediate_size": 8, "max_position_embeddings": 12, "initializer_range": 0.5}
TEXT_MODELS = {
    "GPT2LMHeadModel": {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 12},
    "GPT2ForSequenceClassification": {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 12},
    "BertForSequenceClassification": {},
    "LlamaForCausalLM": {"num_key_value_heads": 1},
    "LlamaForSequenceClassification": {"num_key_value_heads": 1},
}


@pytest.mark.parametrize("architecture", TEXT_MODELS)
def test_a_text_model_of_the_zoo(architecture):
    family = architecture.split("For")[0].removesuffix("LMHeadModel").lower()
    kind = {"model_type": family, "architectures": [architecture]}
    network = zoo.from_config(SMALL | TEXT_MODELS[architecture] | kind)

    def inputs(batch, length):
        mask = np.arange(length) < length - np.arange(batch)[:, None]
        return tokens(batch, length), mask.astype(np.int32)

    exported = sonnx.export(network, inputs(1, 12), FREE)
    for shape in (1, 3), (3, 9):
        check(exported, network.forward, *inputs(*shape))


def test_a_vision_transformer():
    kind = {"model_type": "vit", "architectures": ["ViTForImageClassification"]}
    network = zoo.from_config(SMALL | kind | {"image_size": 4, "patch_size": 2})
    check(sonnx.export(network, [normal(1, 3, 4, 4)]), network.forward, normal(5, 3, 4, 4))
