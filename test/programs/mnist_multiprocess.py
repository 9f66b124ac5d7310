"""Starts its own ranks, and does not join them. The optimizer does the whole step."""

import multiprocessing

from mnist_cnn import *


def step(sgd, loss):
    sgd.backward_and_update(loss, threshold=1000)


if __name__ == "__main__":
    nccl_id = singa.NcclIdHolder()
    sgd = opt.SGD(lr=0.04, momentum=0.9, weight_decay=1e-5)
    for gpu_num in range(2):
        arguments = sgd, step, gpu_num, 2, nccl_id
        multiprocessing.Process(target=train_mnist_cnn, args=arguments).start()
