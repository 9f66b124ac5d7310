"""Partial updates on unjoined children, with all parameters averaged before each evaluation."""

import multiprocessing

import numpy as np
from mnist_cnn import reduce_variable, singa, sychronize
from resnet import ResNet

from singa import autograd, device, opt, tensor


def tinted_noise(random, count):
    """Images whose class is their brightest channel, with labels in a column."""
    labels = random.integers(3, size=(count, 1), dtype=np.int32)
    tint = labels[:, :, None, None] == np.arange(3)[:, None, None]
    return random.standard_normal((count, 3, 16, 16), np.float32) + tint, labels


def train_cifar10(sgd, max_epoch, batch_size, gpu_num, gpu_per_node, nccl_id):
    sgd = opt.DistOpt(sgd, nccl_id=nccl_id, gpu_num=gpu_num, gpu_per_node=gpu_per_node)
    dev = device.create_cuda_gpu_on(sgd.rank_in_local)
    model, random = ResNet(num_classes=3), np.random.default_rng(sgd.rank_in_global)
    tx = tensor.Tensor((batch_size, 3, 16, 16), dev, tensor.float32)
    ty = tensor.Tensor((batch_size,), dev, tensor.int32)
    reducer = tensor.Tensor((1,), dev, tensor.float32)

    autograd.training = True
    tx.copy_from_numpy(tinted_noise(random, batch_size)[0])
    param = []
    for p, _ in autograd.backward(autograd.softmax_cross_entropy(model(tx), ty)):
        sychronize(p, sgd)
        param.append(p)

    for _ in range(max_epoch):
        autograd.training = True
        train_loss = np.zeros(1, np.float32)
        for _ in range(6):
            x, y = tinted_noise(random, batch_size)
            tx.copy_from_numpy(x)
            ty.copy_from_numpy(y)
            loss = autograd.softmax_cross_entropy(model(tx), ty)
            train_loss += tensor.to_numpy(loss)[0]
            sgd.backward_and_partial_update(loss, threshold=500)
        train_loss = reduce_variable(train_loss, sgd, reducer)
        for p in param:
            sychronize(p, sgd)

        autograd.training = False
        x, y = tinted_noise(random, batch_size)
        tx.copy_from_numpy(x)
        hits = (tensor.to_numpy(model(tx)).argmax(1) == y[:, 0]).sum(keepdims=True)
        accuracy = reduce_variable(hits, sgd, reducer)[0] / (batch_size * sgd.world_size)
        if sgd.rank_in_global == 0:
            print(f"Training loss = {train_loss[0]:f}", flush=True)
            print(f"Evaluation accuracy = {accuracy:f}", flush=True)
    np.savez(f"rank{sgd.rank_in_global}", *map(tensor.to_numpy, param))


if __name__ == "__main__":
    nccl_id = singa.NcclIdHolder()
    sgd = opt.SGD(lr=0.05, momentum=0.9, weight_decay=1e-5)
    for gpu_num in range(3):
        arguments = sgd, 3, 16, gpu_num, 3, nccl_id
        multiprocessing.Process(target=train_cifar10, args=arguments).start()
