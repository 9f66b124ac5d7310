"""Parameters of awkward sizes, and steps on them with gradients that are known in advance."""

import numpy as np

from singa import opt
from support.exchange import flat, loss_with, normal, values
from support.ranks import worlds

# Sizes that 2 or 3 divide, that neither does, and one that leaves a third rank no element.
SHAPES = [(24, 20), (7,), (17, 5, 2, 2), (3, 3), (19, 23), (2,), (40,)]
SIZES, THRESHOLD = [int(np.prod(shape)) for shape in SHAPES], 100
TWO_AND_THREE = worlds(2, 3, transports=["shm", "nccl"])
OPTIMIZERS = {
    "sgd": lambda **options: opt.SGD(0.1, 0.9, 0, 0.01, True, **options),
    "rmsprop": lambda **options: opt.RMSProp(0.01, **options),
    "adagrad": lambda **options: opt.AdaGrad(0.1, **options),
    "adam": lambda **options: opt.Adam(0.01, **options),
    "adamw": lambda **options: opt.AdamW(opt.CosineDecay(0.01, 5), **options),
}


def start():
    return normal(SHAPES, 99)


def fresh(rank):
    parameters = [rank.parameter(each) for each in start()]
    parameters[2].data = parameters[2].data.as_channels_last()
    return parameters


def gradients(rank, step):
    return normal(SHAPES, rank, step)


def take_steps(sgd, parameters, steps, given=gradients):
    for step in steps:
        sgd.backward_and_update(loss_with(parameters, given(sgd.global_rank, step)), THRESHOLD)
    return flat(values(parameters))


def with_a_nan(rank, step):
    """In one rank's shard of one gradient, at step 1."""
    given = gradients(rank, step)
    if (rank, step) == (1, 1):
        given[0][0, 0] = np.nan
    return given
