"""Published networks, and weights in PyTorch's names for them or for any model."""

from singa.model.weights import get_weights, load_weights, save_weights, set_weights
from singa.zoo.classifier import Classifier
from singa.zoo.network import Pretrained
from singa.zoo.pretrained import from_config, from_pretrained, save_pretrained
from singa.zoo.resnet import RESNETS, ResNet, resnet18, resnet34, resnet50, resnet101, resnet152

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""How the inputs of networks that were trained on ImageNet are standardised."""

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "RESNETS",
    "Classifier",
    "Pretrained",
    "ResNet",
    "from_config",
    "from_pretrained",
    "get_weights",
    "load_weights",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "save_pretrained",
    "save_weights",
    "set_weights",
]
