import importlib

import pytest

from singa import optimizer, tensor
from singa.compat import v1
from singa.proto import core_pb2


@pytest.fixture(autouse=True)
def _explained():
    v1.explain_missing_modules()


@pytest.mark.parametrize(
    "statement",
    [
        "import singa.net",
        "from singa import loss",
        "from singa.metric import Accuracy",
        "from singa import tensor, converter",
        "from singa.proto import model_pb2",
    ],
)
def test_a_module_of_singa_1_says_what_to_use(statement):
    with pytest.raises(ImportError, match=r"SINGA 1\.x API, which .* does not offer; use \w"):
        exec(statement, {})


def test_a_misspelt_module_is_merely_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("singa.tensors")


def test_an_optimizer_of_singa_1_says_what_to_use():
    with pytest.raises(AttributeError, match=r"optimizer\.Adam belongs.* use singa\.opt\.Adam"):
        optimizer.Adam(lr=0.1)
    with pytest.raises(AttributeError, match="has no attribute 'Adamm'"):
        optimizer.Adamm(lr=0.1)


def test_core_pb2_has_the_tensors_types():
    ours = tensor.float32, tensor.float16, tensor.int32
    assert (core_pb2.kFloat32, core_pb2.kFloat16, core_pb2.kInt) == ours
