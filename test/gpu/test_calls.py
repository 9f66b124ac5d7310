"""What one process asks of CUDA, as the simulator records it."""

import multiprocessing
import os

import numpy as np
import pytest
from gpu.simulation import host_waits, launches, named, recording, run_function
from gpu.training import Trainer

from singa import autograd, device, opt, tensor
from singa.errors import ArgumentError, DeviceError


def train():
    trainer = Trainer(device.create_cuda_gpu(), opt.SGD(0.1, momentum=0.9))
    with recording() as first:
        trainer.step()
    with recording() as steady:
        loss = trainer.step()
    with recording() as reading:
        tensor.to_numpy(loss)
    return first, steady, reading


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return run_function(tmp_path_factory.mktemp("steps"), train)


def test_the_host_waits_only_when_the_script_reads(steps):
    first, steady, reading = steps
    assert len(named(steady, "cuMemcpyHtoDAsync")) == 2
    assert host_waits(first) == host_waits(steady) == []
    assert host_waits(reading)


def test_a_step_uses_only_tuned_kernels(steps):
    assert named(steps[1], "cupy") == []
    assert {"affine", "channel_grads", "avg_pool_grad"} <= set(launches(steps[1]))


def test_sgd_is_one_launch(steps):
    assert launches(steps[1]).count("sgd") == 1


def update_many():
    dev, sgd = device.create_cuda_gpu(), opt.SGD(0.5)
    values = [tensor.ones((1 + 40 * i,), dev) for i in range(130)]
    pairs = [(value, (value * i).data) for i, value in enumerate(values)]
    with recording() as calls:
        sgd.update_all(pairs)
    return launches(calls), [set(tensor.to_numpy(value)) for value in values]


def test_sgd_takes_64_tensors_a_launch(tmp_path):
    launched, values = run_function(tmp_path, update_many)
    assert launched == ["sgd"] * 3
    assert values == [{1 - 0.5 * i} for i in range(130)]


CONVOLUTIONS = [
    {"stride": 2},
    {"padding": 1},
    {"stride": (2, 1), "padding": (0, 1)},
    {"group": 2},
    {"group": 4, "stride": 2, "padding": 1},
]


def convolve():
    autograd.training = True
    results = []
    for options in CONVOLUTIONS:
        x = tensor.ones((2, 4, 7, 7), device.create_cuda_gpu())
        x.stores_grad, labels = True, tensor.Tensor((2,), x.device, tensor.int32)
        convolution = autograd.Conv2d(4, 8, 3, **options)
        with recording() as calls:
            logits = autograd.flatten(convolution(x))
            list(autograd.backward(autograd.softmax_cross_entropy(logits, labels)))
        executed = named(calls, "cudnnBackendExecute")
        results.append(({call.direction: call.engine for call in executed}, named(calls, "cupy")))
    return results


@pytest.mark.parametrize(
    ("variables", "engines"),
    [
        ({"SINGA_PRECISION": "tf32"}, (5, 5, 5)),
        ({"SINGA_PRECISION": "fp32"}, (17, 17, 0)),
        ({"SINGA_PRECISION": "fp32", "SIMULATOR_ONLY_FALLBACK": "1"}, (17, 17, 0)),
    ],
)
def test_convolutions_take_the_first_acceptable_engine(tmp_path, variables, engines):
    """simulator/library/cudnn.cpp first lists some that are inexact, or do not build or run."""
    expected = dict(zip(("FORWARD", "BWD_DATA", "BWD_FILTER"), engines, strict=True))
    assert run_function(tmp_path, convolve, **variables) == [(expected, [])] * len(CONVOLUTIONS)


def convolve_while_engines_fail():
    x, convolution = tensor.ones((1, 4, 5, 5), device.create_cuda_gpu()), autograd.Conv2d(4, 8, 3)
    outcomes = []
    for failing in True, False, True, False:
        os.environ.pop("SIMULATOR_NO_ENGINE_RUNS", None)
        if failing:
            os.environ["SIMULATOR_NO_ENGINE_RUNS"] = "1"
        try:
            with recording() as calls:
                convolution(x)
            outcomes += [call.engine for call in named(calls, "cudnnBackendExecute")]
        except DeviceError as error:
            outcomes.append(str(error).strip())
    return outcomes


def test_only_a_plan_that_has_never_run_is_replaced(tmp_path):
    none, first, later, again = run_function(
        tmp_path, convolve_while_engines_fail, SINGA_PRECISION="tf32"
    )
    assert later == "cudnnBackendExecute failed: CUDNN_STATUS_NOT_SUPPORTED"
    assert none.startswith("cuDNN has no tf32 plan to convolve (1, 4, 5, 5) with (8, 4, 3, 3)")
    assert none.endswith(later)
    assert first == again == 5


def alternate_gpus():
    trainers = [Trainer(dev, opt.SGD(0.1)) for dev in device.create_cuda_gpus_on([0, 3])]
    losses = [[trainer.step() for trainer in trainers] for _ in range(2)]
    # The plain version of this op makes an array before it reads one.
    halves = [tensor.ones((1, 1, 2, 2), each.device).as_type(tensor.float16) for each in trainers]
    pooled = [autograd.MaxPool2d(2)(each) for each in halves]
    return [[tensor.to_numpy(each).item() for each in pair] for pair in (*losses, pooled)]


def test_one_process_may_use_several_gpus(tmp_path):
    first, second, pooled = run_function(tmp_path, alternate_gpus)
    assert first[0] == first[1] != second[0] == second[1]
    assert pooled == [1, 1]


def use_a_bad_label():
    dev = device.create_cuda_gpu()
    x, labels = tensor.ones((3, 4), dev), tensor.from_numpy(np.array([0, 4, 1]), dev)
    with recording() as calls:
        autograd.softmax_cross_entropy(x, labels)
    with pytest.raises(ArgumentError) as error:
        dev.Sync()
    return host_waits(calls), str(error.value), tensor.to_numpy(x).sum()


def test_a_bad_label_is_reported_once_at_the_next_wait(tmp_path):
    waits, message, total = run_function(tmp_path, use_a_bad_label)
    assert waits == []
    assert "label 4 in row 1" in message
    assert total == 12


def fork_after_counting():
    def child():
        with pytest.raises(DeviceError) as error:
            device.create_cuda_gpu()
        queue.put(str(error.value))

    context = multiprocessing.get_context("fork")
    count, queue = device.get_num_gpus(), context.Queue()
    context.Process(target=child).start()
    return count, queue.get(timeout=60)


def test_a_child_forked_too_late_is_told_why_it_has_no_gpu(tmp_path):
    count, message = run_function(tmp_path, fork_after_counting)
    assert count == 4
    assert "before it forked" in message
