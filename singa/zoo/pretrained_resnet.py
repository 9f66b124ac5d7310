"""ResNet as the `transformers` package describes and stores it."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from singa import autograd, layer
from singa.model.safetensors_file import Arrays
from singa.tensor import Tensor
from singa.zoo import resnet
from singa.zoo.blocks import Input, pixels
from singa.zoo.config import Config
from singa.zoo.network import CLASSIFIER, NO_HEAD, Pretrained
from singa.zoo.sources import renamed

_BLOCKS: dict[str, type[resnet.BasicBlock | resnet.Bottleneck]] = {
    "basic": resnet.BasicBlock,
    "bottleneck": resnet.Bottleneck,
}
_DEEPEST_STAGE = 1024


class PretrainedResNet(Pretrained):
    """Its `trunk` is a `ResNet` with no `fc`."""

    class_prefixes: ClassVar = {"resnet": "ResNet"}
    architectures: ClassVar = {NO_HEAD: "Model", CLASSIFIER: "ForImageClassification"}
    trunk_prefix = "resnet"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.only(
            hidden_act="relu", downsample_in_first_stage=False, downsample_in_bottleneck=False
        )
        block = _BLOCKS[config.choice("layer_type", _BLOCKS, "bottleneck")]
        self._depths = config.counts("depths", [3, 4, 6, 3])
        outputs = config.counts("hidden_sizes", [256, 512, 1024, 2048])
        if max(self._depths) > _DEEPEST_STAGE:
            config.refuse("depths", f"the limit is {_DEEPEST_STAGE}")
        if any(each % block.expansion for each in outputs):
            config.refuse("hidden_sizes", f"must be multiples of {block.expansion}")
        widths = [each // block.expansion for each in outputs]
        self.channels, stem = config.count("num_channels", 3), config.count("embedding_size", 64)
        stages = sum(
            9 * depth * width**2 for depth, width in zip(self._depths, widths, strict=True)
        )
        config.expect_elements(stem * (49 * self.channels + widths[0]) + stages // 2)
        self.trunk = resnet.ResNet(
            block, self._depths, 1, widths=widths, stem_width=stem, in_channels=self.channels
        )
        del self.trunk.fc
        resnet.set_momentum(self.trunk, 0.1)
        self.width = self.trunk.num_features

    def forward(self, pixel_values: Input) -> Any:
        """The images are (batch, channels, height, width), as a tensor or an array."""
        states = self.hidden_states(pixel_values)
        if self.head is None:
            return states
        return self.head(autograd.flatten(autograd.globalaveragepool(states)))

    def hidden_states(self, pixel_values: Input) -> Tensor:
        """The last feature map, which has `width` channels."""
        images = pixels(pixel_values, self.trunk.conv1.W.device, self.channels)
        return self.trunk.feature_map(images)

    def draw_trunk(self) -> None:
        """The convolutions keep their own initialisation."""

    def _new_head(self, pooler: bool) -> layer.Layer | None:
        return self._linear(self.width, len(self.labels)) if self.labels else None

    def _paths(self) -> dict[str, str]:
        trunk = resnet.names_in_transformers(self._depths)
        return {f"trunk.{ours}": theirs for ours, theirs in trunk.items()} | {
            "head": "classifier.1"
        }

    def _saved_arrays(self) -> dict[str, Any]:
        """PyTorch's batch norm also expects a count of its batches."""
        arrays = super()._saved_arrays()
        norms = [
            name.removesuffix("running_var") for name in arrays if name.endswith("running_var")
        ]
        return arrays | {f"{norm}num_batches_tracked": np.zeros((), np.int64) for norm in norms}


def from_torchvision(
    architecture: str, arrays: Arrays, labels: Any
) -> tuple[Mapping[str, Any], Arrays]:
    """The config and the names that `transformers` would give to one of `zoo.RESNETS`."""
    design, classes = resnet.RESNETS[architecture], resnet.classes_in(arrays)
    fields: dict[str, Any] = {
        "model_type": "resnet",
        "architectures": ["ResNetForImageClassification" if classes else "ResNetModel"],
        "layer_type": next(name for name, block in _BLOCKS.items() if block is design.block),
        "depths": list(design.depths),
        "hidden_sizes": [design.block.expansion * width for width in (64, 128, 256, 512)],
        "num_labels": classes,
    }
    if isinstance(labels, list):
        fields["id2label"] = {str(index): label for index, label in enumerate(labels)}
    paths = resnet.names_in_transformers(design.depths) | {"fc": "classifier.1"}

    def rename(name: str) -> str:
        path, _, last = name.rpartition(".")
        return f"{paths[path]}.{last}" if path in paths else name

    return fields, renamed(arrays, rename)
