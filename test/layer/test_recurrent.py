import gc
import pickle
import weakref

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, gradients, normal, parameter
from support.devices import require_module

from singa import autograd, tensor
from singa.autograd.recurrent import _RNN
from singa.compat import rnn_calls
from singa.errors import ArgumentError, GraphError
from singa.layer.recurrent import LSTM, RNN, CudnnRNN

STEPS, BATCH, FEATURES, HIDDEN = 4, 3, 2, 5
MODES = ["relu", "tanh", "lstm", "gru"]
LENGTHS = [2, 4, 1]


@pytest.fixture
def torch():
    return require_module("torch")


def reference(torch, mode, flat, x, hx, cx, lengths=None, **settings):
    """PyTorch's (y, hy, cy) for time-major x, and its leaves (x, hx, cx, flat)."""
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(mode, torch.nn.RNN)
    if kind is torch.nn.RNN:
        settings["nonlinearity"] = mode
    module = kind(FEATURES, HIDDEN, **settings)
    leaves = x, hx, cx, flat = [
        torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, hx, cx, flat)
    ]
    named = sorted(module.named_parameters(), key=lambda pair: pair[0].startswith("bias"))
    pieces = flat[: sum(p.numel() for _, p in named)].split([p.numel() for _, p in named])
    weights = {name: piece.view(p.shape) for (name, p), piece in zip(named, pieces, strict=True)}
    if lengths:
        x = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, state = torch.func.functional_call(module, weights, (x, (hx, cx) if mode == "lstm" else hx))
    if lengths:
        y, _ = torch.nn.utils.rnn.pad_packed_sequence(y, total_length=STEPS)
    return (y, *state) if mode == "lstm" else (y, state, cx), leaves


def reference_gradients(torch, ys, dys, leaves):
    total = sum((y * torch.tensor(dy)).sum() for y, dy in zip(ys, dys, strict=True))
    return [each.numpy() for each in torch.autograd.grad(total, leaves, materialize_grads=True)]


def inputs(states):
    return [
        normal(STEPS, BATCH, FEATURES),
        *(normal(states, BATCH, HIDDEN, seed=s) for s in (1, 2)),
    ]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("settings", "batch_first", "lengths", "return_sequences"),
    [
        ({}, False, None, True),
        ({"num_layers": 2, "bias": False}, True, None, False),
        ({"num_layers": 2, "bidirectional": True}, True, LENGTHS, True),
    ],
    ids=["plain", "last-step", "masked-bidirectional"],
)
def test_the_stack_agrees_with_pytorch(
    torch, dev, mode, settings, batch_first, lengths, return_sequences
):
    def laid_out(sequences):
        return sequences.swapaxes(0, 1) if batch_first else sequences

    x, hx, cx = inputs(settings.get("num_layers", 1) * (1 + settings.get("bidirectional", 0)))
    rnn = CudnnRNN(
        HIDDEN,
        rnn_mode=mode,
        batch_first=batch_first,
        use_mask=bool(lengths),
        return_sequences=return_sequences,
        **settings,
    )
    leaves = [parameter(each, dev) for each in (laid_out(x), hx, cx)]
    y = rnn(*leaves, seq_lengths=lengths and tensor.from_numpy(np.array(lengths)))
    flat = tensor.to_numpy(rnn.W)
    (expected, _, _), theirs = reference(torch, mode, flat, x, hx, cx, lengths, **settings)
    expected = laid_out(expected) if return_sequences else expected[-1]
    assert_close(y, expected.detach().numpy())
    dy = normal(*y.shape)
    dx, *others = reference_gradients(torch, [expected], [dy], theirs)
    found = gradients(y, dy, *leaves, rnn.W)
    for name, ours, due in zip("xhcw", found, [laid_out(dx), *others], strict=True):
        assert_close(ours, due, name)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("suffix", ["", "Ex"])
def test_the_low_level_calls_agree_with_pytorch(torch, dev, mode, suffix):
    def raw(array):
        return tensor.from_numpy(array, dev).data

    def call(name, *arguments):
        lengths = [raw(np.array(LENGTHS))] if suffix else []
        return getattr(rnn_calls, f"GpuRNN{name}{suffix}")(*arguments, *lengths, handle)

    arrays = inputs(4)
    x, hx, cx = map(raw, arrays)
    handle = rnn_calls.CudnnRNNHandle(x, HIDDEN, MODES.index(mode), num_layers=2, bidirectional=1)
    flat = normal(handle.weights_size) / 3
    w, settings = raw(flat), {"num_layers": 2, "bidirectional": True}
    expected, leaves = reference(torch, mode, flat, *arrays, suffix and LENGTHS, **settings)
    for name in "ForwardTraining", "ForwardInference":
        results = call(name, x, hx, cx, w)
        for ours, due in zip(results, expected, strict=True):
            assert_close(ours.to_array(), due.detach().numpy(), name)
    dys = [normal(*each.dims, seed=5 + i) for i, each in enumerate(results)]
    found = call("Backwardx", results[0], *map(raw, dys), w, hx, cx)
    found += (call("BackwardW", x, hx, results[0]),)
    for ours, due in zip(found, reference_gradients(torch, expected, dys, leaves), strict=True):
        assert_close(ours.to_array(), due)


def test_backward_without_a_forward_uses_the_handles_input_and_ignores_surplus_states():
    x, hx, cx = (tensor.from_numpy(each).data for each in inputs(4))
    handle = rnn_calls.CudnnRNNHandle(x, HIDDEN, 2)
    w, dy = (
        tensor.from_numpy(each).data
        for each in (normal(handle.weights_size), normal(STEPS, BATCH, HIDDEN))
    )
    with pytest.raises(GraphError, match="call GpuRNNBackwardx"):
        rnn_calls.GpuRNNBackwardW(x, hx, dy, handle)
    early = rnn_calls.GpuRNNBackwardx(dy, dy, hx, cx, w, hx, cx, handle)
    y, hy, _ = rnn_calls.GpuRNNForwardTraining(x, hx, cx, w, handle)
    late = rnn_calls.GpuRNNBackwardx(y, dy, hx, cx, w, hx, cx, handle)
    assert [each.dims for each in (hy, *early)] == [hx.dims, x.dims, hx.dims, cx.dims]
    for first, second in zip(early, late, strict=True):
        assert_equal(first.to_array(), second.to_array())


def test_padding_reaches_neither_outputs_nor_gradients(dev):
    rnn = CudnnRNN(HIDDEN, bidirectional=True, use_mask=True)
    lengths, results = tensor.from_numpy(np.array([2, 4, 0]), dev), []
    for padding in 0, np.nan:
        x = normal(BATCH, STEPS, FEATURES)
        x[0, 2:] = x[2] = padding
        y = rnn(tensor.from_numpy(x, dev), seq_lengths=lengths)
        results.append([tensor.to_numpy(y), *gradients(y, normal(*y.shape), rnn.W)])
    for clean, dirty in zip(*results, strict=True):
        assert_equal(dirty, clean)
    assert not results[1][0][2].any()


def test_dropout_acts_between_layers_and_only_in_training(dev):
    """With these weights each layer is the identity, so the output is the mask."""
    rnn = CudnnRNN(8, num_layers=2, dropout=0.25, rnn_mode="relu")
    x = parameter(np.ones((16, 8, 8)), dev)
    rnn(x)
    layers = np.tile(np.append(np.eye(8), np.zeros(64)), 2)
    rnn.W.copy_from_numpy(np.append(layers, np.zeros(32)))
    dev.SetRandSeed(0)
    y = rnn(x)
    mask = tensor.to_numpy(y)
    assert_close(np.unique(mask), [0, 4 / 3])
    assert 0.2 < np.mean(mask == 0) < 0.3
    assert_close(gradients(y, np.ones(y.shape), x)[0], mask)
    assert (tensor.to_numpy(rnn(x)) != mask).any()
    autograd.training = False
    assert_equal(rnn(x), np.ones(x.shape))


def test_the_stack_is_one_operator_and_takes_any_batch_and_length(dev):
    rnn = CudnnRNN(HIDDEN, rnn_mode="gru")
    for batch, steps in (3, 4), (1, 1):
        y = rnn(tensor.from_numpy(normal(batch, steps, FEATURES), dev))
        shapes = [each.shape() for each in y.creator.backward(y.data)]
        state = 1, batch, HIDDEN
        assert shapes == [(batch, steps, FEATURES), state, state, rnn.W.shape]
    assert rnn.W.shape == (3 * HIDDEN * (FEATURES + HIDDEN + 2),)
    assert 0.9 < np.abs(tensor.to_numpy(rnn.W)).max() * np.sqrt(HIDDEN) <= 1


def test_float16_is_stored_as_such_and_computed_in_float32(dev):
    rnn, x = CudnnRNN(HIDDEN), tensor.from_numpy(normal(BATCH, STEPS, FEATURES).astype("e"), dev)
    half = rnn(x)
    assert [each.dtype for each in half.creator.backward(half.data)] == [tensor.float16] * 4
    assert_equal(half, tensor.to_numpy(rnn(x.as_type(tensor.float32))).astype("e"))


def test_releasing_frees_the_steps_without_a_collection():
    operator = CudnnRNN(HIDDEN)(tensor.ones((BATCH, STEPS, FEATURES))).creator
    gc.disable()
    try:
        run = weakref.ref(operator.saved[0])
        operator.release()
        assert run() is None
    finally:
        gc.enable()


def test_a_stack_pickles():
    rnn, x = CudnnRNN(HIDDEN), tensor.ones((BATCH, STEPS, FEATURES))
    expected = tensor.to_numpy(rnn(x))
    assert_equal(pickle.loads(pickle.dumps(rnn))(x), expected)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"x": np.zeros((3, 4, 7))}, "input has 7 features but the weights are for 2"),
        ({"x": np.zeros((3, 2))}, r"must have 3 axes, not shape \(3, 2\)"),
        ({"x": np.zeros((3, 4, 2), int)}, "all float32 or all float16, not int32"),
        ({"hx": np.zeros((3, 5))}, r"hx must have shape \(1, 3, 5\).* not \(3, 5\)"),
        ({"seq_lengths": np.array([1, 5, 2])}, r"3 whole numbers from 0 to 4, not \[1 5 2\]"),
        ({"seq_lengths": np.array([1, 2])}, "3 whole numbers"),
        ({"seq_lengths": None}, "use_mask needs seq_lengths"),
    ],
)
def test_a_bad_input_is_named_and_the_next_call_works(change, complaint):
    def call(arrays):
        return rnn(**{k: v if v is None else tensor.from_numpy(v) for k, v in arrays.items()})

    rnn = CudnnRNN(HIDDEN, use_mask=True)
    good = {"x": normal(BATCH, STEPS, FEATURES), "seq_lengths": np.array(LENGTHS)}
    expected = tensor.to_numpy(call(good))
    with pytest.raises(ArgumentError, match=complaint):
        call(good | change)
    assert_equal(call(good), expected)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: CudnnRNN(4, rnn_mode="LSTM"), "rnn_mode must be one of .* not 'LSTM'"),
        (lambda: CudnnRNN(4, dropout=1), "dropout must be from 0 to below 1"),
        (lambda: CudnnRNN(0), "hidden_size must be an integer of at least 1"),
        (lambda: RNN(2, 3, nonlinearity="elu"), "'tanh' or 'relu', not 'elu'"),
        (lambda: RNN(2, 3)([], tensor.ones((1, 3))), "list of one or more Tensors"),
        (lambda: RNN(2, 3)([tensor.ones((1, 4))], None), r"step 0 must have shape \(1, 2\)"),
        (lambda: LSTM(2, 3)([tensor.ones((1, 2))], tensor.ones((2, 3))), r"pair \(h0, c0\)"),
        (lambda: rnn_calls.CudnnRNNHandle(tensor.ones((1, 1, 1)), 2), "takes raw tensors"),
        (lambda: rnn_calls.CudnnRNNHandle(tensor.ones((1, 1, 1)).data, 2, 4), "mode must be 0"),
        (lambda: _RNN(None), "expected a CudnnRNNHandle"),
    ],
)
def test_bad_settings_are_named(build, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        build()


@pytest.mark.parametrize("mode", ["relu", "tanh", "lstm"])
def test_the_list_layers_agree_with_pytorch(torch, dev, mode):
    x, hx, cx = inputs(1)
    rnn = LSTM(FEATURES, HIDDEN) if mode == "lstm" else RNN(FEATURES, HIDDEN, nonlinearity=mode)
    for seed, each in enumerate(rnn.params):
        each.copy_from_numpy(normal(*each.shape, seed=seed) / 2)
    xs, h0, c0 = [parameter(step, dev) for step in x], parameter(hx[0], dev), parameter(cx[0], dev)
    if mode == "lstm":
        ys, h, c = rnn(xs, (h0, c0))
        ordered = [getattr(rnn, f"{kind}_{g}") for kind in ("Wx", "Wh", "Bx", "Bh") for g in "ifgo"]
    else:
        (ys, h), c, ordered = rnn(xs, h0), c0, rnn.params
    flat = np.concatenate([tensor.to_numpy(each).T.ravel() for each in ordered])
    second_bias = np.zeros(0 if mode == "lstm" else HIDDEN)
    expected, leaves = reference(torch, mode, np.append(flat, second_bias), x, hx, cx)
    assert h is ys[-1]
    assert_close(np.stack([tensor.to_numpy(y) for y in ys]), expected[0].detach().numpy())
    assert_close(c, expected[2][0].detach().numpy())
    dh = normal(BATCH, HIDDEN)
    dx, dhx, _, dflat = reference_gradients(torch, [expected[1]], [dh], leaves)
    dx0, dh0, *dparameters = gradients(h, dh, xs[0], h0, *ordered)
    assert_close(dx0, dx[0])
    assert_close(dh0, dhx[0])
    assert_close(np.concatenate([each.T.ravel() for each in dparameters]), dflat[: flat.size])


def test_the_lstm_has_the_names_of_both_eras():
    lstm = LSTM(FEATURES, HIDDEN)
    assert [*map(id, lstm.params)] == [*map(id, lstm.Wx + lstm.Wh + lstm.Bx + lstm.Bh)]
    assert [each.name for each in lstm.Wx] == ["Wx_i", "Wx_f", "Wx_o", "Wx_g"]
    assert list(lstm.get_params()) == [each.name for each in lstm.params]
    x, h = tensor.ones((BATCH, FEATURES)), tensor.ones((BATCH, HIDDEN))
    ys, _, c = lstm([x], (h, tensor.ones((BATCH, 1))))
    classic = lstm.step_forward(x, h, h, lstm.Wx, lstm.Wh, lstm.Bx, lstm.Bh)
    assert_equal(classic[0], tensor.to_numpy(ys[0]))
    assert_equal(classic[1], tensor.to_numpy(c))


def test_the_list_layers_say_what_they_ignore():
    with pytest.warns(UserWarning, match="LSTM ignores num_layers.*CudnnRNN honours"):
        LSTM(2, 3, num_layers=2)
