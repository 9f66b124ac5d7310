"""The MNIST step as a classic SINGA script writes it."""

from collections.abc import Callable

import mnist_work as work

from singa import autograd, device, opt, tensor


def build_step(device_name: str, mode: str) -> Callable[[], float]:
    dev = device.create_cuda_gpu() if device_name == "cuda" else device.create_cpu_device()
    conv1, conv2 = autograd.Conv2d(1, 20, 5), autograd.Conv2d(20, 50, 5)
    linear1, linear2 = autograd.Linear(800, 500), autograd.Linear(500, 10)
    pool = autograd.MaxPool2d(2, 2)
    for layer, weight in zip((conv1, conv2, linear1, linear2), work.WEIGHTS, strict=True):
        layer.W.copy_from_numpy(weight.T if weight.ndim == 2 else weight)
    sgd = opt.SGD(work.LR, work.MOMENTUM, weight_decay=work.WEIGHT_DECAY)
    x = tensor.Tensor(work.IMAGES.shape, dev)
    y = tensor.Tensor(work.LABELS.shape, dev, tensor.int32)
    labels = work.LABELS.astype("int32")
    autograd.training = True

    def step() -> float:
        x.copy_from_numpy(work.IMAGES)
        y.copy_from_numpy(labels)
        features = pool(autograd.relu(conv2(pool(autograd.relu(conv1(x))))))
        logits = linear2(autograd.relu(linear1(autograd.flatten(features))))
        loss = autograd.softmax_cross_entropy(logits, y)
        sgd.backward_and_update(loss)
        tensor.to_numpy(logits)
        return float(tensor.to_numpy(loss)[0])

    return step
