"""What the MNIST programs share. Like all scripts here, it is as loose as SINGA's users' are."""

import numpy as np

from singa import autograd, datasets, device, opt, tensor
from singa import singa_wrap as singa

__all__ = ["autograd", "opt", "singa", "train_mnist_cnn"]


class CNN:
    def __init__(self):
        self.conv1 = autograd.Conv2d(1, 4, 5, padding=0)
        self.conv2 = autograd.Conv2d(4, 8, 5, padding=0)
        self.linear1 = autograd.Linear(4 * 4 * 8, 32)
        self.linear2 = autograd.Linear(32, 10)
        self.pooling1 = autograd.MaxPool2d(2, 2, padding=0)
        self.pooling2 = autograd.MaxPool2d(2, 2, padding=0)

    def forward(self, x):
        y = self.pooling1(autograd.relu(self.conv1(x)))
        y = self.pooling2(autograd.relu(self.conv2(y)))
        return self.linear2(autograd.relu(self.linear1(autograd.flatten(y))))


def reduce_variable(variable, dist_opt, reducer):
    reducer.copy_from_numpy(variable)
    dist_opt.all_reduce(reducer.data)
    dist_opt.wait()
    return tensor.to_numpy(reducer)


def sychronize(parameter, dist_opt):
    dist_opt.all_reduce(parameter.data)
    parameter /= dist_opt.world_size


def train_mnist_cnn(sgd, step, gpu_num=None, gpu_per_node=None, nccl_id=None):
    batch_size = 16
    mnist = datasets.load_mnist(datasets.mnist.SAMPLE_FOLDER)
    sgd = opt.DistOpt(sgd, nccl_id=nccl_id, gpu_num=gpu_num, gpu_per_node=gpu_per_node)
    dev = device.create_cuda_gpu_on(sgd.rank_in_local)
    share = slice(sgd.rank_in_global * 80, (sgd.rank_in_global + 1) * 80)
    images, one_hot = mnist.train_images[share], np.eye(10, dtype="f")[mnist.train_labels[share]]
    device.get_default_device().SetRandSeed(sgd.rank_in_global)  # For the warm-up to even out.
    model = CNN()
    tx = tensor.Tensor((batch_size, 1, 28, 28), dev, tensor.float32)
    ty = tensor.Tensor((batch_size, 10), dev, tensor.int32)

    autograd.training = True
    tx.copy_from_numpy(np.random.randn(batch_size, 1, 28, 28).astype(np.float32))
    ty.copy_from_numpy(np.zeros((batch_size, 10), np.int32))
    parameters = []
    for p, _ in autograd.backward(autograd.softmax_cross_entropy(model.forward(tx), ty)):
        sychronize(p, sgd)
        parameters.append(p)

    for epoch in range(8):
        train_loss = np.zeros(1, np.float32)
        for start in range(0, len(images), batch_size):
            tx.copy_from_numpy(images[start : start + batch_size])
            ty.copy_from_numpy(one_hot[start : start + batch_size])
            loss = autograd.softmax_cross_entropy(model.forward(tx), ty)
            train_loss += tensor.to_numpy(loss)[0]
            step(sgd, loss)
        train_loss = reduce_variable(train_loss, sgd, tensor.Tensor((1,), dev, tensor.float32))
        if sgd.rank_in_global == 0:
            print(f"Epoch {epoch}: Training loss = {train_loss[0]:f}", flush=True)
    np.savez(f"rank{sgd.rank_in_global}", *map(tensor.to_numpy, parameters))
