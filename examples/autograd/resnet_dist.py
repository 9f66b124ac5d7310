"""Time a ResNet across the ranks of MPI: mpiexec --hostfile host_file python3 resnet_dist.py"""

from ranks import make_sgd, make_strategy
from resnet import MODELS, resnet_flags
from throughput import measure

from singa import opt

if __name__ == "__main__":
    parser = resnet_flags(__doc__, lr=0.1)
    parser.add_count("--steps", 100, "timed steps")
    parser.add_exchange()
    args = parser.parse_args()
    measure(MODELS[args.model], opt.DistOpt(make_sgd(args), strategy=make_strategy(args)), args)
