"""What a small ResNet's step launches in each precision, and that it repeats exactly."""

import sys
from collections import Counter

import numpy as np
import pytest
from gpu.comparing import BFLOAT16_ERROR, PLAIN, call
from gpu.simulation import launches, named, recording, run_command, run_function
from support.arrays import assert_equal, normal

from singa import autograd, device, layer, opt, tensor
from singa.zoo.resnet import Bottleneck, conv

CONVOLUTIONS = 8


class Network(layer.Layer):
    def __init__(self):
        self.conv, self.norm = conv(3, 8, 7, 2), layer.BatchNorm2d(8)
        self.pool, self.head = layer.MaxPool2d(3, 2, 1), layer.Linear(32, 8)
        self.blocks = layer.Sequential(Bottleneck(8, 8, 1), Bottleneck(32, 8, 1))

    def forward(self, x):
        y = self.blocks(self.pool(autograd.relu(self.norm(self.conv(x)))))
        return self.head(autograd.flatten(autograd.globalaveragepool(y)))


class Job:
    def __init__(self, dev):
        self.x = tensor.from_numpy(normal(4, 3, 16, 16), dev)
        self.labels = tensor.from_numpy(np.arange(4, dtype=np.int32), dev)
        self.network, self.sgd = Network(), opt.SGD(0.01, momentum=0.9)
        autograd.training = False
        self.network(self.x)  # Makes the parameters.
        autograd.training = True
        self.parameters = list(self.network.get_params().values())
        for seed, each in enumerate(self.parameters):
            noise = normal(*each.shape, seed=seed)
            each.copy_from_numpy(noise / 8 + (each.ndim() == 1))

    def loss(self):
        return autograd.softmax_cross_entropy(self.network(self.x), self.labels)

    def step(self):
        self.sgd.backward_and_update(self.loss())

    def loss_and_gradient(self):
        gradients = autograd.gradients(loss := self.loss())
        flat = [tensor.to_numpy(gradients[each]).ravel() for each in self.parameters]
        return tensor.to_numpy(loss).item(), np.concatenate(flat)


def steady_steps():
    dev, results = device.create_cuda_gpu(), {}
    widen, convert, conversions = dev.backend.widen, dev.backend.convert, []
    dev.backend.widen = lambda bf16: conversions.append("widen") or widen(bf16)
    dev.backend.convert = lambda to, source: conversions.append(source) or convert(to, source)
    for precision in "fp32", "tf32", "bf16":
        device.set_precision(precision)
        job = Job(dev)
        job.step()
        conversions.clear()
        with recording() as calls:
            job.step()
        weights = [each.data.storage for each in job.parameters]
        kinds = [
            each if each == "widen" else "weight" if each.storage in weights else len(each.dims)
            for each in conversions
        ]
        results[precision] = calls, kinds
    job.network.conv(job.x).data.read()
    return results, conversions[-2:].count("widen")


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return run_function(tmp_path_factory.mktemp("steps"), steady_steps)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_batch_norm_add_and_relu_take_two_launches_each_way(steps, precision):
    calls, _ = steps[0][precision]
    counts = Counter(launches(calls))
    for name in "space_to_depth", "depth_to_space", "to_float", "from_float":
        del counts[name]
    once = "max_pool max_pool_grad avg_pool avg_pool_grad softmax_cross_entropy sgd"
    assert named(calls, "cupy") == []
    assert counts == dict.fromkeys(once.split(), 1) | {
        "copy": 1,  # The images become channels-last.
        "gated_sum": 1,  # Pooling's result is used twice.
        "channel_moments": CONVOLUTIONS,
        "norm_input_grad": CONVOLUTIONS,
        "affine": CONVOLUTIONS + 1,  # With the head's bias.
        "channel_grads": CONVOLUTIONS + 1,
    }


@pytest.mark.parametrize(("precision", "channels"), [("fp32", 3), ("tf32", 16), ("bf16", 16)])
def test_tensor_cores_get_the_stem_in_blocks(steps, precision, channels):
    first, *_, last = named(steps[0][precision][0], "cudnnBackendExecute")
    assert (first.direction, last.direction) == ("FORWARD", "BWD_FILTER")
    assert first.channels == last.channels == channels


def test_bfloat16_widens_no_activation_and_converts_no_weight(steps):
    results, widened_by_a_reader = steps
    calls, conversions = results["bf16"]
    products = named(calls, "cudnnBackendExecute") + named(calls, "cublasSgemm")
    assert {each.type for each in products} == {"bf16"}
    # The gradients of the features, and of all convolutions' weights but the stem's.
    assert conversions == [4] + [4] * (CONVOLUTIONS - 1)
    assert results["tf32"][1] == []
    assert widened_by_a_reader == 1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_gradient_is_that_of_float32(gpu, monkeypatch, precision):
    if precision == "bf16" and gpu.backend.capability < 80:
        pytest.skip("this GPU lacks bfloat16")
    monkeypatch.setattr(gpu.backend, "precision", precision)
    (loss, gradient), (plain_loss, plain) = (Job(dev).loss_and_gradient() for dev in (gpu, PLAIN))
    # Each layer rounds its weights and two results, and these errors add as a random walk. That
    # share of the ReLUs may flip, and each flip changes a whole term of the gradient.
    error = BFLOAT16_ERROR * (3 * (CONVOLUTIONS + 1)) ** 0.5 if precision == "bf16" else 1e-6
    assert loss == pytest.approx(plain_loss, rel=error)
    assert np.linalg.norm(gradient - plain) <= error**0.5 * np.linalg.norm(plain)


def test_the_benchmark_of_the_kernels_prints_its_table(tmp_path):
    tiny = "--precision bf16 --batch 1 --size 8 --thin 8 --calls 1 --rounds 1 --copy-mib 0.1"
    output = run_command(tmp_path, sys.executable, "benchmarks/kernels.py", *tiny.split())
    rows = [line.split(" | ")[:2] for line in output.splitlines()[4:]]
    assert len(rows) == 3 * 9 + 6
    assert ["| norm, add, ReLU, backward", "1x32x2x2"] in rows


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("SINGA_DETERMINISTIC", "1")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_training_repeats_exactly(gpu, monkeypatch, deterministic, precision):
    if precision == "bf16" and gpu.backend.capability < 80:
        pytest.skip("this GPU lacks bfloat16")
    monkeypatch.setattr(gpu.backend, "precision", precision)
    runs = []
    for job in Job(gpu), Job(gpu):
        job.step()
        runs.append([tensor.to_numpy(each).tobytes() for each in job.network.get_states().values()])
    assert runs[0] == runs[1]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("dims", "axis"), [((7,), 0), ((5, 40), 0), ((3, 6, 2), 1), ((4000, 2), 1)]
)
def test_repeated_indices_add_in_numpys_order(gpu, deterministic, dims, axis, dtype):
    indices = np.random.default_rng(0).integers(dims[axis], size=30, dtype=np.int32)
    dy = normal(*dims[:axis], indices.size, *dims[axis + 1 :]).astype(dtype)
    assert_equal(*(call(dev, "take_grad", dy, indices, axis, dims) for dev in (gpu, PLAIN)))


@pytest.mark.gpu
def test_the_last_write_to_a_position_stays(gpu, deterministic):
    positions = np.random.default_rng(0).integers(10, size=600, dtype=np.int32)
    assert_equal(*(call(dev, "put", normal(3, 4), positions, normal(600)) for dev in (gpu, PLAIN)))


def scatter():
    dev, indices = device.create_cuda_gpu(), np.zeros(3, np.int32)
    with recording() as calls:
        call(dev, "take_grad", normal(3, 2), indices, 0, (4, 2))
        call(dev, "put", normal(4), indices, normal(3))
    return "at" in [each.op for each in named(calls, "cupy")], "find_last" in launches(calls)


@pytest.mark.parametrize("setting", [False, True])
def test_only_the_setting_replaces_cupys_scattering(tmp_path, setting):
    found = run_function(tmp_path, scatter, SINGA_DETERMINISTIC=f"{setting:d}")
    assert found == (not setting, setting)
