"""The optimizers' tuned kernels, against the plain versions."""

import math

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal

from singa import device
from singa._core.tensor import empty, flat, from_array, kBFloat16, kFloat32
from singa._runtime import cores
from singa.backend.updates import Rule, Updates

SIZES = [1, 31, 1024, 2051, 17000]
RULE = Rule(0.1, 0.01, 0.99, 0.9, 0.8, 1.5, 0.7, 0.3, 2, 1e-3, grad_scale=-0.5, clip_norm=3)


def vector(values, dev, offset=0):
    """With an offset it is not aligned, as a slot of a bucket may not be."""
    whole = from_array(np.r_[np.zeros(offset), values], dev, kFloat32)
    return whole.window(offset, (len(values),))


@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize("kind", ["", "first", "first nesterov", "second", "first second"])
def test_a_step(dev, kind, clipped):
    results = []
    for updates in dev.backend.updates, Updates(dev.backend):
        rows = [
            (
                vector(normal(size), dev),
                vector(normal(size, seed=1), dev, offset=size % 2),
                vector(normal(size, seed=2), dev) if "first" in kind else None,
                vector(normal(size, seed=3) ** 2, dev) if "second" in kind else None,
            )
            for size in SIZES
        ]
        norm = updates.norm([row[1] for row in rows]) if clipped else None
        updates.step(rows, RULE._replace(nesterov="nesterov" in kind), norm)
        results.append(np.concatenate([each.to_array() for row in rows for each in row if each]))
    assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_norm_is_rounded_once_though_squares_leave_float32(dev, scale):
    arrays = [normal(size) * np.float32(scale) for size in [0, *SIZES, *range(2, 162)]]
    exact = math.sqrt(math.fsum(np.concatenate(arrays).astype(np.float64) ** 2))
    norm = dev.backend.updates.norm([vector(each, dev) for each in arrays])
    assert_equal(norm.to_array(), np.float32([exact]))


def test_the_norm_does_not_depend_on_the_threads(monkeypatch):
    host, norms = device.create_cpu_device(), set()
    tensors = [vector(np.exp(5 * normal(70001, seed=seed)), host) for seed in range(3)]
    for threads in 1, 2, 3:
        monkeypatch.setattr(cores, "_threads", threads)
        norms.add(host.backend.updates.norm(tensors).to_array().item())
    assert len(norms) == 1


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_bfloat16_copy_follows_its_weights(dev, adaptive):
    awkward = np.uint32([0x3F808000, 0x3F818000, 0x3F808001, 0x7FFFFFFF, 0x7F7FFFFF]).view("f")
    value = vector(np.r_[awkward, normal(1024), awkward].astype("f"), dev)
    gradient = vector(np.r_[np.zeros(5), normal(1024, seed=1), np.zeros(5)], dev)
    second = vector(np.ones(value.size), dev) if adaptive else None
    before = value.as_bf16().storage
    dev.backend.updates.step([(value, gradient, None, second)], Rule(0.1))
    expected = empty(dev.backend, value.dims, kBFloat16)
    dev.backend.convert(expected, value)
    bf16 = value.as_bf16().storage
    assert_equal(np.array(flat(bf16, kBFloat16).read().tolist()), expected.read().tolist())
    assert expected.read().tolist()[:5] == [0x3F80, 0x3F82, 0x3F81, 0x7FC0, 0x7F80]
    assert (bf16 is before) == (dev.id() >= 0)
