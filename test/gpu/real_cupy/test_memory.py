"""The GPU's memory, as the driver counts it beneath CuPy's real pools."""

import gc
import pickle
import queue

import numpy as np
import pytest

from singa import autograd, model, opt, tensor, zoo
from singa.errors import OutOfMemoryError
from singa.zoo.resnet import Bottleneck

MIB = 1 << 20


def mebibytes(count, gpu):
    return tensor.Tensor((count * MIB // 4,), gpu)


def train(gpu, use_graph, steps=4):
    batch = tensor.Tensor((32, 3, 224, 224), gpu), tensor.Tensor((32,), gpu, tensor.int32)
    net = zoo.Classifier(zoo.ResNet(Bottleneck, (1, 1, 1, 1)), opt.SGD(0.1, momentum=0.9))
    net.compile(batch[:1], use_graph=use_graph)
    for _ in range(steps):
        net(*batch)
    return net, batch


def test_a_steady_step_asks_the_driver_for_no_memory_and_does_not_wait(driver, gpu):
    net, batch = train(gpu, False)
    before = driver.mallocs, driver.waits, driver.pinned_bytes
    for _ in range(3):
        net(*batch)
    assert (driver.mallocs, driver.waits, driver.pinned_bytes) == before


@pytest.mark.parametrize("how", ["ResetGraph", "dropping the model"])
def test_a_graph_gives_all_its_memory_back(driver, gpu, cupy, held, how):
    def outside_the_default_pool():
        return held() - cupy.get_default_memory_pool().total_bytes(), driver.graphs

    assert outside_the_default_pool() == (0, 0)
    kept = [train(gpu, True)]
    nbytes, graphs = outside_the_default_pool()
    assert (nbytes > 500 * MIB, graphs) == (True, 1)
    gpu.ResetGraph() if how == "ResetGraph" else kept.clear()
    assert outside_the_default_pool() == (0, 0)


def split_a_block(x):
    """Its small result is cut from the block that a large tensor has left."""
    mebibytes(100, x.device)
    return tensor.sum(x * 2, 0)


def test_a_released_graph_keeps_neither_its_results_nor_its_inputs(driver, gpu, held):
    step, x = model.graph(split_a_block), mebibytes(10, gpu)
    start = held()
    for _ in range(3):
        step(x)
    assert held() - start >= 110 * MIB
    gpu.ResetGraph()
    assert held() == start


def test_a_graph_reuses_its_memory_within_the_step(gpu, held):
    step = model.graph(lambda x: [mebibytes(size, gpu).size() for size in (100, 40, 100, 60)])
    x, start = mebibytes(1, gpu), held()
    for _ in range(3):
        step(x)
    assert held() - start == 101 * MIB


def test_a_result_of_an_interrupted_capture_keeps_only_its_own_block(gpu, held):
    cues = iter([lambda: None, gpu.Sync]).__next__  # Hidden from the guards.

    @model.graph
    def step(x):
        y = x * 2
        mebibytes(100, gpu)
        cues()()
        return y

    x = mebibytes(10, gpu)
    start = held()
    step(x)
    y = step(x)
    assert held() - start == 10 * MIB
    del y
    assert held() == start


def test_a_refused_capture_keeps_nothing(gpu, held):
    step = model.graph(lambda x: tensor.einsum("ij,j->i", x, split_a_block(x)))
    x = tensor.ones((4, 4), gpu)
    start = held()
    with pytest.warns(RuntimeWarning, match="capture failed"):
        for _ in range(5):
            step(x)
    assert held() == start


def test_no_garbage_is_collected_during_a_capture(gpu):
    enabled = []
    cues = iter([lambda: enabled.append(gc.isenabled())] * 2).__next__
    step = model.graph(lambda x: cues()())
    for _ in range(2):
        step(mebibytes(1, gpu))
    assert (enabled, gc.isenabled()) == ([True, False], True)


def grow(x):
    for size in 20, 30, 40:  # A graph keeps all three, and an eager step one at a time.
        mebibytes(size * len(x), x.device)


def test_a_step_that_fits_only_eagerly_runs_eagerly(driver, gpu, held):
    step, x = model.graph(grow), tensor.ones((1,), gpu)
    driver.capacity = held() + 75 * MIB
    with pytest.warns(RuntimeWarning, match="too little memory") as caught:
        for _ in range(6):
            step(x)
    assert len(caught) == 1


def test_so_does_one_whose_temporaries_do_not_fit_in_a_graph(driver, gpu, held):
    step, x = model.graph(lambda x: (grow(x[:1]), autograd.sigmoid(x))[1]), mebibytes(50, gpu)
    driver.capacity = held() + 200 * MIB
    with pytest.warns(RuntimeWarning, match="no room for .* bytes of a CUDA graph"):
        for _ in range(6):
            assert step(x).shape == x.shape


def test_a_released_graph_keeps_its_memory_while_it_may_be_running(driver, gpu, held):
    step, x = model.graph(grow), tensor.ones((1,), gpu)
    start, driver.busy = held(), 1
    for _ in range(3):
        step(x)
    for graph in list(gpu.backend.graphs):
        graph.release()
    gc.collect()
    assert driver.device_bytes - start >= 90 * MIB
    assert held() == start


def test_a_smaller_batch_is_replayed_after_a_larger_did_not_fit(driver, gpu, held):
    step = model.graph(grow)
    driver.capacity = held() + 100 * MIB
    with pytest.raises(OutOfMemoryError, match=r"cuda:0 is out of memory: .* needs 120\.0 MiB"):
        step(tensor.ones((4,), gpu))
    launches = driver.graph_launches
    for _ in range(3):
        step(tensor.ones((1,), gpu))
    assert driver.graph_launches == launches + 2


# Each needs 60 MiB beside x, which has 20.
ALLOCATIONS = {
    "a tensor": lambda x: mebibytes(60, x.device),
    "CuPy's temporaries": lambda x: autograd.sigmoid(x),
}


@pytest.mark.parametrize("what", ALLOCATIONS)
def test_graphs_make_room(driver, gpu, held, what):
    step, small, x = model.graph(grow), tensor.ones((1,), gpu), mebibytes(20, gpu)
    driver.capacity = held() + 100 * MIB
    for _ in range(2):
        launches = driver.graph_launches
        for _ in range(3):
            step(small)
        assert driver.graph_launches == launches + 2
        assert driver.capacity - held() < 20 * MIB
        ALLOCATIONS[what](x)


@pytest.mark.parametrize("what", ALLOCATIONS)
def test_the_error_is_ours_whoever_allocates(driver, gpu, held, what):
    x = mebibytes(20, gpu)
    driver.capacity = held() + 10 * MIB
    with pytest.raises(OutOfMemoryError, match="Use a smaller batch") as caught:
        ALLOCATIONS[what](x)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_program_that_uses_cupy_still_catches_its_error(driver, cupy, held):
    driver.capacity = held() + MIB
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(MIB)


def test_a_deferred_argument_may_need_the_graphs_memory(driver, gpu, held):
    step = model.graph(lambda x: x * 2)
    x, bias = tensor.Tensor((MIB, 4), gpu), tensor.Tensor((4,), gpu)
    autograd.training = False
    for _ in range(3):
        step(autograd.add_bias(x, bias))
    driver.capacity = held() + 8 * MIB
    assert step(autograd.add_bias(x, bias)).shape == x.shape


def test_cached_blocks_give_way_to_a_tensor(driver, gpu, held):
    driver.capacity = held() + 8 * MIB
    dropped = [mebibytes(1, gpu) for _ in range(8)]
    dropped.clear()
    assert mebibytes(4, gpu).size() == MIB


def test_a_graph_takes_no_cached_block_and_leaves_none(gpu):
    """Its replays would write over the tensor that got that block next."""
    addresses = queue.SimpleQueue()  # The guards do not look into it.
    step = model.graph(lambda x: addresses.put((x + 1).data.read_address()))
    x = mebibytes(1, gpu)
    for _ in range(3):
        mebibytes(1, gpu)
        step(x)
    _, captured = [addresses.get() for _ in range(addresses.qsize())]
    later = [mebibytes(1, gpu) for _ in range(40)]
    assert captured not in [each.data.read_address() for each in later]


@pytest.mark.parametrize("then", ["upload", "read"])
def test_a_released_graphs_memory_goes_without_a_sync(driver, gpu, held, then):
    step, x = model.graph(lambda x: mebibytes(100, gpu).size()), tensor.Tensor((1,), gpu)
    for _ in range(3):
        step(x)
    start = held()
    for graph in list(gpu.backend.graphs):
        graph.release()
    x.copy_from_numpy(np.zeros(1)) if then == "upload" else tensor.to_numpy(x)
    assert start - driver.device_bytes >= 100 * MIB
