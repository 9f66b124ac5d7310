"""Comparing a network from `zoo.from_pretrained` with the `transformers` package's."""

import numpy as np

from singa import autograd, tensor
from support.devices import require_module

torch = require_module("torch")
transformers = require_module("transformers")


def padded_tokens(vocabulary, pad, length=7):
    """A whole row, one that is padded on the right, and one that is padded on the left."""
    ids = np.random.default_rng(0).integers(3, vocabulary, (3, length))
    mask = np.ones_like(ids)
    mask[1, -3:] = mask[2, :2] = 0
    ids[mask == 0] = ids[0, 2] = pad  # It may also be a real token, as where it ends a turn.
    return {"input_ids": ids, "attention_mask": mask}


def their_result(theirs, inputs):
    results = theirs(**{name: torch.tensor(each) for name, each in inputs.items()})
    return results.logits if "logits" in results else results.last_hidden_state


def relative_errors(ours, theirs, inputs, dev=None):
    """Of the results, and of the worst parameter's gradient, each over the largest magnitude.

    Padding has no results that count. Gradients that should be zero, such as those of the keys'
    biases, are measured against a thousandth of the largest one.
    """
    ours.eval()
    expected = their_result(theirs.eval(), inputs)
    counts = (
        inputs["attention_mask"][..., None]
        if "attention_mask" in inputs and expected.ndim == 3
        else 1
    )
    dy = (np.random.default_rng(1).normal(size=expected.shape) * counts).astype(np.float32)
    expected.backward(torch.tensor(dy))
    with autograd.record():
        result = ours(
            **{name: tensor.from_numpy(each, dev) if dev else each for name, each in inputs.items()}
        )
        loss = tensor.sum(result * tensor.from_numpy(dy, result.device))
    expected = expected.detach().numpy() * counts
    error = np.abs(tensor.to_numpy(result) * counts - expected).max() / np.abs(expected).max()

    gradients = autograd.gradients(loss)
    wanted = gradients_by_file_name(theirs)
    floor = 1e-3 * max(np.abs(each).max() for each in wanted.values())
    trunk, head = ours.places()
    places = {name: place for name, place in (trunk | head).items() if place.tensor in gradients}
    assert places.keys() == wanted.keys()
    return error, max(
        np.abs(place.turned(tensor.to_numpy(gradients[place.tensor])) - wanted[name]).max()
        / max(np.abs(wanted[name]).max(), floor)
        for name, place in places.items()
    )


def gradients_by_file_name(theirs):
    """The package's names in memory are not always those in its files."""
    gradients = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    gradients = transformers.core_model_loading.revert_weight_conversion(theirs, gradients)
    prefix = f"{theirs.base_model_prefix}."
    return {name.removeprefix(prefix): each.numpy() for name, each in gradients.items()}
