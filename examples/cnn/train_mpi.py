"""Train a classifier across the ranks of MPI: mpiexec -n 2 python3 train_mpi.py cnn mnist"""

import autograd_examples  # noqa: F401
from ranks import make_sgd
from train_cnn import flags, run

from singa import opt

if __name__ == "__main__":
    args = flags(__doc__, epochs=10, distributed=True).parse_args()
    run(opt.DistOpt(make_sgd(args)), args)
