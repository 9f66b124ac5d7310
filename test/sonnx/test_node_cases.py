"""onnx's own tests of single nodes, for every operator that can be imported."""

import importlib
import warnings
from fnmatch import fnmatchcase

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as cases

from singa import autograd, sonnx
from singa.sonnx.importers import IMPORTERS

OPERATORS = sorted([*IMPORTERS, "Constant"])
MODULES = {"And": "and_", "Or": "or_", "Not": "not_", "BatchNormalization": "batch_normalization"}

# Each of these is refused by name when it is loaded, which the test checks.
REFUSED = {}
# These run, and differ.
DIFFERENT = {}


def collect():
    """Importing an operator's module makes its cases. Making all of onnx's takes a minute."""
    state = np.random.get_state()
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for name in OPERATORS:
            importlib.import_module(f"{cases.__name__}.{MODULES.get(name, name.lower())}")
    np.random.set_state(state)
    # An "expanded" case is the operator's definition in terms of others, not the operator.
    return [case for case in cases._NodeTestCases if "_expanded" not in case.name]
