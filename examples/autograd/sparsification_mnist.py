"""Train on MNIST across processes on this host, which send only their large gradients."""

from mnist_cnn import mnist_flags, train_mnist_cnn
from ranks import start_ranks

if __name__ == "__main__":
    parser = mnist_flags(__doc__, lr=0.04)
    parser.add_exchange("threshold")
    parser.add_count("--ranks", 8, "processes")
    start_ranks(train_mnist_cnn, parser.parse_args())
