"""Layers: operations that own their parameters."""

from singa.layer.attention import MultiHeadAttention
from singa.layer.base import Layer
from singa.layer.dense import Embedding, Gemm, Linear
from singa.layer.normalization import BatchNorm2d, GroupNorm, LayerNorm, RMSNorm, SyncBatchNorm2d
from singa.layer.recurrent import LSTM, RNN, CudnnRNN, RNN_Base
from singa.layer.sequential import Sequential
from singa.layer.spatial import (
    AvgPool1d,
    AvgPool2d,
    Conv2d,
    ConvTranspose2d,
    MaxPool1d,
    MaxPool2d,
    Pooling2d,
    SeparableConv2d,
)
from singa.layer.stateless import (
    GELU,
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
    SiLU,
    SoftMax,
    SoftMaxCrossEntropy,
)

__all__ = [
    "GELU",
    "LSTM",
    "RNN",
    "Add",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm2d",
    "BinaryCrossEntropy",
    "Cat",
    "Conv2d",
    "ConvTranspose2d",
    "CrossEntropy",
    "CudnnRNN",
    "Dropout",
    "Embedding",
    "Flatten",
    "Gemm",
    "GroupNorm",
    "Layer",
    "LayerNorm",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MeanSquareError",
    "MultiHeadAttention",
    "Pooling2d",
    "RMSNorm",
    "RNN_Base",
    "ReLU",
    "Reshape",
    "SeparableConv2d",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SoftMax",
    "SoftMaxCrossEntropy",
    "SyncBatchNorm2d",
]
