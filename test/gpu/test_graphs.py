"""Graph mode gives eager's numbers, bit for bit. These run on a GPU, or on the simulator."""

import copy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import assert_equal, assert_same, normal, parameter

from singa import autograd, checkpoint, device, dist, layer, model, opt, state, tensor
from singa.errors import ArgumentError, GraphError

pytestmark = pytest.mark.gpu


class Net(model.Model):
    graph_mode = True

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.conv, self.norm = layer.Conv2d(8, 3, padding=1), layer.BatchNorm2d()
        self.drop, self.head = layer.Dropout(0.25), layer.Linear(3)

    def forward(self, x):
        y = autograd.relu(autograd.add(self.norm(self.conv(x)), x))
        return self.head(self.drop(autograd.tanh(autograd.flatten(y))))

    def train_one_batch(self, x, y):
        logits = self.forward(x)
        loss = autograd.softmax_cross_entropy(logits, y)
        self.optimizer(loss)
        return logits, loss


def batch(gpu, step, size=4):
    labels = np.random.default_rng(step).integers(3, size=size, dtype=np.int32)
    return tensor.from_numpy(normal(size, 8, 2, 2, seed=step), gpu), tensor.from_numpy(labels, gpu)


def sgd():
    return opt.SGD(opt.ExponentialDecay(0.1, 2, 0.5), momentum=0.9, weight_decay=0.01)


def train(gpu, use_graph, make=sgd, between=None, sizes=(4,) * 9):
    """All results, which are read only at the end, and then all states."""
    gpu.SetRandSeed(0)
    net, kept = Net(make()), []
    net.compile([batch(gpu, 0)[0]], use_graph=use_graph)
    for step, size in enumerate(sizes):
        kept += net(*batch(gpu, step, size))
        if between and step == 4:
            kept += between(net, gpu) or []
    assert net.optimizer.iter > 0
    return [*map(tensor.to_numpy, [*kept, *net.get_states().values()]), net.optimizer.iter]


@pytest.mark.parametrize(
    "make", [sgd, lambda: opt.AdamW(opt.WarmUp(0.01, 5), clip_norm=0.5), lambda: opt.DistOpt(sgd())]
)
def test_schedules_masks_and_statistics_advance(gpu, replays, make, monkeypatch):
    monkeypatch.setattr(opt.DistOpt, "iter", property(lambda self: self.opt.iter), raising=False)
    assert_same(train(gpu, True, make), train(gpu, False, make))
    assert len(replays) == 6


class Doubling(model.Model):
    def forward(self, x):
        return x * 2

    train_one_batch = forward


@pytest.mark.parametrize(
    ("ask", "replayed"),
    [
        (lambda net, x: None, False),
        (lambda net, x: net.compile([x]), False),
        (lambda net, x: net.compile([x], use_graph=True), True),
        (lambda net, x: net.graph(), True),
        (lambda net, x: setattr(net, "graph_mode", True), True),
    ],
)
def test_a_model_is_replayed_only_if_the_program_asks(gpu, replays, ask, replayed):
    net, x = Doubling(), tensor.ones((1,), gpu)
    assert net.graph_mode is True
    ask(net, x)
    for each in net, copy.deepcopy(net):
        replays.clear()
        assert [each(x).l1() for _ in range(4)] == [2] * 4
        assert bool(replays) == replayed


def test_many_tensors_are_concatenated_in_a_graph(gpu, replays):
    step = model.graph(lambda x: tensor.concatenate([x * i for i in range(12)], 1))
    for seed in range(4):
        x = normal(2, 3, seed=seed)
        assert_equal(step(tensor.from_numpy(x, gpu)), np.hstack([x * i for i in range(12)]))
    assert len(replays) == 2


def test_each_batch_size_has_its_graph(gpu, replays):
    sizes = 4, 4, 4, 2, 4, 2, 4, 2, 3, 4
    assert_same(train(gpu, True, sizes=sizes), train(gpu, False, sizes=sizes))
    assert len(replays) == 4


def evaluate(net, gpu):
    net.eval()
    logits = net(batch(gpu, 99)[0])
    net.train()
    return [logits]


def overwrite_states(net, gpu):
    net.set_states({name: tensor.to_numpy(each) / 2 for name, each in net.get_states().items()})


def defer_a_result(net, gpu):
    """It reads the bias, which the next replay overwrites."""
    return [autograd.add_bias(tensor.ones((2, 3), gpu), net.head.b)]


def restore_optimizer(net, gpu):
    states = net.optimizer.get_states()
    halved = {name: each / 2 for name, each in states["moments"].items()}
    net.optimizer.set_states({"step_counter": 1, "moments": halved})


def replace_a_weight(net, gpu):
    net.head.W.data = (net.head.W / 2).data


WITHOUT_A_NEW_CAPTURE = {
    "evaluation": evaluate,
    "set_states": overwrite_states,
    "a deferred result": defer_a_result,
    "lr": lambda net, gpu: setattr(net.optimizer, "lr", 0.003),
    "seed": lambda net, gpu: gpu.SetRandSeed(5),
    "an attribute that it does not read": lambda net, gpu: setattr(net, "epoch", 1),
}
WITH_ONE = {
    "the optimizer's states": restore_optimizer,
    "a weight's memory": replace_a_weight,
    "a layer": lambda net, gpu: setattr(net, "drop", layer.Dropout(0.5)),
    "a layer's setting": lambda net, gpu: setattr(net.norm, "momentum", 0.5),
    "freeze": lambda net, gpu: net.norm.freeze(),
    "no momentum": lambda net, gpu: setattr(net.optimizer, "momentum", 0),
    "clipping": lambda net, gpu: net.optimizer.set_clip_norm(0.1),
    "a group": lambda net, gpu: net.optimizer.register([net.head.W], {"lr": 0.5}),
    "precision": lambda net, gpu: device.set_precision("tf32"),
    "ResetGraph": lambda net, gpu: gpu.ResetGraph(),
}


@pytest.mark.parametrize("change", WITHOUT_A_NEW_CAPTURE | WITH_ONE)
def test_changes_between_steps(gpu, replays, change):
    results, between = [], (WITHOUT_A_NEW_CAPTURE | WITH_ONE)[change]
    for use_graph in True, False:
        device.set_precision("bf16" if change in ("set_states", "evaluation") else "fp32")
        results.append(train(gpu, use_graph, between=between, sizes=(4,) * 8))
    assert_same(*results)
    # A new layer's first call initialises it, and so is not yet the rehearsal that counts.
    assert len(replays) == (3 if change in WITH_ONE else 5) - (change == "a layer")


def test_a_checkpoint_goes_back_with_its_masks(gpu, replays, tmp_path):
    device.set_precision("bf16")
    net, runs = Net(opt.Adam(0.01)), []
    for step in range(4):
        net(*batch(gpu, step))
    checkpoint.save(tmp_path / "run", net, net.optimizer)
    for _ in range(2):
        runs.append([tensor.to_numpy(net(*batch(gpu, step))[1]) for step in range(4)])
        checkpoint.load(tmp_path / "run", net, net.optimizer)
    assert_same(*runs)
    assert len(replays) > 1 + 4  # Also after the load.
    assert tensor.to_numpy(copy.deepcopy(net)(*batch(gpu, 0))[1]) == runs[0][0]


def test_a_function_sees_refilled_tensors_and_writes_to_its_arguments(gpu, replays):
    hidden, total = tensor.Tensor((2,), gpu), tensor.Tensor((2,), gpu)

    @model.graph
    def step(x, scale=1):
        x += hidden
        total.data += x.data
        return {"x": x, "rest": [total, x[1:] * scale, None]}

    for i in range(5):
        hidden.set_value(i)
        x = tensor.ones((2,), gpu)
        results = step(x, scale=3)
        assert results["x"] is x
        assert results["rest"][0] is total
        assert_equal(x, [i + 1] * 2)
        assert_equal(results["rest"][1], [3 * (i + 1)])
    assert_equal(total, [15, 15])
    assert len(replays) == 3
    with pytest.warns(RuntimeWarning, match="an argument shares"):
        step(total, scale=3)
    assert_equal(total, [38, 38])


def test_the_classic_loop_is_captured_with_a_constant_upload(gpu, replays):
    weight, optimizer = parameter(np.float32([[1, 2]]), gpu), opt.SGD(0.25)

    @model.graph
    def step():
        autograd.training = True
        loss = autograd.matmul(weight, tensor.from_numpy(np.float32([[1], [2]]), gpu))
        for pair in autograd.backward(loss):
            optimizer.update(*pair)
        optimizer.step()
        return loss

    for _ in range(6):
        autograd.training = False
        loss = step()
    assert autograd.training
    assert_equal(weight, [[-0.5, -1]])
    assert len(replays) >= 2
    with pytest.raises(GraphError, match="a replay keeps nothing"):
        optimizer(loss)


def test_one_tensor_as_two_arguments_and_then_two(gpu, replays):
    step, x = model.graph(lambda a, b: a + 2 * b), tensor.ones((1,), gpu)
    assert [step(x, b).l1() for b in (x, x, x, x * 2, x * 3, x * 4, x)] == [3, 3, 3, 5, 7, 9, 3]
    assert len(replays) == 3


@pytest.mark.parametrize("surprise", ["read", "upload", "raise"])
def test_a_surprise_during_the_capture_loses_nothing(gpu, surprise):
    total, ticks = tensor.Tensor((1,), gpu), iter(range(9)).__next__  # Hidden from the guards.

    @model.graph
    def step(x):
        total.data += x.data
        surprising = ticks() == 1
        if surprising and surprise == "read":
            assert total.l1() == 3
        if surprising and surprise == "raise":
            raise KeyError("the program's own")
        total.data += tensor.from_numpy(np.float32([1 + surprising]), gpu).data

    x = tensor.ones((1,), gpu)
    step(x)
    if surprise == "raise":
        with pytest.raises(KeyError):
            step(x)
    else:
        step(x)
    assert total.l1() == (3 if surprise == "raise" else 5)
    for _ in range(4):
        step(x)
    assert total.l1() == (11 if surprise == "raise" else 13)


def test_running_short_during_the_capture_loses_nothing(gpu):
    def run_short():
        gpu.backend.allocate_when_short(4)

    total, cues = tensor.Tensor((1,), gpu), iter([lambda: None, run_short]).__next__

    @model.graph
    def step(x):
        doubled = x * 2
        total.data += x.data
        cues()()
        total.data += doubled.data

    for _ in range(2):
        step(tensor.ones((1,), gpu))
    assert total.l1() == 6


def test_another_threads_work_stays_out_of_the_graph(gpu, replays):
    other, go = tensor.Tensor((1,), gpu), threading.Event()
    thread = threading.Thread(target=lambda: go.wait(10) and other.__iadd__(1))
    cues = iter([lambda: None, lambda: (go.set(), thread.join(0.2))]).__next__

    @model.graph
    def step(x):
        cues()()
        return x + 1

    thread.start()
    assert [step(tensor.ones((1,), gpu) * i).l1() for i in range(4)] == [1, 2, 3, 4]
    thread.join()
    assert (other.l1(), len(replays)) == (1, 2)


def test_another_thread_may_wait_for_the_gpu_during_a_capture(gpu, replays):
    with ThreadPoolExecutor(1) as pool:
        cues = iter([lambda: None, lambda: pool.submit(gpu.Sync).result(10)]).__next__
        step = model.graph(lambda x: cues()() or x + 1)
        assert [step(tensor.ones((1,), gpu) * i).l1() for i in range(4)] == [1, 2, 3, 4]
    assert len(replays) == 2


def test_a_graph_keeps_its_convolutions_plans(gpu, replays, monkeypatch):
    from singa._core import cudnn
    from singa.backend.cuda import convolution

    class Plan(cudnn.Convolution):
        def __init__(self, *args):
            super().__init__(*args)
            plans.add(self)

    plans, net = weakref.WeakSet(), Net(sgd())
    monkeypatch.setattr(cudnn, "Convolution", Plan)
    monkeypatch.setattr(convolution, "_passes", convolution._passes.__wrapped__)  # No cache.
    for step in range(4):
        net(*batch(gpu, step))
    assert replays
    assert plans


def test_a_bad_label_is_reported_from_a_replay(gpu, replays):
    net = Net(sgd())
    for step in range(4):
        x, y = batch(gpu, step)
        net(x, y)
    net(x, y.set_value(7))
    with pytest.raises(ArgumentError, match="label 7"):
        gpu.Sync()
    assert replays


def test_a_strategy_that_changes_a_declared_number_is_not_replayed(gpu, replays):
    class Counting(dist.Dense):
        def __init__(self):
            self.tally = {"steps": 0}

        def finish(self, step):
            super().finish(step)
            self.tally["steps"] += 1

        def declare_state(self):
            return {"tally": state.Shared()}

    strategy = Counting()
    with pytest.warns(RuntimeWarning, match="tally"):
        train(gpu, True, lambda: opt.DistOpt(sgd(), strategy=strategy))
    assert (strategy.tally, len(replays)) == ({"steps": 9}, 0)
