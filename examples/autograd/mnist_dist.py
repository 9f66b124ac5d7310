"""Train on MNIST across the ranks of MPI: mpiexec --hostfile host_file python3 mnist_dist.py"""

from mnist_cnn import mnist_flags, train_mnist_cnn
from ranks import make_sgd, make_strategy

from singa import opt

if __name__ == "__main__":
    parser = mnist_flags(__doc__, lr=0.04)
    parser.add_exchange()
    args = parser.parse_args()
    train_mnist_cnn(opt.DistOpt(make_sgd(args), strategy=make_strategy(args)), args)
