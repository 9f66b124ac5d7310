"""Readers of standard data sets. Nothing is downloaded unless a program asks for it."""

from singa.datasets.idx import read_idx
from singa.datasets.mnist import Mnist, download_mnist, load_mnist

__all__ = ["Mnist", "download_mnist", "load_mnist", "read_idx"]
