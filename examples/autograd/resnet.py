"""ResNet-18 to 152 (He et al., 2015). As a program: time their training steps."""

from functools import partial

from cli import Parser, flags
from ranks import make_sgd
from throughput import measure

from singa import zoo
from singa.layer import Sequential
from singa.zoo.resnet import BasicBlock, Bottleneck, ResNet, conv, shortcut

__all__ = [
    "MODELS", "BasicBlock", "Bottleneck", "ResNet", "Sequential", "conv", "resnet18", "resnet34",
    "resnet50", "resnet101", "resnet152", "resnet_flags", "shortcut",
]  # fmt: skip

# SINGA's batch norm gives the newest batch this weight in the running statistics.
MODELS = {name: partial(build, bn_momentum=0.9) for name, build in zoo.RESNETS.items()}
resnet18, resnet34, resnet50, resnet101, resnet152 = MODELS.values()


def resnet_flags(description: str | None, lr: float) -> Parser:
    parser = flags(description, lr, batch_size=32)
    parser.add_argument("--model", choices=MODELS, default="resnet50", help="the network")
    parser.add_count("--image-size", 224, "the side of the network's input, in pixels")
    return parser


if __name__ == "__main__":
    parser = resnet_flags(__doc__, lr=0.1)
    parser.add_count("--steps", 100, "timed steps")
    args = parser.parse_args()
    measure(MODELS[args.model], make_sgd(args), args)
