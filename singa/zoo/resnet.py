"""ResNet-18 to 152 (He et al., 2015), with torchvision's structure and names."""

from collections.abc import Mapping, Sequence
from typing import Any

from singa import autograd, layer
from singa.layer import Sequential
from singa.layer.arguments import at_least
from singa.layer.discovery import holdings
from singa.model.weights import set_weights, shapes_of
from singa.ops import sampling
from singa.tensor import Tensor
from singa.zoo.sources import Source, arrays_of, renamed, unwrapped

_IMAGENET_CLASSES = 1000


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
        self,
        block: type[BasicBlock | Bottleneck],
        depths: Sequence[int],
        num_classes: int = 1000,
        *,
        widths: Sequence[int] = (64, 128, 256, 512),
        stem_width: int = 64,
        in_channels: int = 3,
    ) -> None:
        self.conv1, self.bn1 = conv(in_channels, stem_width, 7, 2), layer.BatchNorm2d(stem_width)
        self.maxpool = layer.MaxPool2d(3, 2, 1)
        stages, channels = [], stem_width
        for width, stride, depth in zip(widths, (1, 2, 2, 2), depths, strict=True):
            first = block(channels, width, stride)
            channels = width * block.expansion
            stages.append(Sequential(first, *(block(channels, width, 1) for _ in range(depth - 1))))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.num_features = channels
        self.replace_head(num_classes)

    def replace_head(self, num_classes: int) -> None:
        """Give it a new last layer, `fc`, with random weights."""
        self.fc = layer.Linear(self.num_features, at_least(1, "ResNet: num_classes", num_classes))

    def feature_map(self, x: Tensor) -> Tensor:
        """The result of the last stage."""
        y = self.maxpool(autograd.relu(self.bn1(self.conv1(x))))
        last: Tensor = self.layer4(self.layer3(self.layer2(self.layer1(y))))
        return last

    def features(self, x: Tensor) -> Tensor:
        """What the head sees: (N, num_features)."""
        return autograd.flatten(autograd.globalaveragepool(self.feature_map(x)))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.features(x))
        return logits


class Architecture:
    """A call builds the network."""

    def __init__(self, block: type[BasicBlock | Bottleneck], depths: Sequence[int]) -> None:
        self.block, self.depths = block, depths

    def __call__(
        self,
        num_classes: int | None = None,
        *,
        weights: Source | None = None,
        bn_momentum: float = 0.1,
    ) -> ResNet:
        """With random weights, or those of a safetensors file, a Hugging Face name or a dict.

        `num_classes` is by default that of the weights, or 1000. If the weights have another, or
        no head, the head is a new one. `bn_momentum` is the weight of the newest batch in the
        running statistics.
        """
        momentum = sampling.probability("ResNet", "bn_momentum", bn_momentum)
        if weights is None:
            classes = _IMAGENET_CLASSES if num_classes is None else num_classes
            network = ResNet(self.block, self.depths, classes)
        else:
            with arrays_of(weights) as arrays:
                network = self._trained(arrays, num_classes)
        set_momentum(network, momentum)
        return network

    def _trained(self, arrays: Mapping[str, Any], num_classes: int | None) -> ResNet:
        arrays = self._in_our_names(arrays)
        own_classes = classes_in(arrays)
        network = ResNet(self.block, self.depths, own_classes or _IMAGENET_CLASSES)
        if own_classes is None and num_classes is not None:
            del network.fc
        set_weights(network, arrays)
        if num_classes is not None and num_classes != own_classes:
            network.replace_head(num_classes)
        return network

    def _in_our_names(self, arrays: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of the `transformers` package become torchvision's."""
        theirs = names_in_transformers(self.depths) | {"fc": "classifier.1"}
        ours = {name: own for own, name in theirs.items()}

        def rename(name: str) -> str:
            path, _, last = name.removeprefix("resnet.").rpartition(".")
            return f"{ours[path]}.{last}" if path in ours else name

        return renamed(unwrapped(arrays), rename)


def names_in_transformers(depths: Sequence[int]) -> dict[str, str]:
    """For each layer of the trunk, its path in the files of that package."""
    units = {("conv1", "bn1"): "embedder.embedder"}
    for stage, depth in enumerate(depths):
        for block in range(depth):
            ours, theirs = f"layer{stage + 1}.{block}", f"encoder.stages.{stage}.layers.{block}"
            units[f"{ours}.downsample.0", f"{ours}.downsample.1"] = f"{theirs}.shortcut"
            for i in range(3):
                units[f"{ours}.conv{i + 1}", f"{ours}.bn{i + 1}"] = f"{theirs}.layer.{i}"
    return {
        path: f"{unit}.{kind}"
        for paths, unit in units.items()
        for path, kind in zip(paths, ("convolution", "normalization"), strict=True)
    }


def set_momentum(network: ResNet, momentum: float) -> None:
    for each in holdings(network).layers:
        if isinstance(each, layer.BatchNorm2d):
            each.momentum = momentum


def classes_in(arrays: Mapping[str, Any]) -> int | None:
    shape = shapes_of(arrays).get("fc.weight", ())
    return shape[0] if len(shape) == 2 and min(shape) > 0 else None


resnet18 = Architecture(BasicBlock, (2, 2, 2, 2))
resnet34 = Architecture(BasicBlock, (3, 4, 6, 3))
resnet50 = Architecture(Bottleneck, (3, 4, 6, 3))
resnet101 = Architecture(Bottleneck, (3, 4, 23, 3))
resnet152 = Architecture(Bottleneck, (3, 8, 36, 3))

RESNETS = {
    "resnet18": resnet18,
    "resnet34": resnet34,
    "resnet50": resnet50,
    "resnet101": resnet101,
    "resnet152": resnet152,
}
