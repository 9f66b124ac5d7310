"""For mpiexec. The program sums the gradients."""

from mnist_cnn import *


def step(sgd, loss):
    pairs = []
    for p, g in autograd.backward(loss):
        sgd.all_reduce(g.data)
        pairs.append((p, g))
    sgd.wait()
    for p, g in pairs:
        sgd.update(p, g)


if __name__ == "__main__":
    train_mnist_cnn(opt.SGD(lr=0.04, momentum=0.9, weight_decay=1e-5), step)
