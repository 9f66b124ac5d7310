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
    "sonnx.SingaRep.get_s": "a step of SINGA's interpreter, whose behaviour is not described",
    "sonnx.SingaRep.handle_special_ops": "likewise",
    "layer.LayerMeta*": "a metaclass behind lazy initialisation, which __init_subclass__ does here",
    "model.ModelMeta*": "a metaclass behind graph recording",
    "module.Graph*": "a metaclass behind graph recording",
    "layer.Layer.__getattr__": "all sub-layers are ordinary attributes here",
    "utils.post_order_recursive": "a walk over the graph, which no known program calls",
    "opt.Optimizer.load": "current SINGA dropped it; set_states does the job",
    "opt.Optimizer.save": "current SINGA dropped it; get_states does the job",
}

DIFFERENT = {
    ("classic", "sonnx.SingaRep.__init__"): "prepare makes it, from the parts of current SINGA",
    ("classic", "device.create_cuda_gpu"): "the default device changes only on request",
    ("classic", "device.create_cuda_gpu_on"): "the default device changes only on request",
}

# Where the eras put different parameters at one position: the classic name, and ours.
SHARED_POSITIONS = {
    ("odd_padding", "pad_mode"),
    ("ratio", "seed"),
    ("config", "lr"),
    ("y", "x"),
    ("inputs", "x"),
    ("opset_version", "device"),
}

# Defaults that we spell as None: an empty dict, padding without effect, and a hint about speed.
NONE_FOR = {"aux_states", "odd_padding", "threshold"}

# Python and the engine call these, always by position.
POSITIONAL = re.compile(r"tensor\.Tensor\.__(?!init)\w+__|autograd\.\w+\.forward")

BOUND_BY_HAND = ".Linear.__init__", ".Conv2d.__init__", ".SeparableConv2d.__init__"
UNUSUAL = {
    "in_features": 4, "out_features": 6, "in_channels": 4, "out_channels": 6, "nb_kernels": 6,
    "kernel_size": 3, "stride": 5, "padding": 7, "dilation": 8, "group": 2, "bias": False,
    "pad_mode": "SAME_UPPER", "activation": "RELU",
}  # fmt: skip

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
            misplaced = isinstance(value, str) and name != value and value in signature.parameters
            if misplaced and (value, name) not in SHARED_POSITIONS:
                return f"{value} is out of place in {signature}"
    defaults = zip(names[required:] + keywords, theirs.defaults + theirs.kw_defaults, strict=True)
    for name, node in defaults:
        mine, due = signature.parameters.get(name), literal(node)
        if not mine or due is inspect.Parameter.empty or (name in NONE_FOR and not mine.default):
            continue
        if mine.default != due and (mine.default, due) != ((), []):
            return f"{name} defaults to {mine.default!r}"
    return None


def holds(name, ours, expression):
    """Whether a constant has its value, and an alias is what it stands for."""
    due = literal(ast.parse(expression, mode="eval").body)
    if due not in (inspect.Parameter.empty, ...):
        return name.endswith(("_count", ".training")) or ours == due  # Those change as tests run.
    if re.fullmatch(r"(layer\.)?\w+", expression):
        return ours is find(
            expression if "." in expression else f"{name.split('.')[0]}.{expression}"
        )
    return True


def unhonoured(kind, declared):
    """These constructors take `*args`, so only calling them shows what they accept."""
    theirs = ast.parse(f"def f{declared}: pass").body[0].args
    names = [each.arg for each in theirs.args[1:]]
    keywords = [each.arg for each in theirs.kwonlyargs]
    optional = names[len(names) - len(theirs.defaults) :] + keywords
    defaults = dict(zip(optional, map(literal, theirs.defaults + theirs.kw_defaults), strict=True))
    given = {name: UNUSUAL[name] for name in names + keywords}
    required = {name: value for name, value in given.items() if name not in defaults}
    for made, due in (
        (kind(**given), given),
        (kind(*(given[name] for name in names), **{name: given[name] for name in keywords}), given),
        (kind(**required), required | defaults),
    ):
        for name, value in due.items():
            held = getattr(made, name if hasattr(made, name) else "nb_kernels")
            if held not in (value, (value,) * 2, (value,) * 4):
                return f"{name} became {held!r}"
    return None


def problem(era, name, declared):
    try:
        ours = find(name)
    except (AttributeError, ImportError):
        return "it is missing"
    if declared.startswith("class("):
        if not inspect.isclass(ours):
            return "it is not a class"
        module, bases = name.split(".")[0], re.findall(r"[(,] ?([\w.]+)(?=[,)])", declared)
        paths = [
            base if "." in base else f"{module}.{base}"
            for base in bases
            if base not in ("object", "dict")
        ]
        if "dict" in bases and not issubclass(ours, dict):
            return "it is no dict"
        return next(
            (f"it is no {path}" for path in paths if not issubclass(ours, find(path))), None
        )
    if declared.startswith("= "):
        return None if holds(name, ours, declared[2:]) else f"it is {ours!r}"
    method = name.split(".")[-1]
    if method != "__init__" and ours is getattr(object, method, None):
        return "only object has it"
    if name.endswith(BOUND_BY_HAND):
        return unhonoured(find(name.removesuffix(".__init__")), declared)
    declared = re.sub("^(class|static)method", "", declared)
    if declared.startswith("(") and (era, name) not in DIFFERENT:
        return mismatch(ours, declared, not POSITIONAL.fullmatch(name))
    return None


@pytest.mark.parametrize("module", sorted({name.split(".")[0] for _, name, _ in ENTRIES}))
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
    "ours",
    [
        lambda a: 0,
        lambda a, c=1: 0,
        lambda b, a=1: 0,
        lambda a, b: 0,
        lambda a, b=2: 0,
        lambda a, b=None: 0,
        lambda a, c=1, b=1: 0,
    ],
)
def test_the_comparison_can_fail(ours):
    assert mismatch(ours, "(a, b=1)")
    assert not mismatch(lambda a, b=1, extra=None: 0, "(a, b=1)")


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("layer.ReLU", "class(Pooling2d)"),
        ("tensor.int32", "= 1"),
        ("autograd.Linear", "= layer.Gemm"),
        ("layer.ReLU.__lt__", "(self, value)"),
        ("layer.Linear.__init__", "(self, out_features, in_features)"),
    ],
)
def test_a_wrong_declaration_is_noticed(name, declared):
    assert problem("current", name, declared)
