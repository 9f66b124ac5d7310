"""`update` sums a gradient unless the program has, whatever else the program sums."""

import numpy as np
import pytest
from support.exchange import flat, loss_with, values
from support.ranks import worlds

from singa import autograd, tensor


def logs_a_number(sgd, pairs):
    sgd.all_reduce(pairs[0][1][:1].clone())
    return pairs


def logs_and_scales(sgd, pairs):
    sgd.all_reduce(pairs[0][1][:1].clone())
    return [(p, g * 1.0) for p, g in pairs]


def logs_copies_of_the_gradients(sgd, pairs):
    sgd.fused_all_reduce([g.clone() for _, g in pairs])
    return pairs


def logs_between_updates(sgd, pairs):
    for p, g in pairs:
        sgd.all_reduce(g.clone())
        yield p, g


def sums_only_one(sgd, pairs):
    sgd.all_reduce(pairs[1][1])
    return [(p, g * 1.0) for p, g in pairs]


def sums_copies(sgd, pairs):
    copies = [(p, g.clone()) for p, g in pairs]
    sgd.fused_all_reduce([g for _, g in copies])
    return copies


def sums_one_buffer(sgd, pairs):
    sgd.all_reduce(buffer := tensor.concatenate([g for _, g in pairs], 0))
    return [(pairs[0][0], buffer[:2]), (pairs[1][0], buffer[2:])]


def sums_one_buffer_and_copies_back(sgd, pairs):
    for (_, g), (_, total) in zip(pairs, sums_one_buffer(sgd, pairs), strict=True):
        g.copy_from(total)
    return pairs


def sums_before_another_pass(sgd, pairs):
    sgd.fused_all_reduce([g for _, g in pairs])
    list(autograd.backward(loss_with([pairs[0][0]], [np.float32([100, 100])])))
    return pairs


LOOPS = [
    logs_a_number,
    logs_and_scales,
    logs_copies_of_the_gradients,
    logs_between_updates,
    sums_only_one,
    sums_copies,
    sums_one_buffer,
    sums_one_buffer_and_copies_back,
    sums_before_another_pass,
]


@worlds(2, transports=["shm", "nccl"])
@pytest.mark.parametrize("loop", LOOPS)
def test_each_gradient_is_summed_once(ranks, loop):
    def train(rank):
        sgd, results = rank.optimizer(), []
        for own in 2 + 4 * rank.index, 4:  # Gradients that are equal on all ranks are no sums.
            parameters = [rank.parameter([0.0, 0.0]) for _ in range(2)]
            for _ in range(2):
                loss = loss_with(parameters, np.float32([[1, 2], [3, 4]]) * own)
                for p, g in loop(sgd, list(autograd.backward(loss))):
                    sgd.update(p, g)
            results.append(flat(values(parameters)).tolist())
        return results

    assert ranks(train) == [[[-8, -16, -24, -32]] * 2] * 2
