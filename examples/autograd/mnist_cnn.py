"""Train a small convolutional network on MNIST, in one process."""

import argparse

from cli import Parser, brief_errors, flags
from ranks import Optimizer, Rank, make_sgd
from training import batches_of, fit

from singa import autograd, datasets, layer
from singa.tensor import Tensor


class CNN(layer.Layer):
    def __init__(self, num_classes: int = 10) -> None:
        self.conv1 = layer.Conv2d(1, 20, 5)
        self.conv2 = layer.Conv2d(20, 50, 5)
        self.pooling = layer.MaxPool2d(2, 2)
        self.linear1 = layer.Linear(4 * 4 * 50, 500)
        self.linear2 = layer.Linear(500, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        y = self.pooling(autograd.relu(self.conv1(x)))
        y = self.pooling(autograd.relu(self.conv2(y)))
        y = autograd.relu(self.linear1(autograd.flatten(y)))
        logits: Tensor = self.linear2(y)
        return logits


def mnist_flags(description: str | None, lr: float) -> Parser:
    parser = flags(description, lr, batch_size=64)
    parser.add_epochs(10, default_data="the download in /tmp, or else a packaged sample")
    parser.add_checkpoint()
    parser.add_no_graph()
    return parser


@brief_errors()
def train_mnist_cnn(sgd: Optimizer, args: argparse.Namespace) -> None:
    rank = Rank(sgd, args)
    mnist = datasets.load_mnist(args.data)
    size = f"{len(mnist.train_labels)} training and {len(mnist.test_labels)} test images"
    rank.announce(
        f"the packaged MNIST sample, {size} (accuracy will be lower than after download_mnist.py)"
        if mnist.is_sample
        else f"{mnist.folder}, {size}"
    )
    fit(CNN(), rank, *batches_of(mnist, rank))


if __name__ == "__main__":
    args = mnist_flags(__doc__, lr=0.005).parse_args()
    train_mnist_cnn(make_sgd(args), args)
