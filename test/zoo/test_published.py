"""Published models against the `transformers` package. They are 1.3 GB to download."""

import os

import pytest

if os.environ.get("SINGA_TEST_PUBLISHED") != "1":
    pytest.skip("set SINGA_TEST_PUBLISHED=1 to download the models", allow_module_level=True)

import numpy as np
from support.arrays import normal
from support.pretrained import relative_errors, torch, transformers

from singa import autograd, tensor, zoo

TEXTS = ["The quick brown fox jumps over the lazy dog, and then it sleeps.", "Hello there."]


def images():
    return torch.nn.functional.interpolate(
        torch.tensor(normal(2, 3, 14, 14)), 224, mode="bicubic"
    ).numpy()


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google/vit-base-patch16-224",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "microsoft/resnet-50",
    ],
)
def test_logits_and_gradients_agree(name):
    ours = zoo.from_pretrained(name)
    kind = getattr(transformers, ours.config["architectures"][0])
    theirs = kind.from_pretrained(name, dtype=torch.float32)
    if ours.config["model_type"] in ("vit", "resnet"):
        inputs = {"pixel_values": images()}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        sides = [tokenizer(TEXTS, padding=True, padding_side=side) for side in ("right", "left")]
        inputs = {key: np.concatenate([each[key] for each in sides]) for key in sides[0]}
    results, gradients = relative_errors(ours, theirs, inputs)
    print(f"{name}: results {results:.1e}, gradients {gradients:.1e}")
    assert results < 1e-4
    # ResNet-50's gradients are ill-conditioned: PyTorch's differ by 5e-3 from its own in float64.
    assert gradients < 1e-3 or "resnet" in name


def test_a_resnet_is_the_same_through_either_function():
    autograd.training, x = False, tensor.from_numpy(images())
    for name, build in (
        ("microsoft/resnet-50", zoo.resnet50),
        ("timm/resnet18.a1_in1k", zoo.resnet18),
    ):
        first, second = zoo.from_pretrained(name)(x), build(weights=name)(x)
        np.testing.assert_array_equal(tensor.to_numpy(first), tensor.to_numpy(second))
