"""The networks, and the `Model` that trains any of them."""

from collections.abc import Callable

import autograd_examples  # noqa: F401
from mnist_cnn import CNN
from ranks import Optimizer
from resnet import resnet50
from xceptionnet import Xception

from singa import autograd, layer, model, opt
from singa.layer import Sequential
from singa.tensor import Tensor


def mlp(num_classes: int) -> layer.Layer:
    return Sequential(layer.Flatten(), layer.Linear(100), layer.ReLU(), layer.Linear(num_classes))


def alexnet(num_classes: int) -> layer.Layer:
    def conv(outputs: int, kernel: int, stride: int = 1) -> layer.Layer:
        padding = min(kernel // 2, 2)
        return layer.Conv2d(outputs, kernel, stride=stride, padding=padding, activation="RELU")

    return Sequential(
        conv(64, 11, stride=4), layer.MaxPool2d(2),
        conv(192, 5), layer.MaxPool2d(2),
        conv(384, 3), conv(256, 3), conv(256, 3), layer.MaxPool2d(2),
        layer.AvgPool2d(3, 2), layer.Flatten(),
        layer.Dropout(), layer.Linear(4096), layer.ReLU(),
        layer.Dropout(), layer.Linear(4096), layer.ReLU(),
        layer.Linear(num_classes),
    )  # fmt: skip


# Each with the side of its input; None leaves the images as they are.
NETWORKS: dict[str, tuple[Callable[[int], layer.Layer], int | None]] = {
    "cnn": (CNN, 28),
    "resnet": (resnet50, 224),
    "xceptionnet": (Xception, 299),
    "mlp": (mlp, None),
    "alexnet": (alexnet, 224),
}


class Classifier(model.Model):
    def __init__(self, network: layer.Layer, optimizer: Optimizer) -> None:
        super().__init__()
        self.network, self.optimizer = network, optimizer

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.network(x)
        return logits

    def train_one_batch(
        self, x: Tensor, y: Tensor, dist_option: str = "plain", spars: float = 0.05
    ) -> tuple[Tensor, Tensor]:
        logits, sgd = self.forward(x), self.optimizer
        loss = autograd.softmax_cross_entropy(logits, y)
        if dist_option == "plain" or not isinstance(sgd, opt.DistOpt):
            sgd(loss)
        elif dist_option == "half":
            sgd.backward_and_update_half(loss)
        elif dist_option == "partialUpdate":
            sgd.backward_and_partial_update(loss)
        else:
            sgd.backward_and_sparse_update(loss, spars=spars, topK=dist_option == "sparseTopK")
        return logits, loss
