"""A model knows all that it owns, and every user of its state sees the same."""

import copy
import enum
import gc
import json
import weakref
from collections import UserDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal
from support.assorted import Assorted, Gain, batch, parameter, trained

from singa import autograd, checkpoint, layer, model, opt, tensor, zoo
from singa.errors import ArgumentError, DataError

OLD = Path(__file__).with_name("first_release")
"""Written by the first release, and never to be replaced."""
FACTS = json.loads((OLD / "facts.json").read_text())

FOUND = ["offset", "blocks.0.W", "blocks.0.b", "blocks.1.s", "blocks.2.scale", "blocks.2.bias"]
FOUND += ["named.head.W", "named.head.b", "named.gains.0", "tail.last.W", "tail.last.b"]


def output(net):
    net.eval()
    result = tensor.to_numpy(net(batch()))
    net.train()
    return result


def holder(**attributes):
    net = model.Model()
    for name, value in attributes.items():
        setattr(net, name, value)
    return net


def test_all_that_trains_is_listed_after_the_old_names():
    net = trained()
    names, count = list(net.get_params()), len(FACTS["params"])
    assert (names[:count], sorted(names[count:])) == (FACTS["params"], sorted(FOUND))
    assert set(net.get_params().values()) == set(net.optimizer.names)
    buffers = {"calls", "stem.2.floor", "blocks.1.floor"}
    statistics = {"blocks.2.running_mean", "blocks.2.running_var"}
    assert net.get_states().keys() == {*FACTS["states"], *FOUND, *buffers, *statistics}


WAYS = {
    "set_states": lambda net, other, path: other.set_states(net.get_states()),
    "save_states": lambda net, other, path: (net.save_states(path), other.load_states(path)),
    "safetensors": lambda net, other, path: (
        zoo.save_weights(net, path),
        zoo.load_weights(other, path),
    ),
    "checkpoint": lambda net, other, path: (
        checkpoint.save(path, net, None),
        checkpoint.load(path, other, None),
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_carries_all_state_and_no_cached_input(way, tmp_path):
    net, other = trained(), trained(0, rows=7)
    WAYS[way](net, other, tmp_path / "f")
    assert (float(other.calls), other.input.shape) == (2, (7, 3))
    assert_equal(output(other), output(net))


class Carrying(model.Model):
    def __init__(self, rows):
        self.dense, self.h = layer.Linear(3, 3), tensor.zeros((rows, 3))

    def forward(self, x):
        self.h = autograd.add(self.h, self.dense(x))
        return self.h


@pytest.mark.parametrize("way", WAYS)
def test_a_buffer_of_another_batch_size_is_kept_with_a_warning(way, tmp_path):
    net, other = Carrying(4), Carrying(1)
    with pytest.warns(RuntimeWarning, match=r"buffer h keeps its values: it is \(1, 3\)"):
        WAYS[way](net, other, tmp_path / "f")
    assert_equal(other.dense.W, tensor.to_numpy(net.dense.W))


def test_an_attribute_that_takes_activations_is_no_buffer():
    net = Carrying(4)
    net.train()
    net.forward(batch())
    net.eval()
    net(batch())
    assert list(net.get_states()) == ["dense.W", "dense.b"]


@pytest.mark.parametrize("way", WAYS)
def test_inputs_and_activations_whose_gradients_are_wanted_are_no_parameters(way, tmp_path):
    class Inspected(model.Model):
        def __init__(self):
            self.dense, self.latent = layer.Linear(3, 3, False), parameter(1)

        def forward(self, x, z):
            self.x, self.z, self.features = x, z, self.dense(autograd.add(x, z))
            self.features.stores_grad = True
            return self.features

        def train_one_batch(self, x, y):
            self.y = y
            return autograd.mse_loss(self.forward(x, self.latent), batch(len(x)))

    net, other = Inspected(), Inspected()
    for each, rows in (net, 2), (other, 5):
        each.train()
        each(parameter(1, (rows, 3)), parameter(0))
    assert list(net.get_params()) == ["dense.W", "latent"]
    WAYS[way](net, other, tmp_path / "f")
    assert_equal(other.dense.W, tensor.to_numpy(net.dense.W))


def test_the_first_releases_states_load_and_name_what_they_lack():
    net = trained(0)
    with pytest.warns(RuntimeWarning, match="lacks offset, .* which keep their values"):
        net.load_states(OLD / "states.zip")
    for name, values in FACTS["states"].items():
        assert tensor.to_numpy(net.get_states()[name]).ravel().tolist() == values


def test_the_first_releases_weights_and_checkpoint_load_whole():
    zoo.load_weights(net := trained(0), OLD / "weights.safetensors")
    assert_close(output(net), FACTS["output"])
    net = trained(0)
    net.optimizer.lr.schedule.decay_steps = 100
    checkpoint.load(OLD / "checkpoint", net, net.optimizer)
    assert_close([float(net(batch())) for _ in range(3)], FACTS["losses"])


def test_a_new_file_that_lacks_a_listed_layer_is_refused(tmp_path):
    trained(0).save_states(tmp_path / "f")
    (net := trained(0)).blocks.append(layer.Linear(3, 3))
    with pytest.raises(DataError, match=r"it has no blocks\.3\.W"):
        net.load_states(tmp_path / "f")


def test_a_program_may_still_save_its_own_tensor_as_auxiliary(tmp_path):
    (net := trained()).save_states(tmp_path / "f", {"offset": net.offset})
    assert_equal(trained(0).load_states(tmp_path / "f")["offset"], tensor.to_numpy(net.offset))


def test_a_misfit_in_a_list_changes_nothing():
    net = trained(0)
    with pytest.raises(ArgumentError, match="has shape"):
        net.set_params({"offset": np.zeros((1, 3)), "blocks.0.b": np.zeros(5)})
    assert_equal(net.offset, [[0.5] * 3])


def test_keys_of_any_kind():
    side = enum.Enum("Side", "left")
    keys = [1, "1", (0, 2), side.left, object()]
    net = holder(parts={key: layer.Linear(2, 2, False) for key in keys})
    assert list(net.get_params()) == [f"parts.{key}.W" for key in (1, "1_", "0_2", "left", 4)]


def test_a_mapping_is_searched_unless_it_reads_from_a_file(tmp_path):
    np.savez(tmp_path / "f.npz", a=np.ones(2))
    with np.load(tmp_path / "f.npz") as closed:
        net = holder(file=closed, parts=UserDict(one=layer.Linear(2, 2, False)))
    assert list(net.get_params()) == ["parts.one.W"]


# Programs that override the methods.


def test_an_override_that_adds_its_lists_by_hand_has_each_tensor_once():
    class ByHand(model.Model):
        def __init__(self):
            self.head, self.blocks = layer.Linear(2, 2, False), [layer.Linear(2, 2, False)]
            self.extra = parameter(1)

        def get_params(self):
            own = {f"first/{name}": each for name, each in self.blocks[0].get_params().items()}
            return super().get_params() | own

    net = ByHand()
    assert list(net.get_params()) == list(net.get_states()) == ["head.W", "extra", "first/W"]
    net.set_states({"first/W": np.ones((2, 2))})
    assert_equal(net.blocks[0].W, np.ones((2, 2)))


def test_what_an_override_leaves_out_is_no_parameter_but_is_saved():
    class Choosy(layer.Layer):
        def __init__(self):
            self.shown, self.hidden = parameter(1), parameter(2)

        def get_params(self):
            return {"shown": self.shown}

    net = holder(parts=[Choosy()])
    assert list(net.get_params()) == ["parts.0.shown"]
    net.set_states({"parts.0.shown": np.zeros(3), "parts.0.hidden": np.zeros(3)})
    assert [each.l1() for each in net.get_states().values()] == [0, 0]


def test_an_override_in_a_list_sets_its_own_tensors():
    class Doubling(Gain):
        def set_params(self, parameters):
            self.s.copy_from(2 * parameters[self.s.name])

    net = holder(parts=[Doubling()])
    net.parts[0](batch())
    net.set_params({"parts.0.s": np.ones((1, 3))})
    assert_equal(net.parts[0].s, [[2] * 3])


def test_a_classic_network_has_its_lists_too():
    class Classic(autograd.Layer):
        def __init__(self):
            self.head, self.blocks = autograd.Linear(2, 2), [autograd.Linear(2, 2, False)]

    net, other = Classic(), Classic()
    assert list(net.get_params()) == ["head", "blocks.0.W"]
    other.set_params(**net.get_params())
    assert_equal(other.blocks[0].W, tensor.to_numpy(net.blocks[0].W))


# Cycles and ties.

LINKS = {
    "attribute": lambda parent: parent,
    "list": lambda parent: [parent],
    "closure": lambda parent: lambda: parent,
    "method": lambda parent: parent.forward,
    "trainer": lambda parent: SimpleNamespace(net=parent),
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("early", [False, True])
def test_a_link_back_hides_no_child_and_gives_it_no_parent(link, listed, early):
    class Child(layer.Layer):
        def __init__(self, up):
            self.w, self.up = parameter(1), up

        def get_params(self):
            return super().get_params()

    class Parent(model.Model):
        def __init__(self):
            self.head = layer.Linear(2, 2, False)
            child = Child(LINKS[link](self) if early else None)
            self.part = [child] if listed else child

    net = Parent()
    child = net.part[0] if listed else net.part
    if not early:
        child.up = LINKS[link](net)
    assert list(net.get_states().values()) == [net.head.W, child.w]
    assert list(child.get_params().values()) == [child.w]
    child.freeze()
    assert (net.head.W.stores_grad, child.w.stores_grad) == (True, False)
    assert len(copy.deepcopy(net).get_params()) == 2


def test_a_trainer_does_not_bring_its_other_models():
    net = holder(dense=layer.Linear(2, 2, False))
    net.trainer = SimpleNamespace(models=[net, layer.Linear(2, 2)])
    assert list(net.get_params()) == ["dense.W"]


def test_tied_weights_load_under_any_of_their_names():
    shared, table = layer.Linear(2, 2, False), layer.Embedding(2, 2)
    table.W = shared.W
    net, weight = {"a": [shared], "b": [shared], "table": table}, np.float32([[1, 2], [3, 4]])
    (first,) = zoo.get_weights(net)
    every = {"a.0.weight": weight.T, "b.0.weight": weight.T, "table.weight": weight}
    for weights in every, *({name: each} for name, each in every.items()):
        shared.W.set_value(0)
        zoo.set_weights(net, weights)
        assert_equal(shared.W, weight)
    with pytest.raises(DataError, match=rf"{first} and b\.0\.weight differ, but are one tensor"):
        zoo.set_weights(net, every | {"b.0.weight": weight})


# Copies, and printing.


@pytest.mark.parametrize("wrap", [lambda inner: inner, opt.DistOpt])
def test_a_deep_copy_trains_by_itself_as_the_first_would(wrap):
    net = trained(0)
    net.optimizer = wrap(net.optimizer)
    net(batch())
    twin, then = copy.deepcopy(net), output(net)
    assert not set(twin.get_states().values()) & set(net.get_states().values())
    losses = [float(net(batch())) for _ in range(3)]
    assert_equal(output(twin), then)
    assert [float(twin(batch())) for _ in range(3)] == losses


def test_a_closure_over_the_model_follows_the_copy():
    class Calling(model.Model):
        def __init__(self, log):
            self.dense = layer.Linear(2, 2)
            self.parts = lambda by_default=self.dense: (self, by_default, log)

    twin = copy.deepcopy(Calling(log := []))
    assert [*map(id, twin.parts())] == [id(twin), id(twin.dense), id(log)]


def test_a_graphed_method_follows_the_copy():
    net = trained(0)
    net.step = model.graph(net.train_one_batch)
    (twin := copy.deepcopy(net)).step(batch())
    assert (net.optimizer.iter, twin.optimizer.iter) == (0, 1)


def test_looking_at_a_model_does_not_keep_it_alive():
    gc.disable()
    try:
        net = trained(1)
        net.set_states(copy.deepcopy(net).get_states())
        assert str(net)
        net = weakref.ref(net)
        assert net() is None
    finally:
        gc.enable()


def test_printing():
    net = holder(body=layer.Sequential(layer.Linear(300, 4), layer.BatchNorm2d(4)))
    net.heads, net.offset = [layer.Linear(2), net.body[0]], parameter(0)
    net.body[1].freeze()
    assert str(net).splitlines() == [
        "Model                    1,215",
        "  offset (1, 3)              3",
        "  body: Sequential       1,212",
        "    0: Linear            1,204",
        "      W (300, 4)         1,200",
        "      b (4,)                 4",
        "    1: BatchNorm2d           8",
        "      scale (4,)             4  frozen",
        "      bias (4,)              4  frozen",
        "      running_mean (4,)         statistic",
        "      running_var (4,)          statistic",
        "  heads.0: Linear               has not run",
        "  heads.1                       same as body.0",
        "1,215 parameters, 1,207 trainable",
    ]
    assert "has not run" in str(Assorted())
