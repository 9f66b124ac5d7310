"""For mpiexec. `update` does the exchange."""

from mnist_cnn import *


def step(sgd, loss):
    for p, g in autograd.backward(loss):
        sgd.update(p, g)


if __name__ == "__main__":
    train_mnist_cnn(opt.SGD(lr=0.04, momentum=0.9, weight_decay=1e-5), step)
