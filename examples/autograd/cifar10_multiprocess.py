"""Train a ResNet on CIFAR-10 across processes on this host, with partial updates."""

from ranks import start_ranks
from resnet_cifar10 import cifar10_flags, train_cifar10

if __name__ == "__main__":
    parser = cifar10_flags(__doc__, epochs=100, exchange="partial")
    parser.add_count("--ranks", 4, "processes")
    start_ranks(train_cifar10, parser.parse_args())
