"""Layers: operations that own their parameters."""

from singa.layer.base import Layer
from singa.layer.dense import Embedding, Gemm, Linear
from singa.layer.normalization import BatchNorm2d, SyncBatchNorm2d
from singa.layer.recurrent import LSTM, RNN, CudnnRNN, RNN_Base
from singa.layer.sequential import Sequential
from singa.layer.spatial import (
    AvgPool1d,
    AvgPool2d,
    Conv2d,
    MaxPool1d,
    MaxPool2d,
    Pooling2d,
    SeparableConv2d,
)
from singa.layer.stateless import (
    Add,
    BinaryCrossEntropy,
    Cat,
    CrossEntropy,
    Dropout,
    Flatten,
    MeanSquareError,
    ReLU,
    Reshape,
    Sigmoid,
    SoftMax,
    SoftMaxCrossEntropy,
)

__all__ = [
    "LSTM",
    "RNN",
    "Add",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm2d",
    "BinaryCrossEntropy",
    "Cat",
    "Conv2d",
    "CrossEntropy",
    "CudnnRNN",
    "Dropout",
    "Embedding",
    "Flatten",
    "Gemm",
    "Layer",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MeanSquareError",
    "Pooling2d",
    "RNN_Base",
    "ReLU",
    "Reshape",
    "SeparableConv2d",
    "Sequential",
    "Sigmoid",
    "SoftMax",
    "SoftMaxCrossEntropy",
    "SyncBatchNorm2d",
]
