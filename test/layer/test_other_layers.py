"""Gemm, Embedding, pooling along rows, and the layers without state."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal

from singa import autograd, layer, opt, tensor


@pytest.mark.parametrize(("transA", "transB"), [(False, True), (True, False)])
def test_gemm(dev, transA, transB):
    gemm, x = layer.Gemm(5, 2.0, 3.0, transA, transB), normal(4, 3)
    gemm(tensor.from_numpy(x.T if transA else x, dev))
    w, b = normal(3, 5), normal(1, 5)
    assert gemm.b.shape == (1, 5)
    gemm.set_params({"W": w.T if transB else w, "b": b})
    y = gemm(tensor.from_numpy(x.T if transA else x, dev))
    assert_close(y, 2 * x @ w + 3 * b)
    assert len(y.creator.backward(y.data)) == 3


@pytest.mark.parametrize("freeze", [False, True])
def test_a_pretrained_embedding_trains_unless_frozen(dev, freeze):
    table, head, w = layer.Embedding(4, 2), layer.Linear(3), normal(4, 2)
    indices = tensor.from_numpy(np.int32([[3, 0, 3]]), dev)
    table.initialize(indices)
    table.from_pretrained(W=tensor.from_numpy(w), freeze=freeze)
    rows = table(indices)
    assert_equal(rows, w[[[3, 0, 3]]])
    label = tensor.from_numpy(np.int32([1]), dev)
    opt.SGD(1.0)(autograd.softmax_cross_entropy(head(autograd.flatten(rows)), label))
    table.initialize(indices)
    changed = (tensor.to_numpy(table.W) != w).any(axis=1)
    assert changed.tolist() == [not freeze, False, False, not freeze]


def test_embeddings_start_normal_or_uniform():
    tables = [layer.Embedding(100, 100, kind) for kind in ("gaussian", "uniform")]
    for each in tables:
        each(tensor.zeros((1, 1)))
    assert_close([tensor.to_numpy(each.W).var() for each in tables], [1, 1 / 3], rtol=0.05)


def test_pooling_along_rows(dev):
    x = tensor.from_numpy(np.float32([[[[1, 2, 3, 10], [4, 3, 2, 1]]]]), dev)
    assert_equal(layer.MaxPool1d(2)(x), [[[[2, 10], [4, 2]]]])
    assert_close(layer.AvgPool1d(3, 3, 1)(x), [[[[1.5, 6.5], [3.5, 1.5]]]])


def test_dropout_honours_its_ratio(dev):
    kept = tensor.to_numpy(layer.Dropout(0.2)(tensor.ones((100, 100), dev)))
    assert set(np.unique(kept)) == {0, 1.25}
    assert kept.mean() == pytest.approx(1, abs=0.03)


def test_layers_without_state(dev):
    a, b = np.float32([[0.2, 0.8]]), np.float32([[0, 1]])
    x, t = tensor.from_numpy(a, dev), tensor.from_numpy(b, dev)
    assert_close(layer.Sigmoid()(x), 1 / (1 + np.exp(-a)))
    assert_equal(layer.Cat(1)([x, t]), np.hstack([a, b]))
    assert_equal(layer.Reshape()(x, (2, -1)), a.T)
    assert_close(layer.MeanSquareError()(x, t), [0.04])
    assert_close(layer.CrossEntropy()(x, t), [-np.log(0.8)])
    assert_close(layer.BinaryCrossEntropy()(x, t), [-2 * np.log(0.8001)])
