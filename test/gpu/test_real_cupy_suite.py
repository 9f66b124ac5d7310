"""The tests in real_cupy/, over the null driver, and that they reach all that we use of CuPy."""

import ast
import sys

import pytest
from gpu import null
from gpu.simulation import ROOT

from singa.backend import formulas
from singa.backend.cuda import libraries as cuda

CUPYS_MODULES = {"xp", "_xp", "cupy", "_cupy", "cuda", "_cuda", "runtime"}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("real_cupy") / "pytest"
    options = "-q", "-p", "no:cacheprovider", "--basetemp", scratch
    command = sys.executable, "-m", "pytest", "test/gpu/real_cupy", *options
    output = null.run_command(*command, timeout=900)
    return output, set((scratch / "used-names").read_text().split())


def test_they_pass(suite):
    summary = suite[0].splitlines()[-1]
    assert " passed" in summary
    assert "skipped" not in summary


def names_from_cupy(source):
    """Such as `exp` for `backend.xp.exp` and for the formulas' `_ufunc("exp")`."""

    def last_name(node):
        return getattr(node, "id", None) or getattr(node, "attr", None)

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and last_name(node.value) in CUPYS_MODULES:
            yield node.attr
        elif isinstance(node, ast.Call) and last_name(node.func) == formulas._ufunc.__name__:
            yield ast.literal_eval(node.args[0])


def test_they_use_every_name_that_our_source_takes_from_cupy(suite):
    files = (ROOT / "singa").rglob("*.py")
    ours = {name: path.name for path in files for name in names_from_cupy(path.read_text("utf-8"))}
    assert {"arccos", "UnownedMemory", "memGetInfo", "where"} <= ours.keys()
    untested = ours.keys() - suite[1] - vars(cuda).keys()  # Our own module is `cuda` too.
    assert {name: ours[name] for name in untested} == {}, "add a case to test/gpu/real_cupy"
