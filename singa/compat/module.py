"""`module.Module`, the model of SINGA 3.0."""

from typing import Any

from singa._core import mode as _mode
from singa.device import Device, get_default_device


class Module:
    """Subclasses give `forward`, `loss` and `optim`. Each runs when it is called, in any mode."""

    training = True
    graph_mode = True
    sequential = False

    def __init__(self) -> None:
        self._device = get_default_device()

    def forward(self, *input: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no loss")

    def optim(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no optim")

    def train(self, mode: bool = True) -> None:
        self.training = bool(mode)
        _mode.follow_model(self.training)

    def eval(self) -> None:
        self.train(False)

    def graph(self, mode: bool = True, sequential: bool = False) -> None:
        self.graph_mode, self.sequential = mode, sequential

    def on_device(self, device: Device) -> None:
        """Nothing moves: parameters follow their inputs."""
        self._device = device

    def __get_name__(self) -> str:
        return type(self).__name__

    def __call__(self, *input: Any, **kwargs: Any) -> Any:
        with _mode.of_layer(0 if self.training else _mode.AS_MODEL, 0):
            return self.forward(*input, **kwargs)
