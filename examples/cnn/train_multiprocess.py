"""Train a classifier across processes on this host, with no MPI."""

import autograd_examples  # noqa: F401
from cli import positive
from ranks import start_ranks
from train_cnn import flags, run

if __name__ == "__main__":
    parser = flags(__doc__, epochs=10, distributed=True)
    add = parser.add_argument
    add("-w", "--world-size", dest="ranks", type=positive(int), default=2, help="processes")
    start_ranks(run, parser.parse_args())
