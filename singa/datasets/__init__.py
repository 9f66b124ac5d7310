"""Standard data sets, folders of images, and batches. Nothing is downloaded unless asked for."""

from singa.datasets.batches import Batches
from singa.datasets.cifar import (
    Cifar,
    download_cifar10,
    download_cifar100,
    load_cifar10,
    load_cifar100,
)
from singa.datasets.folder import ImageFolder
from singa.datasets.idx import read_idx
from singa.datasets.loader import Loader
from singa.datasets.mnist import Mnist, download_mnist, load_mnist
from singa.datasets.samples import DataLoader

__all__ = [
    "Batches",
    "Cifar",
    "DataLoader",
    "ImageFolder",
    "Loader",
    "Mnist",
    "download_cifar10",
    "download_cifar100",
    "download_mnist",
    "load_cifar10",
    "load_cifar100",
    "load_mnist",
    "read_idx",
]
