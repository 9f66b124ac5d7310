"""An export computes what the program did, or says that it may not."""

import numpy as np
import pytest
from support.arrays import assert_close, normal
from support.onnx_models import in_onnxruntime

from singa import autograd, layer, sonnx, tensor
from singa.errors import ArgumentError


def scaled_in_place(a, x):
    h = a(x)
    h *= 2
    return autograd.relu(h)


def output_shifted_in_place(a, x):
    h = a(x)
    h += 1
    return h


def residual_in_place(a, x):
    h = a(x)
    h += x
    return a(h)


def accumulated(a, x):
    total = tensor.zeros(x.shape)
    total += a(x)
    return autograd.add(total, x)


def with_out(a, x):
    h = a(x)
    tensor.add(h, h, h)
    return a(h)


def after_many_steps(a, x):
    y = x
    for _ in range(50):
        y = y * 1.01
    return autograd.add(a(x), y)


def written_through_a_view(a, x):
    h = autograd.relu(x)
    view = h.reshape((h.size(),))
    view *= 2
    return a(h)


def constant_written_through_a_view(a, x):
    total = tensor.zeros(x.shape)
    view = total.reshape(x.shape)
    view += x
    return autograd.add(a(x), total)


def input_changed_between_uses(a, x):
    h = a(x)
    x *= 2
    return autograd.add(h, x)


def copied(a, x):
    other = tensor.zeros(x.shape)
    other.copy_data(x)
    return autograd.add(a(x), other)


RECORD_CURES = {
    "a multiple": lambda a, x: autograd.add(a(x), x * 2),
    "a view": lambda a, x: autograd.matmul(a(x), x.transpose()),
    "a comparison": lambda a, x: autograd.mul(a(x), x > 0),
    "a function": lambda a, x: autograd.add(a(x), tensor.sum(tensor.exp(x), 0)),
    **{
        each.__name__: each
        for each in (
            scaled_in_place, output_shifted_in_place, residual_in_place, accumulated, with_out,
            after_many_steps,
        )
    },
}  # fmt: skip
ALWAYS_LOST = {
    "detached": lambda a, x: autograd.add(a(x), a(x).detach()),
    "integers": lambda a, x: autograd.add(a(x), autograd.cast(x, tensor.int32) * 2),
    "a new Tensor": lambda a, x: autograd.add(a(x), tensor.Tensor(data=x)),
    "a condition": lambda a, x: autograd.where(a(x), x, x > 0),
    "indices": lambda a, x: autograd.gather(a(x), 1, autograd.less(x, a(x))),
    **{
        each.__name__: each
        for each in (
            written_through_a_view, constant_written_through_a_view, input_changed_between_uses,
            copied,
        )
    },
}  # fmt: skip


@pytest.mark.parametrize("name", RECORD_CURES | ALWAYS_LOST)
def test_what_was_not_recorded_warns(name):
    autograd.training = False
    x = tensor.from_numpy(normal(4, 3))
    y = (RECORD_CURES | ALWAYS_LOST)[name](layer.Linear(3), x)
    with pytest.warns(RuntimeWarning, match="as a constant|in place") as said:
        sonnx.to_onnx([x], [y])
    assert said[0].filename == __file__


@pytest.mark.parametrize("name", RECORD_CURES)
def test_inside_record_it_is_exported(name):
    function, a, x = RECORD_CURES[name], layer.Linear(3), tensor.from_numpy(normal(4, 3))
    with autograd.record():
        y = function(a, x)
    autograd.training, other = False, normal(4, 3, seed=1)
    (found,) = in_onnxruntime(sonnx.to_onnx([x], [y]), [other])
    assert_close(function(a, tensor.from_numpy(other)), found)


def test_constants_and_later_writes_are_quiet():
    autograd.training = False
    x, a, offset = tensor.from_numpy(normal(4, 3)), layer.Linear(3), tensor.ones((3,)) * 2
    x /= 255
    refilled = (x * 2).set_value(3)
    offset += 1
    h = a(x)
    y = autograd.sum(h, offset, refilled, a.b * 2)
    h *= tensor.sum(x * x)
    other = normal(4, 3, seed=1)
    (found,) = in_onnxruntime(sonnx.to_onnx([x], [y]), [other])
    assert_close(found, np.asarray(a(tensor.from_numpy(other))) + 6 + 2 * np.asarray(a.b))


def test_no_grad_is_refused():
    x = tensor.ones((2, 3))
    with autograd.no_grad():
        h = autograd.relu(x)
    with pytest.raises(ArgumentError, match=r"ReLU ran in autograd\.no_grad"):
        sonnx.to_onnx([x], [autograd.add(h, x)])
