"""An imported model as a `Model`."""

from collections.abc import Iterable
from typing import Any

import onnx

from singa.model import Model
from singa.ops import checks
from singa.sonnx.backend import SingaBackend
from singa.sonnx.files import Path


class SONNXModel(Model):
    """`forward` returns the list of the graph's outputs. Subclasses give `train_one_batch`.

    The states go by the names of the initializers, and follow the inputs to their GPU.
    """

    def __init__(self, onnx_model: onnx.ModelProto | Path) -> None:
        super().__init__()
        self.sg_ir = SingaBackend.prepare(onnx_model)
        self.imported = self.sg_ir.weights

    def forward(self, *input: Any, aux_output: Iterable[str] = (), **kwargs: Any) -> Any:
        """As `SingaRep.run`, but `last_layers` counts as it does in current SINGA.

        It is the index of the last node to run; -1 and -3 leave one node out, -4 two, and so on.
        """
        if kwargs.get("last_layers") is not None:
            last = checks.integer("forward", "last_layers", kwargs["last_layers"])
            if last != -1:
                kwargs["last_layers"] = last + 1 if last >= 0 else len(self.sg_ir.layers) + last + 2
        return self.sg_ir.run(input, aux_output=aux_output, **kwargs)
