"""The operators that only imported models use, through the real CuPy."""

import pytest
from support.arrays import normal, parameter

from singa import autograd
from singa.sonnx import operators

CALLS = {
    "log_softmax": lambda x: operators.LogSoftmax()(x),
    "reduce_max": lambda x: operators.ReduceMax((0,))(x),
    "reduce_l2": lambda x: operators.ReduceL2((1,))(x),
    "cumsum": lambda x: operators.CumSum(1, exclusive=True, reverse=True)(x),
    "trilu": lambda x: operators.Trilu(1, upper=True)(x),
    "fmod": lambda x: operators.Mod(fmod=True)(x, x),
    "mod": lambda x: operators.Mod(fmod=False)(x, x),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_operator_and_its_gradient_never_wait(driver, gpu, name):
    def step():
        with autograd.record():
            return autograd.gradients(autograd.reduce_sum(CALLS[name](x)[0], keepdims=0))

    x = parameter(normal(3, 4), gpu)
    step()
    waits = driver.waits
    assert step()[x].shape == x.shape
    assert driver.waits == waits
