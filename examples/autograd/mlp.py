"""Train a two-layer perceptron of bare tensors to tell which side of a line a point is on."""

import argparse

import numpy as np
from cli import brief_errors, flags
from ranks import Rank
from resuming import Progress

from singa import autograd, opt, tensor
from singa.tensor import Tensor

POINTS = 400


@brief_errors()
def train_mlp(args: argparse.Namespace) -> None:
    sgd = opt.SGD(args.lr)
    rank = Rank(sgd, args)
    rank.announce(f"{POINTS} random points")
    x = rank.random.uniform(-1, 1, POINTS)
    y = 5 * x + 1 + 2 * rank.random.standard_normal(POINTS)
    data, label = np.column_stack([x, y]), np.eye(2)[(5 * x + 1 > y).astype(int)]
    print("train_data_shape:", data.shape)
    print("train_label_shape:", label.shape)

    w0, w1 = (Tensor(shape, stores_grad=True).gaussian(0, 0.1) for shape in ((2, 3), (3, 2)))
    b0, b1 = (Tensor(shape, stores_grad=True) for shape in ((3,), (2,)))

    @rank.graphed
    def step(inputs: Tensor, target: Tensor) -> Tensor:
        hidden = autograd.relu(autograd.add_bias(autograd.matmul(inputs, w0), b0))
        logits = autograd.add_bias(autograd.matmul(hidden, w1), b1)
        loss = autograd.softmax_cross_entropy(logits, target)
        sgd.backward_and_update(loss)
        return loss

    autograd.training = True
    place = Progress([w0, b0, w1, b1], rank)
    for epoch in range(place.epoch, args.epochs):
        place.before_step()
        for start in range(0, POINTS, args.batch_size):
            rows = slice(start, start + args.batch_size)
            inputs, target = (tensor.from_numpy(each[rows], rank.device) for each in (data, label))
            loss = step(inputs, target)
        if epoch % 100 == 0:
            print("training loss = ", tensor.to_numpy(loss)[0])
        place.end_epoch(save=epoch % 100 == 0 or epoch == args.epochs - 1)


if __name__ == "__main__":
    parser = flags(__doc__, lr=0.05, batch_size=POINTS)
    parser.add_count("--epochs", 1001, "passes over the data")
    parser.add_checkpoint()
    parser.add_no_graph()
    train_mlp(parser.parse_args())
