"""Layers: operations that own their parameters."""

from singa.layer.base import Layer
from singa.layer.dense import Linear
from singa.layer.normalization import BatchNorm2d
from singa.layer.spatial import AvgPool2d, Conv2d, MaxPool2d, Pooling2d, SeparableConv2d
from singa.layer.stateless import Add, Flatten, ReLU, SoftMax, SoftMaxCrossEntropy

__all__ = [
    "Add",
    "AvgPool2d",
    "BatchNorm2d",
    "Conv2d",
    "Flatten",
    "Layer",
    "Linear",
    "MaxPool2d",
    "Pooling2d",
    "ReLU",
    "SeparableConv2d",
    "SoftMax",
    "SoftMaxCrossEntropy",
]
