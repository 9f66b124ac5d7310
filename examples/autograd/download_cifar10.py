"""Download CIFAR-10 to where the examples look for it, and verify it."""

from cli import Parser, brief_errors

from singa.datasets import cifar

if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_argument("--data", metavar="DIR", default=".", help="gets cifar-10-batches-py")
    parser.add_argument("--mirror", metavar="URL", help="where cifar-10-python.tar.gz is")
    args = parser.parse_args()
    with brief_errors():
        cifar.download_cifar10(args.data, cifar.MIRRORS if args.mirror is None else [args.mirror])
