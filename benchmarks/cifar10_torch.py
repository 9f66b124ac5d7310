"""A rank of cifar10.py in PyTorch: DistributedDataParallel over gloo, on the loopback interface.

It is tuned as in workloads/peer.py: channels-last, fused SGD, and a malloc that keeps its memory.
"""

import os
import sys
from pathlib import Path
from typing import Any

import cifar10_work as recipe
import numpy as np
import torch
from numpy.typing import NDArray
from resnet import BasicBlock, ResNet
from sequential import Sequential
from torch import distributed, nn
from workloads import peer

from singa import layer, tensor
from singa.tensor import Tensor


def to_torch(values: Tensor) -> Any:
    result = torch.from_numpy(tensor.to_numpy(values))
    return result.to(memory_format=torch.channels_last) if result.ndim == 4 else result


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, block: BasicBlock) -> None:
        super().__init__()
        self.body = twin(Sequential(block.conv1, block.bn1, layer.ReLU(), block.conv2, block.bn2))
        self.skip = twin(block.downsample)

    def forward(self, x: Any) -> Any:
        return self.body(x).add_(self.skip(x)).relu_()


def twin(ours: layer.Layer) -> Any:
    """The same network, with the same weights."""
    match ours:
        case ResNet():
            stem = twin(Sequential(ours.conv1, ours.bn1, layer.ReLU())), nn.MaxPool2d(3, 2, 1)
            stages = twin(Sequential(ours.layer1, ours.layer2, ours.layer3, ours.layer4))
            return nn.Sequential(
                *stem, stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), twin(ours.fc)
            )
        case Sequential():
            return nn.Sequential(*map(twin, ours))
        case BasicBlock():
            return Residual(ours)
        case layer.ReLU():
            return nn.ReLU(inplace=True)
        case layer.BatchNorm2d():
            return nn.BatchNorm2d(ours.channels, momentum=ours.momentum)
        case layer.Conv2d():
            sizes = ours.in_channels, ours.out_channels, ours.kernel_size, ours.stride, ours.padding
            conv = nn.Conv2d(*sizes, bias=False)
            conv.weight.data = to_torch(ours.W)
            return conv
        case layer.Linear():
            linear = nn.Linear(*ours.W.shape)
            linear.weight.data = to_torch(ours.W).T.contiguous()
            nn.init.zeros_(linear.bias)
            return linear
    raise TypeError(f"{type(ours).__name__} is not part of ResNet-18")


class TorchTrainer:
    def __init__(self, work: recipe.Work, meeting_place: Path) -> None:
        peer.keep_freed_memory()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        distributed.init_process_group(
            "gloo", meeting_place.as_uri(), rank=work.rank, world_size=recipe.RANKS
        )
        self.work, self.steps = work, 0
        self.network = twin(work.network())
        self.parallel = peer.parallel(self.network)
        self.sgd = torch.optim.SGD(
            self.network.parameters(), 0, recipe.MOMENTUM, 0, recipe.WEIGHT_DECAY, fused=True
        )

    def step(self, images: Tensor, labels: Tensor) -> None:
        self.network.train()
        self.sgd.param_groups[0]["lr"] = self.work.rate(self.steps)
        self.sgd.zero_grad()
        logits = self.parallel(to_torch(images))
        nn.functional.cross_entropy(logits, to_torch(labels).long()).backward()
        self.sgd.step()
        self.steps += 1

    def end_epoch(self) -> None:
        """The ranks are already equal."""

    def predict(self, images: Tensor) -> NDArray[np.float32]:
        self.network.eval()
        with torch.no_grad():
            return np.asarray(self.network(to_torch(images)))

    def bytes_sent(self) -> int:
        """Computed, as gloo has no counter: with two ranks, each sends every gradient once."""
        return int(self.steps * sum(each.nbytes for each in self.network.parameters()))

    def close(self) -> None:
        distributed.destroy_process_group()
