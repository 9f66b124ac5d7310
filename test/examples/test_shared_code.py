from argparse import Namespace
from functools import partial

import numpy as np
import pytest

from singa import datasets, device, layer, opt, tensor


def parameter_count(network):
    return sum(each.size() for each in network.get_params().values())


@pytest.mark.parametrize(
    ("depth", "published"),
    [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032), (101, 44_549_160), (152, 60_192_808)],
)
def test_resnets_have_their_published_size(example, depth, published):
    assert parameter_count(example("resnet").MODELS[f"resnet{depth}"]()) == published


def test_xception_has_its_published_size(example):
    assert parameter_count(example("xceptionnet").Xception()) == 22_855_952


@pytest.fixture
def rank(example):
    args = Namespace(device="cpu", seed=0, batch_size=2, steps=None)
    return example("ranks").Rank(opt.SGD(), args)


def test_ranks_get_equal_training_shares_and_each_test_image_once(example, rank):
    images, labels = np.zeros((14, 1, 2, 2), np.uint8), np.arange(14)
    data = datasets.Cifar(images, labels, images[:7], labels[:7], None)
    trained, tested = [], []
    for index in range(3):
        rank.index, rank.count = index, 3
        train, test = example("training").batches_of(data, rank)
        trained.append(sorted(label for _, y in train for label in tensor.to_numpy(y)))
        tested += [label for _, y in test for label in tensor.to_numpy(y)]
    assert trained == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert tested == list(range(7))


def test_an_epoch_s_score_counts_every_batch(example, rank):
    logits = np.random.default_rng(0).standard_normal((141, 5), "f")
    labels = np.arange(141) % 5
    batches = datasets.Batches(logits[:, :, None, None], labels, 2)
    step = partial(example("training").plain_step, layer.Flatten(), rank)
    loss, accuracy = example("training").run_epoch(step, rank, batches, training=None)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(141), labels]
    assert loss == pytest.approx(losses[:140].sum() / 2 + losses[140])
    assert accuracy == (logits.argmax(1) == labels).mean()


def test_the_precision_flag_reaches_the_devices(example, monkeypatch):
    monkeypatch.setattr("sys.argv", ["program", "--device", "cpu", "--precision", "bf16"])
    before = device.get_precision()
    try:
        example("ranks").Rank(opt.SGD(), example("cli").flags(None, 0.1, 2).parse_args())
        assert device.get_precision() == "bf16" != before
    finally:
        device.set_precision(before)


def test_a_program_may_have_a_flag_of_a_shared_name(example, monkeypatch):
    parser = example("mnist_cnn").mnist_flags(None, 0.1)
    parser.add_argument("--precision", type=int)
    monkeypatch.setattr("sys.argv", ["program", "--precision", "16"])
    args = parser.parse_args()
    assert (args.precision, getattr(args, "arithmetic", None)) == (16, None)
