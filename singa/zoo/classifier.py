"""A network as a `Model`."""

from typing import TYPE_CHECKING, Any

from singa import autograd
from singa.errors import ArgumentError
from singa.layer import Layer
from singa.model import Model
from singa.tensor import Tensor

if TYPE_CHECKING:
    from singa.opt import DistOpt, Optimizer


class Classifier(Model):
    """While it trains, a call takes inputs and labels, and returns the logits and the loss.

    Keywords, such as an `attention_mask`, go to the network.
    """

    def __init__(
        self,
        network: Layer,
        optimizer: "Optimizer | DistOpt | None" = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.network, self.optimizer, self.label_smoothing = network, optimizer, label_smoothing

    def forward(self, x: Tensor, **others: Any) -> Tensor:
        logits: Tensor = self.network(x, **others)
        return logits

    def train_one_batch(self, x: Tensor, y: Tensor, **others: Any) -> tuple[Tensor, Tensor]:
        if self.optimizer is None:
            raise ArgumentError("Classifier: give it an optimizer to train, or call eval() first")
        logits = self.forward(x, **others)
        loss = autograd.softmax_cross_entropy(logits, y, label_smoothing=self.label_smoothing)
        self.optimizer(loss)
        return logits, loss
