import numpy as np
import pytest
from support.arrays import assert_equal, normal

from singa import singa_wrap, tensor, utils
from singa.errors import ArgumentError


@pytest.mark.parametrize(
    ("progress", "bar"),
    [(0.25, "[.....               ] 25.0%"), (3, "[....................] 100.0%")],
)
def test_the_bar_moves_back_over_itself(capsys, progress, bar):
    utils.update_progress(progress, "loss")
    assert capsys.readouterr().out == f"{bar} loss" + "\b" * (len(bar) + 5)


def test_force_unicode():
    assert utils.force_unicode("é".encode()) == utils.force_unicode("é") == "é"


@pytest.mark.parametrize(
    ("mode", "output", "even", "odd"),
    [
        ("SAME_UPPER", [7, 4, 2], [1, 1, 0, 0, 0, 0], [0, 1, 0, 1, 0, 0]),
        ("SAME_LOWER", [7, 4, 2], [1, 1, 0, 0, 0, 0], [1, 0, 1, 0, 0, 0]),
        ("VALID", [4, 3, 2], [0] * 6, [0] * 6),
    ],
)
def test_output_and_padding(mode, output, even, odd):
    geometry = (7, 8, 6), (4, 3, 1), (1, 2, 3)
    assert utils.get_output_shape(mode, *geometry) == output
    assert utils.get_padding_shape(mode, *geometry) == (even, odd)


@pytest.mark.parametrize(("is_pool", "mode"), [(False, "constant"), (True, "edge")])
def test_odd_padding_is_added_and_cut_off(dev, is_pool, mode):
    x = normal(2, 3, 4, 5)
    padded = utils.handle_odd_pad_fwd(tensor.from_numpy(x, dev).data, (1, 0, 0, 2), is_pool)
    assert_equal(padded.to_array(), np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)], mode))
    assert_equal(utils.handle_odd_pad_bwd(padded, (1, 0, 0, 2)).to_array(), x)


def test_handles_are_checked_and_renewed():
    small, large = tensor.Tensor((1, 4, 5, 5)).data, tensor.Tensor((3, 4, 9, 9)).data
    conv = singa_wrap.ConvHandle(small, (3, 5), (2, 1), (1, 2), 4, 6, False, 2)
    assert utils.same_pad_shape_check(conv, "SAME_UPPER", small) == [1, 1, 2, 2]
    with pytest.raises(ArgumentError, match=r"by \(0, 0\), but the handle by \(1, 2\)"):
        utils.same_pad_shape_check(conv, "VALID", small)
    conv = utils.re_new_handle(conv, large)
    assert (conv.batchsize, conv.kernel_w, conv.num_filters, conv.group) == (3, 5, 6, 2)
    pool = singa_wrap.PoolingHandle(small, (3, 3), (2, 1), (0, 0), False)
    pool = utils.re_new_handle(pool, large, is_pool=True)
    assert (pool.pooled_height, pool.pooled_width, pool.is_max_pooling) == (4, 7, False)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: utils.get_output_shape("SAME", [4], [1], [1]), "or VALID, not 'SAME'"),
        (lambda: utils.get_output_shape("VALID", [4], [1], [0]), "positive kernel and stride"),
        (lambda: utils.handle_odd_pad_fwd(tensor.ones((2,)).data, [0] * 4), "with 4 axes"),
        (lambda: utils.handle_odd_pad_bwd(tensor.ones([1] * 4).data, [0]), "top, bottom, left"),
    ],
)
def test_bad_arguments_are_named(call, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        call()
