"""Train on MNIST across processes on this host, with no MPI."""

import argparse
import multiprocessing

from mnist_cnn import make_sgd, train_mnist_cnn
from training import flags, positive

from singa import opt, singa_wrap


def run_rank(nccl_id: singa_wrap.NcclIdHolder, rank: int, args: argparse.Namespace) -> None:
    sgd = opt.DistOpt(make_sgd(args), nccl_id=nccl_id, local_rank=rank, world_size=args.ranks)
    train_mnist_cnn(sgd, args)


if __name__ == "__main__":
    parser = flags(__doc__, lr=0.04)
    parser.add_argument("--ranks", type=positive(int), default=2, help="processes")
    args = parser.parse_args()
    nccl_id = singa_wrap.NcclIdHolder()
    for rank in range(args.ranks):  # At exit this process waits for them, and fails if one does.
        multiprocessing.Process(target=run_rank, args=(nccl_id, rank, args)).start()
