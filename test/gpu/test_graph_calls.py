"""Graphs on the simulator: its rules of capture, what a replay costs, and two ranks."""

import copy
import os
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from gpu.simulation import host_waits, launches, named, recording, run_function
from gpu.test_graphs import Net, batch, sgd

from singa import autograd, device, dist, layer, model, opt, tensor
from singa._core.driver import Event
from singa.errors import DeviceError, DistributedError


def break_the_rules():
    gpu = device.create_cuda_gpu()
    backend, cuda, x = gpu.backend, gpu.backend.xp.cuda, tensor.ones((1,), gpu)
    context, side, stream = (
        backend.context,
        backend.context.beside(),
        cuda.Stream(non_blocking=True),
    )
    earlier, kernels = Event(context, 0), type(backend.kernels)(backend.xp, side)

    def captured(action):
        with stream:
            context.use_stream(stream.ptr)
            stream.begin_capture()
            try:
                action()
            except DeviceError:
                pass
            finally:
                context.use_stream(0)
            try:
                return stream.end_capture()
            except RuntimeError as error:
                return str(error)

    def fork(join):
        Event(context, context.stream).hold(side.stream)
        kernels.fill(1, x.data, 1, 5)
        if join:
            Event(side, side.stream).hold(context.stream)

    def legacy():
        context.use_stream(0)
        x.set_value(2)

    mistakes = [
        context.synchronize,
        lambda: Event(context, context.stream).query(),
        legacy,
        lambda: earlier.hold(context.stream),
        lambda: fork(join=False),
    ]
    errors = [captured(each) for each in mistakes]
    graph = captured(lambda: (fork(join=True), x.__iadd__(1), x.data.write().__imul__(2)))
    values = [x.l1()]
    graph.launch()
    return errors, [*values, x.l1()]


def test_the_simulator_keeps_cudas_rules(tmp_path):
    errors, values = run_function(tmp_path, break_the_rules)
    reasons = "awaited", "queried", "legacy stream", "work outside it", "has not joined"
    assert [reason in error for reason, error in zip(reasons, errors, strict=True)] == [True] * 5
    assert values == [1, 12]


def replay():
    autograd.training, net, (x, y) = True, Net(sgd()), batch(device.create_cuda_gpu(), 0)
    for _ in range(3):
        net(x, y)
    with recording() as calls:
        net(x, y)
    return calls


def test_a_replay_is_one_launch_beside_its_copies(tmp_path):
    calls = run_function(tmp_path, replay)
    assert len(named(calls, "cuGraphLaunch")) == len(named(calls, "cuMemcpyHtoDAsync")) == 1
    assert len(launches(calls)) == 4
    assert host_waits(calls) == named(calls, "cupy") == named(calls, "cudnnBackendExecute") == []


def replay_without_operators():
    x, step = tensor.ones((1,), device.create_cuda_gpu()), model.graph(lambda x: x + 1)
    with recording() as calls:
        for _ in range(3):
            step(x)
    return len(named(calls, "cuGraphLaunch"))


def test_a_process_needs_no_operator_before_its_first_graph(tmp_path):
    assert run_function(tmp_path, replay_without_operators) == 2


class Exchanging(Net):
    def train_one_batch(self, x, y, mode):
        loss = autograd.softmax_cross_entropy(self.forward(x), y)
        if mode == "top":
            self.optimizer.backward_and_sparse_update(loss, 20, 0.25, topK=True)
        else:
            getattr(self.optimizer, mode)(loss)
        return loss


def train_on_ranks(first):
    """Rank 1 has one smaller batch, and later loses its graph."""
    rank, found = first.global_rank, {}
    gpu = device.create_cuda_gpu_on(rank)
    for mode in "backward_and_update", "backward_and_update_half", "top":
        for use_graph in True, False:
            gpu.SetRandSeed(0)
            first.opt, stats = sgd(), first.stats()
            net, graphed, losses = Exchanging(first), [], []
            net.compile([batch(gpu, 0)[0]], use_graph=use_graph)
            for step in range(12 if mode == "backward_and_update" else 5):
                if (rank, step) == (1, 6):
                    gpu.ResetGraph()
                x, y = batch(gpu, 2 * step + rank, 2 if (rank, step) == (1, 4) else 4)
                with recording() as calls:
                    losses.append(net(x, y, mode))
                graphed.append(len(named(calls, "cuGraphLaunch")))
            arrays = map(tensor.to_numpy, [*losses, *net.get_states().values()])
            sent = first.stats()["bytes_sent"] - stats["bytes_sent"]
            found[mode, use_graph] = (
                np.concatenate([each.ravel() for each in arrays]),
                sent,
                graphed,
            )
    return found


def test_two_ranks_capture_and_replay_together(tmp_path):
    ranks = run_function(tmp_path, train_on_ranks, ranks=2)
    for mode in "backward_and_update", "backward_and_update_half", "top":
        for found in ranks:
            (ours, sent, graphed), (expected, due, _) = found[mode, True], found[mode, False]
            np.testing.assert_array_equal(ours, expected)
            assert sent == due
            assert graphed == ranks[0][mode, True][2]
            assert graphed[:5] == [0, 0, 1, 1, 0]
    assert ranks[0]["backward_and_update", True][2][5:] == [1, 0, 0, 0, 0, 1, 1]


def change_a_strategy():
    gpu, found = device.create_cuda_gpu_on(0), []
    for use_graph in True, False:
        gpu.SetRandSeed(0)
        net = Exchanging(opt.DistOpt(sgd(), strategy=dist.Sparse(0.25, topK=True)))
        net.compile([batch(gpu, 0)[0]], use_graph=use_graph)
        with recording() as calls:
            for step in range(6):
                net.optimizer.strategy.spars = 0.25 if step < 4 else 0.5
                net(*batch(gpu, step), "backward_and_update")
        arrays = [tensor.to_numpy(each).ravel() for each in net.get_states().values()]
        found.append((np.concatenate(arrays), len(named(calls, "cuGraphLaunch"))))
    return found


def test_a_strategy_is_replayed_until_its_settings_change(tmp_path):
    (ours, replays), (expected, _) = run_function(tmp_path, change_a_strategy)
    np.testing.assert_array_equal(ours, expected)
    assert replays >= 2


def lose_a_rank_in_a_replay(first):
    gpu = device.create_cuda_gpu_on(first.global_rank)
    gpu.SetRandSeed(0)
    autograd.training, net = True, Net(first)
    for step in range(4):
        net(*batch(gpu, step))
    if first.global_rank == 1:  # It agrees to the next replay, and then dies.
        gpu.backend.launch = lambda graph: (first.communicator.job.group.abandon("it died"), die())
    try:
        net(*batch(gpu, 4))
        gpu.Sync()
    except DistributedError as error:
        return str(error)


def die():
    with open(os.path.join(os.environ["SIMULATOR_SCRATCH"], "result-1"), "wb") as file:
        file.write(b"N.")  # None, pickled.
    os._exit(0)


def test_a_replay_is_watched(tmp_path):
    assert run_function(tmp_path, lose_a_rank_in_a_replay, ranks=2) == ["it died", None]


def close_after_replays(first):
    gpu = device.create_cuda_gpu_on(first.global_rank)
    gpu.SetRandSeed(0)
    autograd.training, net, launch, graphs, alive = True, Net(first), gpu.backend.launch, [], []
    gpu.backend.launch = lambda graph: (graphs.append(weakref.ref(graph)), launch(graph))
    for step in range(4):
        net(*batch(gpu, step))
    transport = first.communicator.job.transport(gpu)
    communicator = transport._communicators[0]
    transport._communicators[0] = SimpleNamespace(
        close=lambda abort: alive.extend(each() is not None for each in graphs),
        asynchronous_error=communicator.asynchronous_error,
    )
    transport.close()
    first.communicator.job.group.say_farewell()
    transport.destroy()
    transport._communicators[0] = communicator
    return alive


def test_no_graph_outlives_the_communicator(tmp_path):
    assert run_function(tmp_path, close_after_replays, ranks=2) == [[False, False]] * 2


def train_two_optimizers(first):
    """The ranks have one batch and one seed, so only dropout tells their losses apart."""
    gpu, found = device.create_cuda_gpu_on(first.global_rank), {}
    for way in "eager", "skipping", "graph":
        gpu.SetRandSeed(0)
        front, back, skips = layer.Linear(4), layer.Linear(2), way == "skipping"
        optimizers = copy.deepcopy(first), copy.deepcopy(first)
        optimizers[0].opt = opt.SGD(0.1, 0.9, params=back, clip_norm=0.5, skip_nonfinite=skips)
        optimizers[1].opt = opt.Adam(opt.CosineDecay(0.1, 9), params=front)

        def step(x, front=front, back=back, optimizers=optimizers):
            for each in optimizers:
                with autograd.record():
                    loss = autograd.mse_loss(back(autograd.dropout(front(x))), x)
                each(loss)
            return loss

        x, step = tensor.random((8, 2), gpu), step if way == "eager" else model.graph(step)
        with recording() as calls, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            losses = [step(x) for _ in range(5)]
        arrays = [tensor.to_numpy(each).ravel() for each in (front.W, back.W, *losses)]
        replays = len(named(calls, "cuGraphLaunch"))
        found[way] = np.concatenate(arrays), replays, [str(each.message) for each in said]
    if first.global_rank == 0:
        optimizers[1].lr = 0.5
    with pytest.raises(DistributedError, match=r"lr is 0\.5 on rank 0"):
        step(x)
    return found


def test_a_step_with_two_optimizers_is_replayed(tmp_path):
    ranks = run_function(tmp_path, train_two_optimizers, ranks=2)
    for found in ranks:
        for way in "graph", "skipping":
            np.testing.assert_array_equal(found[way][0], found["eager"][0])
        assert found["graph"][1:] == (3, [])
        _, replays, (warning,) = found["skipping"]
        assert replays == 0
        assert "skip_nonfinite" in warning
    same = ranks[0]["graph"][0] == ranks[1]["graph"][0]
    assert same.tolist() == [True] * 16 + [False] * 5
