"""Train on MNIST across the ranks of MPI: mpiexec --hostfile host_file python3 mnist_dist.py"""

from mnist_cnn import make_sgd, train_mnist_cnn
from training import flags

from singa import opt

if __name__ == "__main__":
    args = flags(__doc__, lr=0.04).parse_args()
    train_mnist_cnn(opt.DistOpt(make_sgd(args)), args)
