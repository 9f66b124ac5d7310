"""Tiny random models of each family, against the `transformers` package."""

import numpy as np
import pytest
from support.arrays import normal
from support.pretrained import padded_tokens, relative_errors, their_result, torch, transformers

from singa import autograd, tensor, zoo

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
}
TEXT = {"vocab_size": 23, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 2}
GPT2 = TEXT | {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 12}
BERT = SIZES | TEXT | {"max_position_embeddings": 12}
LLAMA = SIZES | TEXT | {"num_key_value_heads": 2}
VIT = SIZES | {"image_size": 8, "patch_size": 4}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 24], "depths": [2, 1, 1, 1]}
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 32,
}  # fmt: skip

CASES = {
    "GPT2LMHeadModel": GPT2,
    "GPT2LMHeadModel untied": GPT2 | {"tie_word_embeddings": False, "scale_attn_weights": False},
    "GPT2Model": GPT2
    | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 20, "activation_function": "relu"},
    "GPT2ForSequenceClassification": GPT2 | {"num_labels": 3, "layer_norm_epsilon": 0.1},
    "GPT2ForTokenClassification": GPT2,
    "BertModel": BERT | {"layer_norm_eps": 0.1},
    "BertForMaskedLM": BERT | {"hidden_act": "gelu_new"},
    "BertForSequenceClassification": BERT | {"num_labels": 3},
    "BertForTokenClassification": BERT,
    "LlamaForCausalLM": LLAMA | {"tie_word_embeddings": True, "rms_norm_eps": 0.1},
    "LlamaForCausalLM 3": LLAMA | {"rope_parameters": LLAMA3, "head_dim": 8},
    "LlamaForCausalLM 3, with its first length beside": LLAMA
    | {"rope_parameters": dict(LLAMA3), "head_dim": 8, "original_max_position_embeddings": 8},
    "LlamaModel": LLAMA
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "factor": 3.0},
    },
    "LlamaForSequenceClassification": LLAMA,
    "LlamaForTokenClassification": LLAMA,
    "MistralForCausalLM": LLAMA | {"sliding_window": 3},
    "Qwen2ForCausalLM": LLAMA,
    "Qwen3ForCausalLM": LLAMA | {"head_dim": 6},
    "ViTForImageClassification": VIT | {"num_labels": 5},
    "ViTModel": VIT | {"qkv_bias": False, "image_size": [8, 12], "num_channels": 1},
    "ResNetForImageClassification": RESNET,
    "ResNetModel": RESNET | {"layer_type": "basic", "num_channels": 1},
}


def their_model(case):
    """All of its values are random, so that no bias or scale can be misplaced unnoticed."""
    kind = getattr(transformers, case.split()[0])
    torch.manual_seed(0)
    model = kind(kind.config_class(**CASES[case], attn_implementation="eager"))
    with torch.no_grad():
        for name, each in model.state_dict().items():
            if name.endswith("running_var"):
                each.uniform_(0.5, 2)
            elif each.is_floating_point():
                each.add_(torch.randn_like(each) * 0.2)
    return model.eval()


def inputs_for(config):
    if config.model_type in ("vit", "resnet"):
        size = np.broadcast_to(getattr(config, "image_size", 40), 2)
        return {"pixel_values": normal(2, config.num_channels, *size)}
    return padded_tokens(config.vocab_size, config.pad_token_id)


def assert_they_load_it(ours, kind, folder):
    ours.save_pretrained(folder)
    theirs, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert theirs.config.architectures == [kind.__name__]
    assert max(relative_errors(ours, theirs, inputs_for(theirs.config))) < 2e-4
    return theirs


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_agree_and_a_saved_folder_loads_there(case, tmp_path):
    theirs = their_model(case)
    theirs.save_pretrained(tmp_path / "theirs")
    ours = zoo.from_pretrained(tmp_path / "theirs")
    assert max(relative_errors(ours, theirs, inputs_for(theirs.config))) < 2e-4
    assert_they_load_it(ours, type(theirs), tmp_path / "ours")


@pytest.mark.parametrize(
    "case",
    [
        "GPT2ForSequenceClassification",
        "BertForMaskedLM",
        "MistralForCausalLM",
        "ViTForImageClassification",
    ],
)
def test_the_parameters_follow_the_inputs_to_their_device(case, dev, tmp_path):
    theirs = their_model(case)
    theirs.save_pretrained(tmp_path)
    ours = zoo.from_pretrained(tmp_path)
    assert max(relative_errors(ours, theirs, inputs_for(theirs.config), dev)) < 2e-4


@pytest.mark.parametrize("case", ["GPT2LMHeadModel", "BertModel", "LlamaForCausalLM"])
def test_positions_and_token_types_may_be_given_and_the_mask_left_out(case, tmp_path):
    theirs = their_model(case)
    theirs.save_pretrained(tmp_path)
    ours, inputs = zoo.from_pretrained(tmp_path), inputs_for(theirs.config)
    assert max(relative_errors(ours, theirs, {"input_ids": inputs["input_ids"]})) < 2e-4
    inputs["position_ids"] = np.arange(7) * [[1], [1], [2]] % 12
    if case == "BertModel":
        inputs["token_type_ids"] = inputs["input_ids"] % 2
    theirs.zero_grad()
    assert max(relative_errors(ours, theirs, inputs)) < 2e-4


@pytest.mark.parametrize(
    ("case", "new", "head"),
    [
        ("GPT2LMHeadModel", "GPT2ForSequenceClassification", None),
        ("BertForMaskedLM", "BertForSequenceClassification", None),
        ("BertModel", "BertForTokenClassification", "token_classifier"),
        ("Qwen2ForCausalLM", "Qwen2ForSequenceClassification", None),
        ("ViTModel", "ViTForImageClassification", None),
        ("ResNetForImageClassification", "ResNetForImageClassification", None),
    ],
)
def test_a_new_head_goes_on_the_same_trunk(case, new, head, tmp_path):
    first, labels = their_model(case), ["no", 'sí, "claro"', "?"]
    first.save_pretrained(tmp_path / "first")
    ours = zoo.from_pretrained(tmp_path / "first", labels=labels, head=head)
    second = assert_they_load_it(ours, getattr(transformers, new), tmp_path / "second")
    assert second.config.id2label == dict(enumerate(labels))
    inputs = inputs_for(first.config)
    before, after = (their_result(each.base_model, inputs).detach() for each in (first, second))
    counts = torch.tensor(inputs["attention_mask"][..., None]) if len(inputs) > 1 else 1
    torch.testing.assert_close(before * counts, after * counts)


@pytest.mark.parametrize(
    ("case", "padding"),
    [
        ("LlamaForSequenceClassification", -1),
        *(("GPT2ForSequenceClassification", n) for n in (1, 99)),
    ],
)
def test_a_classifier_reads_the_same_token_whatever_the_padding(case, padding, tmp_path):
    theirs, inputs = their_model(case), {"input_ids": np.array([[4, 1, 22], [1, 1, 1], [5, 6, 1]])}
    theirs.config.pad_token_id = padding
    theirs.save_pretrained(tmp_path)
    autograd.training = False
    found = tensor.to_numpy(zoo.from_pretrained(tmp_path)(**inputs))
    np.testing.assert_allclose(found, their_result(theirs, inputs).detach(), atol=1e-5)


def test_shards_of_bfloat16_load_exactly(tmp_path):
    theirs = their_model("LlamaForCausalLM").to(torch.bfloat16)
    theirs.save_pretrained(tmp_path, max_shard_size="2KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    ours = zoo.from_pretrained(tmp_path)
    for name, place in ours.places()[0].items():
        expected = theirs.model.state_dict()[name].float().numpy()
        np.testing.assert_array_equal(place.turned(tensor.to_numpy(place.tensor)), expected)
    assert assert_they_load_it(ours, type(theirs), tmp_path).dtype == torch.float32


@pytest.mark.parametrize("case", ["GPT2LMHeadModel", "LlamaForCausalLM 3", "MistralForCausalLM"])
def test_generating_takes_the_tokens_that_whole_passes_would(case, tmp_path):
    theirs, text = their_model(case), [5, 9, 4]
    theirs.save_pretrained(tmp_path)
    with autograd.record():  # Where dropout would be on.
        new = zoo.from_pretrained(tmp_path).generate(text, 9, temperature=0)
    for _ in range(9):
        text.append(int(their_result(theirs, {"input_ids": [text]})[0, -1].argmax()))
    assert new == text[3:]
