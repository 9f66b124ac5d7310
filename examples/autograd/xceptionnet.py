"""Xception (Chollet, 2016). As a program: time its training steps."""

from itertools import pairwise

from cli import flags
from ranks import make_sgd
from throughput import measure

from singa import autograd, layer
from singa.layer import Sequential
from singa.tensor import Tensor
from singa.zoo.resnet import shortcut


def separable(inputs: int, outputs: int) -> list[layer.Layer]:
    return [layer.SeparableConv2d(inputs, outputs, 3, 1, 1), layer.BatchNorm2d(outputs)]


class Block(layer.Layer):
    """Separable convolutions from each width to the next, each after a ReLU."""

    def __init__(self, *widths: int, stride: int = 1, start_with_relu: bool = True) -> None:
        layers = [each for pair in pairwise(widths) for each in (layer.ReLU(), *separable(*pair))]
        if stride > 1:
            layers.append(layer.MaxPool2d(3, stride, 1))
        self.body = Sequential(*(layers if start_with_relu else layers[1:]))
        self.skip = shortcut(widths[0], widths[-1], stride)

    def forward(self, x: Tensor) -> Tensor:
        return autograd.add(self.body(x), self.skip(x))


class Xception(layer.Layer):
    """It ends as SINGA's does, in a maximum over the whole image and not an average."""

    def __init__(self, num_classes: int = 1000) -> None:
        self.stem = Sequential(
            layer.Conv2d(3, 32, 3, 2, 0, bias=False), layer.BatchNorm2d(32), layer.ReLU(),
            layer.Conv2d(32, 64, 3, 1, 1, bias=False), layer.BatchNorm2d(64), layer.ReLU(),
        )  # fmt: skip
        self.blocks = Sequential(
            Block(64, 128, 128, stride=2, start_with_relu=False),
            Block(128, 256, 256, stride=2),
            Block(256, 728, 728, stride=2),
            *(Block(728, 728, 728, 728) for _ in range(8)),
            Block(728, 728, 1024, stride=2),
        )
        self.head = Sequential(
            *separable(1024, 1536), layer.ReLU(), *separable(1536, 2048), layer.ReLU()
        )
        self.fc = layer.Linear(2048, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        y = self.head(self.blocks(self.stem(x)))
        logits: Tensor = self.fc(autograd.flatten(layer.MaxPool2d(y.shape[2:])(y)))
        return logits


if __name__ == "__main__":
    parser = flags(__doc__, lr=0.1, batch_size=16)
    parser.add_count("--image-size", 299, "the side of the network's input, in pixels")
    parser.add_count("--steps", 20, "timed steps")
    args = parser.parse_args()
    measure(Xception, make_sgd(args), args)
