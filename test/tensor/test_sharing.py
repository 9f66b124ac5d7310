"""Memory shared with NumPy, CuPy and PyTorch, on every back end."""

import copy
import gc
import importlib
import itertools
import os
import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, gradients, normal, parameter
from support.devices import require_module
from support.ranks import worlds

from singa import autograd, device, layer, opt, tensor
from singa.errors import ArgumentError, GradientWarning
from singa.tensor import shared_ranges

TYPES = np.float32, np.float16, np.int32


@pytest.fixture
def xp(dev):
    """The device's own array library."""
    if dev.id() >= 0 and "SIMULATOR_BUILD" in os.environ:
        importlib.import_module("cupy._dlpack")
    return dev.backend.xp


@pytest.fixture
def torch():
    return require_module("torch")


def foreign(values, dev):
    """An array of the device's library, in memory that no tensor shares."""
    if dev.id() < 0:
        return values.copy()
    return tensor.from_numpy(values, dev).data.read().astype(values.dtype, copy=False)


def lent(t, xp):
    """Before 2.2.5, NumPy's from_dlpack gives only read-only arrays."""
    return np.asarray(t, copy=False) if xp is np else xp.from_dlpack(t)


def host(array):
    if isinstance(array, np.ndarray):
        return array
    return tensor.to_numpy(tensor.from_dlpack(array, copy=True))


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def layouts(values, dev):
    t = tensor.from_numpy(values, dev)
    yield t, values
    yield tensor.from_raw_tensor(t.data.as_channels_last()), values
    yield t.transpose((2, 0, 3, 1)), values.transpose(2, 0, 3, 1)
    yield tensor.from_raw_tensor(t.data.window(7, (2, 3))), values.ravel()[7:13].reshape(2, 3)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_tensor_is_lent_without_a_copy_in_any_layout(dev, xp, dtype):
    for t, values in layouts(np.arange(120, dtype=dtype).reshape(2, 3, 4, 5), dev):
        array = xp.from_dlpack(t)
        assert (array.dtype, address(array)) == (dtype, t.data.read_address())
        assert_equal(host(array), values)
        t += 1
        assert_equal(host(array), values + 1)
        lent(t, xp)[...] -= 1
        assert_equal(t, values)


@pytest.mark.parametrize("dtype", TYPES)
def test_an_array_is_borrowed_without_a_copy_in_any_order_of_axes(dev, xp, dtype):
    values = np.arange(24, dtype=dtype).reshape(2, 1, 3, 4)
    for order in itertools.permutations(range(4)):
        array = foreign(values, dev).transpose(order)
        t = tensor.from_dlpack(array, device=dev, copy=False)
        assert (t.device, t.data.read_address()) == (dev, address(array))
        assert_equal(t.reshape((24,)), values.transpose(order).ravel())
        t *= 2
        assert_equal(host(array), 2 * values.transpose(order))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)])
def test_a_network_trains_on_borrowed_memory_that_starts_anywhere(dev, xp, order):
    def shifted(values):
        """In this order of axes, and 4 bytes past a boundary of 16."""
        axes = order if values.ndim == 4 else tuple(range(values.ndim))
        stored = values.transpose(axes)
        array = foreign(np.append(np.float32(0), stored), dev)[1:].reshape(stored.shape)
        t = tensor.from_dlpack(array.transpose(*np.argsort(axes).tolist()), device=dev, copy=False)
        t.stores_grad = True
        return t

    def train(make):
        x, conv, norm = make(normal(2, 4, 5, 5)), layer.Conv2d(4, 3, padding=1), layer.BatchNorm2d()
        norm(conv(x))
        conv.W, conv.b = make(normal(4, 4, 3, 3)), make(normal(4))
        norm.scale, norm.bias = make(normal(4, seed=1)), make(normal(4, seed=2))
        w = make(normal(100, 3))
        y = autograd.relu(autograd.add(autograd.add(norm(conv(x)), x), norm(x)))
        y = autograd.matmul(autograd.flatten(y), w)
        opt.SGD(0.1, 0.9)(autograd.softmax_cross_entropy(y, tensor.from_numpy(np.arange(2), dev)))
        return y, x, w, conv.W, conv.b, norm.scale, norm.bias

    for ours, expected in zip(train(shifted), train(lambda a: parameter(a, dev)), strict=True):
        assert_close(ours, tensor.to_numpy(expected))


def test_lent_memory_outlives_its_tensor(dev, xp):
    array = xp.from_dlpack(tensor.ones((100,), dev))
    others = [tensor.zeros((100,), dev) for _ in range(3)]
    assert address(array) not in [each.data.read_address() for each in others]
    assert_equal(host(array), np.ones(100))


def test_borrowed_memory_lives_as_long_as_a_tensor_or_its_loan():
    array = np.ones(100, np.float32)
    alive = weakref.ref(array)
    t = tensor.from_dlpack(array[10:]).reshape((9, 10))
    del array
    again = np.from_dlpack(t)
    del t
    assert alive() is not None
    assert_equal(again, np.ones((9, 10)))
    del again
    assert alive() is None


def test_a_loan_that_ends_returns_the_memory_to_the_pool():
    t = tensor.ones((1234,))
    start, array, unused = t.data.read_address(), np.from_dlpack(t), t.__dlpack__()
    del t, array, unused
    assert tensor.ones((1234,)).data.read_address() == start


def test_dead_loans_are_forgotten():
    arrays = [np.zeros(1, np.float32) for _ in range(1000)]
    gc.collect()
    before = len(shared_ranges._ranges)
    for array in arrays:
        tensor.from_dlpack(array)
    assert len(shared_ranges._ranges) <= 2 * before + 64


@pytest.mark.parametrize("exported_first", [False, True])
def test_a_foreign_write_does_not_reach_an_earlier_result(dev, xp, exported_first):
    """Batch norm's result may be deferred, and then reads its input late."""
    x, norm = tensor.from_numpy(normal(2, 3, 4, 4), dev), layer.BatchNorm2d()
    x = tensor.from_raw_tensor(x.data.as_channels_last())
    expected = tensor.to_numpy(norm(x))
    array = lent(x, xp) if exported_first else None
    y = norm(x)
    (lent(x, xp) if array is None else array)[...] = 0
    assert_equal(host(xp.from_dlpack(y)), expected)


def test_backward_sees_a_foreign_write_as_it_sees_ours(dev, xp):
    def gradient(overwrite):
        x = parameter(normal(2, 4, 3, 3), dev)
        y = autograd.relu(layer.BatchNorm2d()(x))
        overwrite(y)
        return gradients(y, normal(2, 4, 3, 3, seed=1), x)[0]

    theirs = gradient(lambda y: lent(y, xp).__setitem__(..., 1))
    with pytest.warns(GradientWarning, match="overwritten"):
        assert_equal(theirs, gradient(lambda y: y.data.SetFloatValue(1)))


def test_a_lent_parameter_follows_its_training(dev, xp):
    dense, sgd = layer.Linear(2), opt.DistOpt(opt.SGD(0.1, 0.9))
    x, y = tensor.from_numpy(normal(4, 3), dev), tensor.from_numpy(np.arange(4) % 2, dev)
    dense(x)
    weights, before = xp.from_dlpack(dense.W), tensor.to_numpy(dense.W)
    for _ in range(2):
        sgd(autograd.softmax_cross_entropy(dense(x), y))
    assert_equal(dense.W, host(weights))
    assert (host(weights) != before).all()


@pytest.mark.parametrize("origin", ["array", "tensor"])
@pytest.mark.parametrize("shift", [1, -1])
def test_tensors_over_overlapping_memory_act_as_arrays_do(dev, xp, origin, shift):
    values = normal(4100)
    t = tensor.from_numpy(values, dev)
    array = foreign(values, dev) if origin == "array" else lent(t, xp)
    _whole = tensor.from_dlpack(array, device=dev) if xp is not np else None
    parts = (slice(1, None), slice(None, -1))[::shift]
    a, b = (tensor.from_dlpack(array[part], device=dev, copy=False) for part in parts)
    a += b
    values[parts[0]] += values[parts[1]]
    a.copy_data(b)
    values[parts[0]] = values[parts[1]]
    assert_equal(host(array), values)


def test_neighbouring_slices_are_both_shared(dev, xp):
    array = foreign(np.zeros(9, np.float32), dev)
    parts = [tensor.from_dlpack(array[i : i + 3], device=dev, copy=False) for i in (3, 6, 0)]
    for value, part in enumerate(parts):
        part.set_value(value + 1)
    assert_equal(host(array), np.repeat([3, 1, 2], 3))


def test_memory_that_straddles_a_loan_is_copied_or_refused(torch):
    theirs = torch.arange(10.0)
    first = tensor.from_dlpack(theirs[:6])
    with pytest.raises(BufferError, match="overlaps memory that another tensor shares"):
        tensor.from_dlpack(theirs[4:], copy=False)
    first += tensor.from_dlpack(theirs[4:])
    assert theirs.tolist() == [4, 6, 8, 10, 12, 14, 6, 7, 8, 9]
    del first
    assert tensor.from_dlpack(theirs[4:], copy=False).data.read_address() == theirs[4:].data_ptr()


@pytest.mark.parametrize(
    ("dtype", "cut", "reason", "result"),
    [
        ("f", lambda a: a[:, ::2], "not dense", tensor.float32),
        ("f", lambda a: a[:, :3], "not dense", tensor.float32),
        ("f", lambda a: a[::-1], "not dense", tensor.float32),
        ("d", lambda a: a, "float64, not float32", tensor.float32),
        ("q", lambda a: a, "int64, not", tensor.int32),
        ("B", lambda a: a, "uint8, not", tensor.int32),
        ("?", lambda a: a, "bool, not", tensor.float32),
    ],
)
def test_what_cannot_be_shared_is_copied_or_refused(dev, xp, dtype, cut, reason, result):
    values = np.arange(12).reshape(3, 4).astype(dtype)
    array = cut(foreign(values, dev))
    with pytest.raises(BufferError, match=f"copy=False, but the array is {reason}"):
        tensor.from_dlpack(array, device=dev, copy=False)
    t = tensor.from_dlpack(array, device=dev)
    assert (t.dtype, t.device) == (result, dev)
    assert_equal(t, cut(values))


class Relay:
    """Some other library's array."""

    def __init__(self, array, **options):
        self.array, self.options, self.__dlpack_device__ = array, options, array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options | self.options)


def read_only():
    return np.frombuffer(np.arange(4, dtype="f").tobytes(), "f")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (read_only, "read-only"),
        (lambda: np.frombuffer(bytearray(b"x") + read_only().data, "f", offset=1), "not aligned"),
        (lambda: read_only().astype(">f4"), ">f4, not float32"),
        (lambda: Relay(read_only()), "read-only|readonly"),
    ],
)
def test_odd_host_memory_is_never_written(make, reason):
    array = make()
    with pytest.raises(BufferError, match=reason):
        tensor.from_dlpack(array, copy=False)
    if isinstance(array, Relay) and np.__version__.startswith("2.0."):
        return  # It has no capsule for read-only memory.
    t = tensor.from_dlpack(array)
    t += 1
    assert_equal(t, np.arange(1, 5))
    assert_equal(tensor.from_dlpack(array), np.arange(4))


def test_a_library_from_before_dlpack_1_shares_too():
    array = np.zeros(3, np.float32)
    old = Relay(array)
    old.__dlpack__ = lambda stream=None: array.__dlpack__()
    tensor.from_dlpack(old, copy=False).set_value(7)
    assert_equal(array, [7, 7, 7])


def test_scalars_and_empty_arrays(dev, xp):
    scalar = foreign(np.float32([3]), dev).reshape(())
    tensor.from_dlpack(scalar, device=dev, copy=False).set_value(4)
    assert float(scalar) == 4
    for shape in (0, 3), ():
        array = xp.from_dlpack(tensor.Tensor(shape, dev))
        assert array.shape == tensor.from_dlpack(array, copy=False).shape == (shape or (0,))


def test_a_copy_on_request_shares_nothing(dev, xp):
    array, t = foreign(np.ones(4, np.float32), dev), tensor.ones((4,), dev)
    for source in array, t:
        tensor.from_dlpack(source, copy=True).set_value(0)
    tensor.from_dlpack(Relay(t, copy=True), copy=False).set_value(0)
    assert_equal(host(array), np.ones(4))
    assert_equal(t, np.ones(4))
    assert not t.data.storage.exported
    tensor.from_dlpack(t).set_value(2)
    assert_equal(t, np.full(4, 2))


def test_memory_moves_between_devices_only_by_a_copy(dev, xp):
    values, cpu = normal(2, 3), device.create_cpu_device()
    t = tensor.from_dlpack(values, device=dev)
    assert t.__dlpack_device__() == ((2, dev.id()) if dev.id() >= 0 else (1, 0))
    assert_equal(tensor.from_dlpack(t, device=cpu), values)
    assert_equal(np.from_dlpack(Relay(t, dl_device=(1, 0))), values)
    assert t.device is dev
    if dev.id() >= 0:
        assert_equal(tensor.from_dlpack(foreign(values, dev), device=cpu), values)
        for refused in (
            lambda: tensor.from_dlpack(values, device=dev, copy=False),
            lambda: t.__dlpack__(dl_device=(1, 0), copy=False),
            lambda: np.asarray(t, copy=False),
        ):
            with pytest.raises(BufferError, match="copy"):
                refused()


def test_integers_that_do_not_fit_are_refused(dev, xp):
    with pytest.raises(ArgumentError, match="are not int32"):
        tensor.from_dlpack(foreign(np.int64([1, 2]), dev) * 2**31)


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda t: tensor.from_dlpack([1.0]), "a list has no __dlpack__"),
        (lambda t: tensor.from_dlpack(t.__dlpack__()), "PyCapsule has no __dlpack__"),
        (lambda t: tensor.from_dlpack(np.zeros(2, complex)), "cannot hold complex128"),
        (lambda t: tensor.from_dlpack(t, device="cpu"), "'cpu' is not a device"),
        (lambda t: tensor.from_dlpack(elsewhere(8)), "device 8 is neither"),
        (lambda t: tensor.from_dlpack(elsewhere(2)), "cannot use GPU 0 under SINGA_DEVICE=cpu"),
        (lambda t: t.__dlpack__(stream=5), "5 is not a stream"),
        (lambda t: t.__dlpack__(dl_device=(8, 0)), "neither the CPU nor a CUDA GPU"),
        (lambda t: t.__dlpack__(dl_device=(2, 0)), "SINGA_DEVICE=cpu"),
    ],
)
def test_misuse(misuse, complaint, monkeypatch):
    monkeypatch.setenv("SINGA_DEVICE", "cpu")
    with pytest.raises(ArgumentError, match=complaint):
        misuse(tensor.ones((2,)))


def elsewhere(kind):
    return SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (kind, 0))


def test_pytorch_both_ways(torch):
    for t, values in layouts(normal(2, 3, 4, 5), None):
        theirs = torch.from_dlpack(t)
        assert theirs.data_ptr() == t.data.read_address()
        assert_equal(theirs.numpy(), values)
    image = torch.from_numpy(normal(2, 3, 4, 5)).to(memory_format=torch.channels_last)
    t = tensor.from_dlpack(image, copy=False)
    assert t.data.as_channels_last().read_address() == image.data_ptr()
    t += 1
    assert_equal(image.numpy(), normal(2, 3, 4, 5) + 1)
    del image
    torch.zeros(2, 3, 4, 5)
    assert_equal(t, normal(2, 3, 4, 5) + 1)
    assert_equal(tensor.from_dlpack(torch.arange(3.0).expand(2, 3)), [[0, 1, 2]] * 2)
    with pytest.raises(BufferError, match=r"torch\.bfloat16.*convert it to float32"):
        tensor.from_dlpack(torch.ones(2, dtype=torch.bfloat16))
    with pytest.raises(BufferError, match="detach"):
        tensor.from_dlpack(torch.ones(2, requires_grad=True))


def test_the_array_interfaces_describe_the_tensor_and_keep_its_memory(dev, xp):
    names = "__array_interface__", "__cuda_array_interface__"
    name, other = names[::-1] if dev.id() >= 0 else names
    for t, values in layouts(normal(2, 3, 4, 5), dev):
        assert not hasattr(t, other)
        described, raw = getattr(t, name), t.data
        assert described["data"] == (raw.read_address(), False)
        assert (described["shape"], described["typestr"]) == (values.shape, "<f4")
        assert described["strides"] == (None if raw.is_row_major() else raw.read().strides)
        assert described.get("stream", 1) not in (0, None)
        if dev.id() < 0:
            assert_equal(np.asarray(SimpleNamespace(__array_interface__=described)), values)
    t = tensor.ones((100,), dev)
    start = getattr(t, name)["data"][0]
    t.to_type(tensor.float16)
    assert tensor.zeros((100,), dev).data.read_address() != start
    for twin in copy.deepcopy(t), pickle.loads(pickle.dumps(t)):
        assert_equal(twin, np.ones(100))


def test_numpy_still_takes_copies_and_leaves_arithmetic_to_tensors(dev):
    values = normal(2, 3, 4, 5)
    t = tensor.from_raw_tensor(tensor.from_numpy(values, dev).data.as_channels_last())
    snapshot = np.asarray(t)
    assert snapshot.flags.c_contiguous
    snapshot += 1
    assert_equal(np.array([t, t]), [values] * 2)
    assert_equal(np.stack([t, t]), [values] * 2)
    assert_equal(np.multiply(values, t), values * values)
    assert np.asarray(t, np.float64).dtype == np.float64
    for scalar in np.float32(2), np.float64(2), np.int64(2):
        assert isinstance(scalar * t, tensor.Tensor)
        assert_equal(scalar * t, 2 * values)
    with pytest.raises(TypeError, match="expected a tensor or a number, not ndarray"):
        values * t
    t.set_value(0)
    assert_equal(snapshot, values + 1)
    assert not t.data.storage.exported
    assert hasattr(t, "__array_interface__") == (dev.id() < 0)


@worlds(2, transports=["shm"])
def test_lending_waits_for_a_collective(ranks):
    def add_up(rank):
        sgd, size = rank.optimizer(), 1 << 18
        t = tensor.from_numpy(np.full(size, 10.0**sgd.global_rank))
        sgd.all_reduce(t)
        first = np.from_dlpack(t).min()
        array = np.full((2, size), 1.0 + sgd.global_rank, np.float32)
        columns, row = tensor.from_dlpack(array.T), tensor.from_dlpack(array[1])
        sgd.all_reduce(columns)
        second = tensor.to_numpy(row).min()
        sgd.all_reduce(columns)
        sgd.wait()
        return first, second, array.min(), array.max()

    assert ranks(add_up) == [(11, 3, 6, 6)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("dev", ["cuda"], indirect=True)
def test_a_foreign_write_to_a_weight_reaches_its_bfloat16_use(dev, xp, monkeypatch):
    monkeypatch.setattr(dev.backend, "precision", "bf16")
    dense, x = layer.Linear(8, 8, bias=False), tensor.ones((8, 8), dev)
    dense(x)
    weights = xp.from_dlpack(dense.W)
    opt.SGD(0.1)(autograd.reduce_sum(dense(x)))
    weights[...] = 2
    assert_equal(dense(x), np.full((8, 8), 16))
