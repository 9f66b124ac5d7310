"""Loading, saving and training the networks of `zoo.from_pretrained`, with no reference needed."""

import copy
import json

import numpy as np
import pytest
from support.arrays import normal
from support.devices import require_module
from support.ranks import worlds

from singa import autograd, layer, opt, tensor, zoo
from singa.errors import ArgumentError, DataError, DivergenceError

SIZES = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}
CONFIGS = {
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 6, "vocab_size": 11}
    | dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0),
    "llama": SIZES | {"vocab_size": 11, "tie_word_embeddings": True},
    "bert": SIZES
    | {"vocab_size": 11, "max_position_embeddings": 6}
    | dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0),
    "vit": SIZES | {"image_size": 4, "patch_size": 2},
    "resnet": {"embedding_size": 4, "hidden_sizes": [4, 4, 8, 8], "depths": [1] * 4},
}
IDS = np.array([[3, 1, 4, 1], [5, 9, 0, 0], [2, 6, 5, 0], [3, 5, 8, 9]])


def new(kind, *args, head=None, **changes):
    config = {"model_type": kind, "initializer_range": 0.3} | CONFIGS[kind] | changes
    return zoo.from_config(config, *args, head=head)


def saved(folder, kind="gpt2", head="language_model", classes=None, *, config=None, weights=None):
    """A folder, in which the config has some fields replaced, and the weights pass a function."""
    net = new(kind, classes, head=head)
    net.save_pretrained(folder)
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | (config or {})))
    if weights:
        files, path = require_module("safetensors.numpy"), folder / "model.safetensors"
        files.save_file(weights(files.load_file(path)), path)
    return net


def differing(first, second):
    a, b = zoo.get_weights(first), zoo.get_weights(second)
    return {name for name in a | b if not np.array_equal(a.get(name), b.get(name))}


def test_the_names_of_other_writers_are_read(tmp_path):
    def wrapped(arrays):
        extra = {"transformer.h.0.attn.bias": np.ones((1, 1, 6, 6), "f")}
        extra["lm_head.weight"] = arrays["transformer.wte.weight"]
        return {f"module.{name}": each for name, each in (arrays | extra).items()}

    def only_the_head(arrays):
        arrays["lm_head.weight"] = arrays.pop("model.embed_tokens.weight")
        return arrays

    def old(arrays):
        arrays["cls.seq_relationship.bias"] = np.ones(2, "f")
        arrays["bert.embeddings.position_ids"] = np.arange(6)
        return {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
            for name, each in arrays.items()
        }

    def bare(arrays):
        return {name.removeprefix("transformer."): each for name, each in arrays.items()}

    for kind, change in ("gpt2", wrapped), ("gpt2", bare), ("llama", only_the_head), ("bert", old):
        assert not differing(saved(tmp_path, kind, weights=change), zoo.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("gpt2", {"model_type": "t5"}, "model_type is 't5', but only these are implemented: gpt2"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is True, but that is not"),
        ("gpt2", {"activation_function": "quick_gelu"}, "'quick_gelu', but only these"),
        ("gpt2", {"n_head": 3}, "n_head is 3, but must divide 8"),
        ("gpt2", {"n_embd": "8"}, "must be a positive integer"),
        ("gpt2", {"vocab_size": 10**12}, "describes at least"),
        ("gpt2", {"n_layer": 10**9}, "the limit is 1024"),
        ("gpt2", {"n_layer": 2}, r"12 missing \(h.1.ln_1.weight"),
        ("gpt2", {"vocab_size": 12}, r"wte.weight is \(11, 8\) and not \(12, 8\)"),
        ("gpt2", {"tie_word_embeddings": False}, r"1 missing \(lm_head.weight\)"),
        ("gpt2", {"architectures": ["GPT2DoubleHeadsModel"]}, "pass head="),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config is"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map is"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type is 'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ("llama", {"rope_parameters": {"mrope_section": [1, 1]}}, "mrope_section is"),
        ("llama", {"partial_rotary_factor": 0.5}, "only 1.0 is implemented"),
        ("llama", {"use_sliding_window": True}, "use_sliding_window is True"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("bert", {"position_embedding_type": "relative_key"}, "only 'absolute'"),
        ("bert", {"is_decoder": True}, "is_decoder is True"),
        ("bert", {"tie_word_embeddings": False}, "tie_word_embeddings is False"),
        ("bert", {"architectures": ["BertModel"]}, r"5 unexpected \(cls.predictions"),
        ("vit", {"pruned_heads": {"0": [1]}}, "pruned_heads is"),
        ("resnet", {"downsample_in_bottleneck": True}, "downsample_in_bottleneck is True"),
    ],
)
def test_a_config_that_would_give_other_numbers_is_refused(kind, config, message, tmp_path):
    saved(tmp_path, kind, "none" if kind in ("vit", "resnet") else "language_model", config=config)
    with pytest.raises(DataError, match=message):
        zoo.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_file_that_lacks_any_one_tensor_is_refused(kind, tmp_path):
    saved(tmp_path, kind, "classifier", 2)
    files, path = require_module("safetensors.numpy"), tmp_path / "model.safetensors"
    whole = files.load_file(path)
    for lost in whole:
        if not lost.endswith("num_batches_tracked") and ".stages." not in lost:
            files.save_file({name: whole[name] for name in whole if name != lost}, path)
            with pytest.raises(DataError, match="1 missing"):
                zoo.from_pretrained(tmp_path)


def test_bad_files_are_named(tmp_path):
    for extra, message in [
        ({"lm_head.weight": np.ones((11, 8), "f")}, "differ, but tie_word_embeddings is true"),
        ({"transformer.ln_f.bias": np.ones(8, "i1")}, "ln_f.bias is int8"),
        ({"ln_f.bias": np.ones(8, "f")}, "which name one tensor"),
    ]:
        saved(tmp_path, weights=lambda arrays, extra=extra: arrays | extra)
        with pytest.raises(DataError, match=message):
            zoo.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "one")
    for shards, message in [
        ({"a": "../one"}, "is no file beside it"),
        ({"a": "one"}, "one lacks a"),
        ({"a": "two"}, "two: there is no such file"),
    ]:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        with pytest.raises(DataError, match=message):
            zoo.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(DataError, match=r"cannot load .*config.json: Expecting"):
        zoo.from_pretrained(tmp_path)


def test_shards_are_fetched_by_name(tmp_path, monkeypatch):
    hub, net = require_module("huggingface_hub"), saved(tmp_path)
    names = require_module("safetensors.numpy").load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / "one")
    index = {"weight_map": dict.fromkeys(names, "one")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    def download(repository, name, revision):
        assert (repository, revision) == ("me/net", "v2")
        if not (tmp_path / name).exists():
            raise hub.errors.LocalEntryNotFoundError(name)
        return tmp_path / name

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert not differing(net, zoo.from_pretrained("me/net@v2"))


def test_the_head_is_the_file_s_unless_another_is_asked_for(tmp_path):
    net, head = saved(tmp_path, "bert", "classifier", 3), {"head.1.weight"}
    assert not differing(net, zoo.from_pretrained(tmp_path, 3))
    assert differing(net, zoo.from_pretrained(tmp_path, labels=["a", "b", "c"])) == head
    assert zoo.from_pretrained(tmp_path, 5)(IDS).shape == (4, 5)
    assert zoo.from_pretrained(tmp_path, head="none")(IDS).shape == (4, 4, 8)
    assert zoo.from_pretrained(tmp_path, hidden_dropout_prob=0.5).dropout.ratio == 0.5
    with pytest.warns(RuntimeWarning, match="new and untrained"):
        assert zoo.from_pretrained(tmp_path, head="language_model")(IDS).shape == (4, 4, 11)
    for arguments, message in [
        ({"head": "token_classifier"}, "needs num_classes"),
        ({"head": "none", "num_classes": 2}, "has no classes"),
        ({"num_labels": 5}, "pass num_classes or labels"),
        ({"hidden_droput": 0}, "no field 'hidden_droput'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            zoo.from_pretrained(tmp_path, **arguments)


def test_only_a_head_that_the_config_can_describe_is_saved(tmp_path):
    net = copy.deepcopy(new("bert"))
    net.replace_head(["a", "b"])
    zoo.save_pretrained(net, tmp_path)
    net.head = layer.Linear(8, 3)
    with pytest.raises(ArgumentError, match="does not describe head"):
        net.save_pretrained(tmp_path)
    assert zoo.from_pretrained(tmp_path).labels == ("a", "b")


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        (
            "gpt2",
            lambda net: setattr(net.blocks[0].feed_forward, "activation", layer.ReLU()),
            "feed_forward.activation",
        ),
        ("gpt2", lambda net: setattr(net.norm, "epsilon", 0.5), "norm:epsilon"),
        ("gpt2", lambda net: (net.blocks.pop(), net.replace_head(3)), "blocks.0"),
        ("llama", lambda net: setattr(net, "norm", layer.LayerNorm(8, bias=False)), "norm"),
        ("llama", lambda net: net.blocks.append(layer.ReLU()), "blocks.1"),
        ("bert", lambda net: setattr(net.blocks[0].attention, "causal", True), "causal"),
    ],
)
def test_a_network_that_computes_something_else_is_not_saved(kind, change, named, tmp_path):
    change(net := new(kind))
    with pytest.raises(ArgumentError, match=f"does not describe .*{named}"):
        net.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_network_is_saved_after_training_freezing_and_a_change_of_dropout(kind, tmp_path):
    net, (x, others, y) = new(kind, 1, problem_type="regression"), batch(kind)
    net.replace_head(3)
    with autograd.record():
        opt.SGD()(autograd.softmax_cross_entropy(net(x, **others), y))
    net.freeze()
    net.eval()
    if kind == "resnet":
        net.trunk.bn1 = layer.SyncBatchNorm2d(4)
    else:
        net.blocks[0].dropout.ratio, net.blocks[0].note = 0.25, "mine"
    net.save_pretrained(tmp_path)
    assert not differing(net, loaded := zoo.from_pretrained(tmp_path))
    assert "problem_type" not in loaded.config


def test_a_config_is_neither_changed_nor_misspelt_in_silence():
    with pytest.warns(RuntimeWarning, match="n_iner has no effect; did you mean n_inner"):
        net = new("gpt2", n_iner=4, eos_token_id=1)
    with pytest.raises(TypeError):
        net.config["pad_token_id"] = 0


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 400.0}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 400.0},
    ],
)
def test_a_rotary_keyword_changes_only_what_it_names(config, tmp_path):
    saved(tmp_path, "llama", config=config)
    for changes, base, factor in [
        ({"rope_theta": 100}, 100, 4),
        ({"rope_scaling": LINEAR}, 400, 2),
        ({"rope_scaling": None}, 400, 1),
        ({"rope_parameters": LINEAR}, 400, 2),
        ({"rope_parameters": LINEAR | {"rope_theta": 25}}, 25, 2),
    ]:
        zoo.from_pretrained(tmp_path, **changes).save_pretrained(tmp_path / "changed")
        found = zoo.from_pretrained(tmp_path / "changed").blocks[0].attention.frequencies
        assert found == pytest.approx([1 / factor, base**-0.5 / factor])
    with pytest.raises(DataError, match="rope_theta is 25"):
        zoo.from_pretrained(tmp_path, rope_theta=100, rope_parameters={"rope_theta": 25})


def test_our_image_classifier_s_files_load_by_either_function(tmp_path):
    net, x = zoo.resnet18(3), tensor.from_numpy(normal(1, 3, 8, 8))
    metadata = {"architecture": "resnet18", "classes": '["a", "b", "c"]'}
    zoo.save_weights(zoo.Classifier(net), tmp_path / "model.safetensors", metadata)
    loaded = zoo.from_pretrained(tmp_path)
    assert loaded.labels == ("a", "b", "c")
    loaded.save_pretrained(tmp_path / "again")
    autograd.training = False
    np.testing.assert_array_equal(tensor.to_numpy(loaded(x)), tensor.to_numpy(net(x)))
    for folder in tmp_path, tmp_path / "again":
        assert not differing(zoo.resnet18(weights=folder), net)


def test_bad_inputs_are_refused():
    for kind, inputs, message in [
        ("gpt2", ([1, 2],), r"must be \(batch, length\)"),
        ("gpt2", ([[1, 2], [3]],), "pad them"),
        ("gpt2", ("Hello",), "must be one or more numbers"),
        ("gpt2", ([[1] * 7],), "7 tokens, and the model 6 positions"),
        ("llama", ([[11]],), "11"),
        ("bert", (IDS, IDS[:1] > 0), r"attention_mask must be \(4, 4\)"),
        ("vit", (normal(1, 3, 6, 6),), r"images of \(4, 4\)"),
        ("resnet", (normal(1, 1, 8, 8),), r"must be \(batch, 3,"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            new(kind)(*inputs)


def test_a_decoder_with_no_padding_token_classifies_by_the_mask():
    net = new("gpt2", 3)
    padded, alone = net(IDS, IDS > 0), net(IDS[1:2, :2])
    np.testing.assert_allclose(tensor.to_numpy(padded)[1:2], tensor.to_numpy(alone), atol=1e-5)


def test_samples_follow_the_softmax_and_go_on_past_the_last_position():
    net, random = new("gpt2", head="language_model"), np.random.default_rng(0)
    weights = np.exp(tensor.to_numpy(net([[1, 2]]))[0, -1] / 0.5)
    weights[np.argsort(weights)[:-3]] = 0
    drawn = [net.generate([1, 2], 1, temperature=0.5, top_k=3, seed=random)[0] for _ in range(400)]
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=11) / 400, weights / weights.sum(), atol=0.1
    )
    assert all(weights[drawn])
    with pytest.warns(RuntimeWarning, match="only the last 6 of 8 tokens"):
        text = net.generate([1] * 8, 20, seed=1)
    assert len(text) == 20
    assert net.generate([1] * 6, 20, seed=1, stop=[text[5]]) == text[: text.index(text[5])]


def test_generating_refuses_what_could_never_stop_it_and_a_model_that_has_diverged():
    net = new("gpt2", head="language_model")
    for stop in 3, ["\n"], [[3]], "3":
        with pytest.raises(ArgumentError, match="stop is a list of token ids"):
            net.generate([1], 2, stop=stop)
    net.norm.scale.set_value(np.nan)
    with pytest.raises(DivergenceError, match="not finite"):
        net.generate([1], 2)


def batch(kind, rows=slice(None)):
    """Inputs, their keywords, and labels."""
    labels = tensor.from_numpy(np.array([0, 1, 2, 1])[rows])
    if kind in ("vit", "resnet"):
        images = np.random.default_rng(0).normal(size=(4, 3, 4, 4))
        return tensor.from_numpy(images[rows]), {}, labels
    return (
        tensor.from_numpy(IDS[rows]),
        {"attention_mask": tensor.from_numpy(IDS[rows] > 0)},
        labels,
    )


@pytest.mark.parametrize("kind", CONFIGS)
def test_it_trains_alike_in_record_the_classic_way_and_as_a_model(kind):
    first, (x, others, y) = new(kind, 3), batch(kind)
    recorded, classic, wrapped = (copy.deepcopy(first) for _ in range(3))
    opt.SGD().backward_and_update(autograd.softmax_cross_entropy(classic(x, **others), y))
    zoo.Classifier(wrapped, opt.SGD())(x, y, **others)
    autograd.training = False
    with autograd.record():
        opt.SGD()(autograd.softmax_cross_entropy(recorded(x, **others), y))
    assert not differing(recorded, classic) | differing(recorded, wrapped)
    assert len(differing(recorded, first)) > 0.8 * len(first.get_params())


def trained(folder, kind, optimizer, rows):
    net, (x, others, y) = zoo.from_pretrained(folder / kind), batch(kind, rows)
    for _ in range(2):
        with autograd.record():
            logits = net(x, **others)
            optimizer(autograd.softmax_cross_entropy(logits, x if logits.ndim() == 3 else y))
    return zoo.get_weights(net)


@worlds(2, transports=["shm"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert", "vit"])
def test_two_ranks_train_as_one_does_on_both_halves(ranks, kind, tmp_path):
    head = ("language_model",) if kind in ("gpt2", "llama") else ("classifier", 3)
    saved(tmp_path / kind, kind, *head)

    def train(rank):
        return trained(tmp_path, kind, rank.optimizer(opt.SGD(0.1)), slice(rank.index, None, 2))

    expected = trained(tmp_path, kind, opt.SGD(0.1), slice(None))
    for weights in ranks(train):
        for name, each in expected.items():
            np.testing.assert_allclose(weights[name], each, atol=1e-5, err_msg=name)
