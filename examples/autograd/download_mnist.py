"""Download MNIST to where the examples look for it, and verify it."""

import argparse

from training import brief_errors

from singa.datasets import mnist

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", metavar="DIR", default=mnist.DOWNLOAD_FOLDER, help="default: /tmp"
    )
    parser.add_argument("--mirror", metavar="URL", help="where the four .gz files are")
    args = parser.parse_args()
    with brief_errors():
        mnist.download_mnist(args.data, [args.mirror] if args.mirror else mnist.MIRRORS)
