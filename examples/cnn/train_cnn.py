"""Train an image classifier through the Model API, in one process."""

import argparse

import autograd_examples  # noqa: F401
from cli import Parser, brief_errors, positive
from networks import NETWORKS, Classifier
from ranks import Optimizer, Rank, make_sgd
from resnet_cifar10 import MEAN, STD
from training import batches_of, fit

from singa import autograd, datasets, tensor
from singa.tensor import Tensor

# SINGA's names for the exchange modes, and those of the examples in ../autograd.
DIST_OPTIONS = {
    "plain": "dense",
    "half": "half",
    "partialUpdate": "partial",
    "sparseTopK": "topk",
    "sparseThreshold": "threshold",
}


def flags(description: str | None, epochs: int, distributed: bool) -> Parser:
    parser = Parser(description)
    add = parser.add_argument
    add("model", choices=NETWORKS)
    add("data", choices=("mnist", "cifar10", "cifar100"))
    add("-p", dest="precision", choices=("float32", "float16"), default="float32", help="storage")
    add("-m", "--max-epoch", dest="epochs", type=positive(int), default=epochs, help="epochs")
    add("-b", "--batch-size", type=positive(int), default=64, help="samples per rank and step")
    add("-l", "--learning-rate", dest="lr", type=positive(float), default=0.005, help="of SGD")
    add("-g", "--disable-graph", action="store_true", help="compile without use_graph")
    add("-v", "--log-verbosity", type=int, choices=range(4), default=0, help="of the profile")
    if distributed:
        add("-d", "--dist-option", choices=DIST_OPTIONS, default="plain", help="what ranks send")
        meaning = "sparseTopK: the share of entries sent; sparseThreshold: the least magnitude"
        add(
            "-s", "--sparsification", dest="spars", type=positive(float), default=0.05, help=meaning
        )
    else:
        add("-i", "--device-id", type=int, default=0, help="the GPU")
        parser.set_defaults(dist_option="plain", spars=None)
    parser.add_device_and_seed()
    parser.add_checkpoint()
    add("--data-path", metavar="PATH", help="None: where the download scripts put the data")
    parser.add_count("--image-size", None, "the side of the input; None: the network's usual one")
    parser.add_count("--steps", None, "end each epoch and evaluation after this many batches")
    return parser


@brief_errors()
def run(sgd: Optimizer, args: argparse.Namespace) -> None:
    args.exchange = DIST_OPTIONS[args.dist_option]
    rank, dtype = Rank(sgd, args), getattr(tensor, args.precision)
    rank.device.SetRandSeed(args.seed)
    rank.device.SetVerbosity(args.log_verbosity)
    data = getattr(datasets, f"load_{args.data}")(args.data_path)
    size = f"{len(data.train_labels)} training and {len(data.test_labels)} test images"
    rank.announce(f"{args.data}, {size}")

    network, usual_size = NETWORKS[args.model]
    side = args.image_size or usual_size or data.train_images.shape[-1]
    colours = {} if args.data == "mnist" else {"mean": MEAN, "std": STD}
    train, test = batches_of(data, rank, size=side, **colours)
    model = Classifier(network(100 if args.data == "cifar100" else 10), sgd)
    sample = Tensor((1, data.train_images.shape[1], side, side), rank.device, dtype)
    model.compile([sample], use_graph=not args.disable_graph, sequential=rank.count > 1)

    def step(images: Tensor, labels: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        model.train(training)
        if training:
            logits, loss = model(images.to_type(dtype), labels, args.dist_option, args.spars)
            return logits, loss
        logits = model(images.to_type(dtype))
        return logits, autograd.softmax_cross_entropy(logits, labels)

    fit(model, rank, train, test, step)
    if rank.index == 0:
        rank.device.PrintTimeProfiling()


if __name__ == "__main__":
    args = flags(__doc__, epochs=100, distributed=False).parse_args()
    run(make_sgd(args), args)
