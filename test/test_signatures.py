"""Every name in SINGA's two eras exists here, and takes the arguments that it took there."""

import ast
import importlib
import inspect
import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

SIGNATURES = json.loads((Path(__file__).parent / "golden/signatures.json").read_text())

LEFT_OUT = {
    "sonnx.*": "ONNX is not offered",
    "layer.LayerMeta*": "a metaclass behind lazy initialisation, which __init_subclass__ does here",
    "model.ModelMeta*": "a metaclass behind graph recording",
    "module.Graph*": "a metaclass behind graph recording",
    "layer.Layer.__getattr__": "sub-layers are ordinary attributes here, so it has nothing to do",
    "utils.post_order_recursive": "a part of the ONNX exporter",
    "opt.Optimizer.load": "it did nothing; set_states does the job",
    "opt.Optimizer.save": "it did nothing; get_states does the job",
}

DIFFERENT = {
    ("classic", "device.create_cuda_gpu"): "the default device changes only on request",
    ("classic", "device.create_cuda_gpu_on"): "the default device changes only on request",
}

# Python and the engine call these, always by position.
POSITIONAL = re.compile(r"tensor\.Tensor\.__(?!init)\w+__|autograd\.\w+\.forward")

ENTRIES = [
    (era, f"{module}.{name}", declared)
    for era, modules in SIGNATURES.items()
    for module, names in modules.items()
    for name, declared in names.items()
]


def is_left_out(name):
    return any(fnmatchcase(name, pattern) for pattern in LEFT_OUT)


def find(name):
    module, *path = name.split(".")
    found = importlib.import_module(f"singa.{module}")
    for attribute in path:
        found = getattr(found, attribute)
    return found


def literal(node):
    try:
        return ast.literal_eval(node)
    except ValueError:
        return inspect.Parameter.empty


def mismatch(ours, declared, by_keyword=True):
    """Why a call that suits the declaration would not suit ours, or would mean something else."""
    theirs = ast.parse(f"def f{declared}: pass").body[0].args
    names, keywords = [each.arg for each in theirs.args], [each.arg for each in theirs.kwonlyargs]
    required = len(names) - len(theirs.defaults)
    bound = inspect.ismethod(ours) or names[:1] in (["self"], ["cls"])
    if inspect.ismethod(ours) and names[:1] in (["self"], ["cls"]):
        names, required, bound = names[1:], required - 1, False
    signature = inspect.signature(ours)
    calls = [(names, keywords), (names[:required], [])]
    if by_keyword:
        calls.append((names[:bound], names[bound:]))
    for positional, named in calls:
        try:
            binder = signature.bind_partial if theirs.vararg or theirs.kwarg else signature.bind
            arguments = binder(*positional, **{name: name for name in named}).arguments
        except TypeError as error:
            return f"{error} in {signature}"
        for name, value in arguments.items():
            if isinstance(value, str) and name != value and name in names and value in arguments:
                return f"{value} is out of place in {signature}"
    defaults = zip(names[required:] + keywords, theirs.defaults + theirs.kw_defaults, strict=True)
    for name, node in defaults:
        mine = signature.parameters.get(name)
        stated = mine and mine.default is not None and literal(node) is not inspect.Parameter.empty
        if stated and literal(node) not in (mine.default, [], {}) and literal(node) is not None:
            return f"{name} defaults to {mine.default!r}"
    return None


def problem(era, name, declared):
    try:
        ours = find(name)
    except (AttributeError, ImportError):
        return "it is missing"
    if declared.startswith("class("):
        return None if inspect.isclass(ours) else "it is not a class"
    declared = re.sub("^(class|static)method", "", declared)
    if declared.startswith("(") and (era, name) not in DIFFERENT:
        return mismatch(ours, declared, not POSITIONAL.fullmatch(name))
    return None


@pytest.mark.parametrize(
    "module", sorted({name.split(".")[0] for _, name, _ in ENTRIES} - {"sonnx"})
)
def test_module(module):
    problems = [
        f"{era} {name}{declared}: {why}"
        for era, name, declared in ENTRIES
        if name.startswith(f"{module}.") and not is_left_out(name)
        if (why := problem(era, name, declared))
    ]
    assert not problems, "\n".join(problems)


def test_what_is_listed_as_left_out_is():
    for pattern in LEFT_OUT:
        found = [problem(*entry) for entry in ENTRIES if fnmatchcase(entry[1], pattern)]
        assert set(found) == {"it is missing"}, pattern


@pytest.mark.parametrize(
    "ours", [lambda a: 0, lambda a, c=1: 0, lambda b, a=1: 0, lambda a, b: 0, lambda a, b=2: 0]
)
def test_the_comparison_can_fail(ours):
    assert mismatch(ours, "(a, b=1)")
    assert not mismatch(lambda a, b=1, extra=None: 0, "(a, b=1)")
