"""Layers: operations that own their parameters."""

from typing import TYPE_CHECKING

from singa.layer.attention import MultiHeadAttention as MultiHeadAttention
from singa.layer.base import Layer as Layer
from singa.layer.dense import Embedding as Embedding
from singa.layer.dense import Gemm as Gemm
from singa.layer.dense import Linear as Linear
from singa.layer.normalization import BatchNorm2d as BatchNorm2d
from singa.layer.normalization import GroupNorm as GroupNorm
from singa.layer.normalization import LayerNorm as LayerNorm
from singa.layer.normalization import RMSNorm as RMSNorm
from singa.layer.normalization import SyncBatchNorm2d as SyncBatchNorm2d
from singa.layer.recurrent import LSTM as LSTM
from singa.layer.recurrent import RNN as RNN
from singa.layer.recurrent import CudnnRNN as CudnnRNN
from singa.layer.recurrent import RNN_Base as RNN_Base
from singa.layer.sequential import Sequential as Sequential
from singa.layer.spatial import AvgPool1d as AvgPool1d
from singa.layer.spatial import AvgPool2d as AvgPool2d
from singa.layer.spatial import Conv2d as Conv2d
from singa.layer.spatial import ConvTranspose2d as ConvTranspose2d
from singa.layer.spatial import MaxPool1d as MaxPool1d
from singa.layer.spatial import MaxPool2d as MaxPool2d
from singa.layer.spatial import Pooling2d as Pooling2d
from singa.layer.spatial import SeparableConv2d as SeparableConv2d
from singa.layer.stateless import GELU as GELU
from singa.layer.stateless import Add as Add
from singa.layer.stateless import BinaryCrossEntropy as BinaryCrossEntropy
from singa.layer.stateless import Cat as Cat
from singa.layer.stateless import CrossEntropy as CrossEntropy
from singa.layer.stateless import Dropout as Dropout
from singa.layer.stateless import Flatten as Flatten
from singa.layer.stateless import MeanSquareError as MeanSquareError
from singa.layer.stateless import ReLU as ReLU
from singa.layer.stateless import Reshape as Reshape
from singa.layer.stateless import Sigmoid as Sigmoid
from singa.layer.stateless import SiLU as SiLU
from singa.layer.stateless import SoftMax as SoftMax
from singa.layer.stateless import SoftMaxCrossEntropy as SoftMaxCrossEntropy

if not TYPE_CHECKING:  # A type checker cannot follow this, and goes by the imports.
    __all__ = [name for name, each in globals().items() if isinstance(each, type)]
