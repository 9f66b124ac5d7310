"""Prints, for each mode, how many bytes the first host's network interface has sent."""

import json
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose
from support.exchange import loss_with, normal, selected

from singa import autograd, dist, opt, tensor

SIZE, STEPS = 500_000, 3
MODES = {
    "dense": lambda sgd, loss: sgd.backward_and_update(loss),
    "half": lambda sgd, loss: sgd.backward_and_update_half(loss),
    "top": lambda sgd, loss: sgd.backward_and_sparse_update(
        loss, spars=0.01, topK=True, corr=False
    ),
}


def bytes_on_the_link():
    sgd.all_reduce(tensor.ones((1,)))  # All that was sent before has now arrived.
    sgd.wait()
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


autograd.training = True
sgd, report = opt.DistOpt(opt.SGD(1.0)), {}
gradients = np.array([normal([SIZE], rank)[0] for rank in range(sgd.world_size)])
for mode, step in MODES.items():
    p, before = tensor.Tensor((SIZE,), stores_grad=True), bytes_on_the_link()
    for _ in range(STEPS):
        step(sgd, loss_with([p], [gradients[sgd.global_rank]]))
    report[mode] = bytes_on_the_link() - before
    sent = [selected(each, 0.01, True) for each in gradients] if mode == "top" else gradients
    tolerance = STEPS * 2**-8 if mode == "half" else 1e-5
    assert_allclose(tensor.to_numpy(p), -STEPS * np.mean(sent, 0), rtol=0, atol=tolerance)

sgd = opt.DistOpt(opt.SGD(1.0), strategy=dist.DiLoCo(STEPS + 1, delay=0, per_host=True))
p = tensor.Tensor((SIZE,), stores_grad=True)
for part, steps in ("between rounds", STEPS), ("round", 1):
    before = bytes_on_the_link()
    for _ in range(steps):
        sgd(loss_with([p], [gradients[sgd.global_rank]]))
    report[part] = bytes_on_the_link() - before
    if steps == STEPS:
        here = np.split(gradients, 2)[sgd.global_rank // dist.local_world_size()]
        assert_allclose(tensor.to_numpy(p), -STEPS * here.mean(0), rtol=0, atol=1e-5)

assert sgd.local_rank == sgd.global_rank % (sgd.world_size // 2)
if sgd.global_rank == 0:
    print("report", json.dumps(report | {"payload": 4 * SIZE * STEPS}))
