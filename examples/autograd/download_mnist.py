"""Download MNIST to where the examples look for it, and verify it."""

from cli import Parser, brief_errors

from singa.datasets import mnist

if __name__ == "__main__":
    parser = Parser(__doc__)
    parser.add_argument("--data", metavar="DIR", default=mnist.DOWNLOAD_FOLDER, help="put it here")
    parser.add_argument("--mirror", metavar="URL", help="where the four .gz files are")
    args = parser.parse_args()
    with brief_errors():
        mnist.download_mnist(args.data, mnist.MIRRORS if args.mirror is None else [args.mirror])
