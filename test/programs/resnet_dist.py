"""For mpiexec. It times one random batch, and never makes the ranks' parameters equal."""

import time

import numpy as np
from resnet import ResNet

from singa import autograd, device, opt, tensor

if __name__ == "__main__":
    sgd = opt.DistOpt(opt.SGD(lr=0.1, momentum=0.9, weight_decay=1e-5))
    dev = device.create_cuda_gpu_on(sgd.rank_in_local)
    device.get_default_device().SetRandSeed(sgd.rank_in_global)
    np.random.seed(sgd.rank_in_global)
    model, niters, batch_size = ResNet(20), 12, 4
    tx = tensor.Tensor((batch_size, 3, 16, 16), dev)
    ty = tensor.Tensor((batch_size,), dev, tensor.int32)
    tx.copy_from_numpy(np.random.randn(batch_size, 3, 16, 16).astype(np.float32))
    ty.copy_from_numpy(np.random.randint(0, 20, batch_size, dtype=np.int32))
    autograd.training = True

    dev.Sync()
    start = time.time()
    for _ in range(niters):
        loss = autograd.softmax_cross_entropy(model(tx), ty)
        dev.Sync()
        sgd.backward_and_update(loss)
        if sgd.rank_in_global == 0:
            print("Training loss =", tensor.to_numpy(loss)[0], flush=True)
    dev.Sync()
    if sgd.rank_in_global == 0:
        throughput = sgd.world_size * niters * batch_size / (time.time() - start)
        print(f"Throughput = {throughput} per second", flush=True)

    pairs = autograd.backward(autograd.softmax_cross_entropy(model(tx), ty))
    np.savez(f"rank{sgd.rank_in_global}", *(tensor.to_numpy(p) for p, _ in pairs))
