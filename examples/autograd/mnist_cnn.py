"""Train a small convolutional network on MNIST, in one process."""

import argparse

from training import Optimizer, Rank, Split, brief_errors, fit, flags

from singa import autograd, datasets, opt
from singa.tensor import Tensor


class CNN:
    def __init__(self) -> None:
        self.conv1 = autograd.Conv2d(1, 20, 5)
        self.conv2 = autograd.Conv2d(20, 50, 5)
        self.pooling = autograd.MaxPool2d(2, 2)
        self.linear1 = autograd.Linear(4 * 4 * 50, 500)
        self.linear2 = autograd.Linear(500, 10)

    def forward(self, x: Tensor) -> Tensor:
        y = self.pooling(autograd.relu(self.conv1(x)))
        y = self.pooling(autograd.relu(self.conv2(y)))
        y = autograd.relu(self.linear1(autograd.flatten(y)))
        logits: Tensor = self.linear2(y)
        return logits


def make_sgd(args: argparse.Namespace) -> opt.SGD:
    return opt.SGD(args.lr, momentum=0.9, weight_decay=1e-5)


@brief_errors()
def train_mnist_cnn(sgd: Optimizer, args: argparse.Namespace) -> None:
    rank = Rank(sgd, args)
    mnist = datasets.load_mnist(args.data)
    train = Split(mnist.train_images, mnist.train_labels)
    test = Split(mnist.test_images, mnist.test_labels)
    size = f"{len(train.labels)} training and {len(test.labels)} test images"
    rank.announce(
        f"the packaged MNIST sample, {size} (accuracy will be lower than after download_mnist.py)"
        if mnist.is_sample
        else f"{mnist.folder}, {size}"
    )
    fit(CNN().forward, rank, train, test, args)


if __name__ == "__main__":
    args = flags(__doc__, lr=0.005).parse_args()
    train_mnist_cnn(make_sgd(args), args)
