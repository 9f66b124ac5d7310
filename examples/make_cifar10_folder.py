"""Write some of CIFAR-10 as PNG files in a folder for each class, for finetune.py.

FOLDER gets train/ and val/, which share no image, from the training set, and test/ from the test
set. Each has the first images of every class.
"""

import argparse
from pathlib import Path

import numpy as np
import shared_code  # noqa: F401
from cli import Parser, brief_errors, fail
from PIL import Image

from singa import datasets

CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip


@brief_errors()
def write_folder(args: argparse.Namespace) -> None:
    cifar = datasets.load_cifar10(args.data)
    if args.folder.exists() and any(args.folder.iterdir()):
        fail(f"{args.folder} is not empty")
    parts = {
        "train": (cifar.train_images, cifar.train_labels, slice(args.train)),
        "val": (cifar.train_images, cifar.train_labels, slice(args.train, args.train + args.val)),
        "test": (cifar.test_images, cifar.test_labels, slice(args.test)),
    }
    for part, (images, labels, chosen) in parts.items():
        count = 0
        for label, name in enumerate(CLASSES):
            (folder := args.folder / part / name).mkdir(parents=True)
            for number in np.flatnonzero(labels == label)[chosen]:
                Image.fromarray(images[number].transpose(1, 2, 0)).save(folder / f"{number:05}.png")
                count += 1
        print(f"{args.folder / part}: {count} images")


if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty one")
    meaning = "None: the download in this folder, or else in /tmp"
    parser.add_argument("--data", metavar="PATH", help=meaning)
    parser.add_count("--train", 400, "images of each class in train/")
    parser.add_count("--val", 100, "images of each class in val/")
    parser.add_count("--test", 200, "images of each class in test/")
    try:
        write_folder(parser.parse_args())
    except OSError as error:
        fail(error)
