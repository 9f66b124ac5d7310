"""Saving all that a training job needs to go on, and taking it up again.

With a `DistOpt`, all ranks call `save` and `load` together. docs/checkpoints.md has the format.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from singa import state
from singa.checkpoint.checkpointer import Checkpointer, Stopped
from singa.checkpoint.ranks import Ranks
from singa.opt import DistOpt, Optimizer

__all__ = ["Checkpointer", "Stopped", "load", "save"]

AnyOptimizer = Optimizer | DistOpt
Optimizers = AnyOptimizer | Sequence[AnyOptimizer] | Mapping[str, AnyOptimizer] | None


def save(
    path: str | os.PathLike[str], model: object, optimizer: Optimizers, /, **extra: Any
) -> None:
    """Replace the file with this moment's state, or on any error leave it as it was.

    `model` is a layer, or any object or container that holds layers and parameters. `optimizer` may
    be a list or a dict of several. `extra` takes numbers, text, tensors, arrays, NumPy generators,
    lists and dicts of those, and objects that declare their state, such as a loader.
    """
    ranks = Ranks(optimizer)
    stages = ranks.saving(Path(path), model, extra, keep=1, streams=True)
    ranks.finish(stages, next(stages))


def load(
    path: str | os.PathLike[str], model: object, optimizer: Optimizers, /, **owners: state.Owner
) -> dict[str, Any]:
    """Take up the saved state, or on any error change nothing. Returns this rank's `extra`.

    The objects among the `extra` are not returned: give them again, under the same names.
    """
    return Ranks(optimizer).load(Path(path), model, owners)
