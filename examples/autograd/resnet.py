"""ResNet-18 to 152 (He et al., 2015). As a program: time their training steps."""

from collections.abc import Sequence
from functools import partial

from cli import Parser, flags
from ranks import make_sgd
from sequential import Sequential
from throughput import measure

from singa import autograd, layer
from singa.tensor import Tensor


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> layer.Conv2d:
    return layer.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def shortcut(inputs: int, outputs: int, stride: int) -> Sequential:
    if stride == 1 and inputs == outputs:
        return Sequential()
    return Sequential(conv(inputs, outputs, 1, stride), layer.BatchNorm2d(outputs))


class BasicBlock(layer.Layer):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.conv1, self.bn1 = conv(inputs, width, 3, stride), layer.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3), layer.BatchNorm2d(width)
        self.downsample = shortcut(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = autograd.relu(self.bn1(self.conv1(x)))
        return autograd.relu(autograd.add(self.bn2(self.conv2(y)), self.downsample(x)))


class Bottleneck(layer.Layer):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        outputs = width * self.expansion
        self.conv1, self.bn1 = conv(inputs, width, 1), layer.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3, stride), layer.BatchNorm2d(width)
        self.conv3, self.bn3 = conv(width, outputs, 1), layer.BatchNorm2d(outputs)
        self.downsample = shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = autograd.relu(self.bn1(self.conv1(x)))
        y = autograd.relu(self.bn2(self.conv2(y)))
        return autograd.relu(autograd.add(self.bn3(self.conv3(y)), self.downsample(x)))


class ResNet(layer.Layer):
    """It ends in a global average pool, so it takes images of any size."""

    def __init__(
        self, block: type[BasicBlock | Bottleneck], depths: Sequence[int], num_classes: int = 1000
    ) -> None:
        self.conv1, self.bn1 = conv(3, 64, 7, 2), layer.BatchNorm2d(64)
        self.maxpool = layer.MaxPool2d(3, 2, 1)
        stages, channels = [], 64
        for width, stride, depth in zip((64, 128, 256, 512), (1, 2, 2, 2), depths, strict=True):
            first = block(channels, width, stride)
            channels = width * block.expansion
            stages.append(Sequential(first, *(block(channels, width, 1) for _ in range(depth - 1))))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = layer.Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        y = self.maxpool(autograd.relu(self.bn1(self.conv1(x))))
        y = self.layer4(self.layer3(self.layer2(self.layer1(y))))
        logits: Tensor = self.fc(autograd.flatten(autograd.globalaveragepool(y)))
        return logits


resnet18 = partial(ResNet, BasicBlock, (2, 2, 2, 2))
resnet34 = partial(ResNet, BasicBlock, (3, 4, 6, 3))
resnet50 = partial(ResNet, Bottleneck, (3, 4, 6, 3))
resnet101 = partial(ResNet, Bottleneck, (3, 4, 23, 3))
resnet152 = partial(ResNet, Bottleneck, (3, 8, 36, 3))

MODELS = {
    "resnet18": resnet18,
    "resnet34": resnet34,
    "resnet50": resnet50,
    "resnet101": resnet101,
    "resnet152": resnet152,
}


def resnet_flags(description: str | None, lr: float) -> Parser:
    parser = flags(description, lr, batch_size=32)
    parser.add_argument("--model", choices=MODELS, default="resnet50", help="the network")
    parser.add_count("--image-size", 224, "the side of the network's input, in pixels")
    return parser


if __name__ == "__main__":
    parser = resnet_flags(__doc__, lr=0.1)
    parser.add_count("--steps", 100, "timed steps")
    args = parser.parse_args()
    measure(MODELS[args.model], make_sgd(args), args)
