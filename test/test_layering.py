"""Imports point down: a part of the package uses only those in the tiers before its own."""

import ast
import graphlib
import re
from functools import cache
from pathlib import Path

import pytest

import singa

PACKAGE = Path(singa.__file__).parent
TIERS = [
    ["errors", "_core", "_io", "_runtime", "profiling"],
    ["backend"],
    ["device"],
    ["ops"],
    ["tensor", "initializer", "state"],
    ["dist"],
    ["autograd"],
    ["layer"],
    ["_portable"],
    ["opt"],
    ["model", "checkpoint"],
    ["datasets", "snapshot", "proto", "data", "image_tool", "utils"],
    ["sonnx", "zoo", "doctor"],
    ["singa_wrap", "compat", "module", "optimizer", "__main__"],
]
TIER = {part: tier for tier, parts in enumerate(TIERS) for part in parts}


def imported(node, module):
    """Dotted names, less those that only a type checker or `autograd.__getattr__` imports."""
    match node:
        case ast.If(test=ast.Name("TYPE_CHECKING")):
            return
        case ast.FunctionDef(name="__getattr__") if module == "autograd/__init__.py":
            return
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        case ast.Call(args=[ast.Constant(str(name))]) if "import_module" in ast.unparse(node.func):
            yield name
    for child in ast.iter_child_nodes(node):
        yield from imported(child, module)


@cache
def imports_of(path):
    return set(imported(ast.parse(path.read_text()), path.relative_to(PACKAGE).as_posix()))


def parts_in(names):
    return {name.split(".")[1] for name in names if name.startswith("singa.")}


def test_every_part_has_a_tier():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {*TIER, "__init__"}


@pytest.mark.parametrize("part", TIER)
def test_imports_point_down(part):
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert paths
    for path in paths:
        assert not {each for each in parts_in(imports_of(path)) if TIER[each] > TIER[part]}, path


def test_the_compiled_core_imports_nothing_above_it():
    sources = "".join(path.read_text() for path in Path(__file__).parents[1].glob("src/*/*.pyx"))
    used = re.findall(r"^\s*(?:from|c?import) singa(?:\.| import )(\w+)", sources, re.MULTILINE)
    assert {TIER[each] for each in used} == {0}


def modules():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        found[name.removesuffix(".__init__")] = path
    return found


@cache
def dependencies():
    """The modules that each one imports, at its top or in a function."""
    paths, found = modules(), {}
    for module, path in paths.items():
        used = {name if name in paths else name.rpartition(".")[0] for name in imports_of(path)}
        found[module] = used & paths.keys() - {module}
    return found


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(dependencies()).prepare()


DIST_TIERS = [
    ["control"],
    ["launch"],
    ["transport"],
    ["job", "uneven", "staging", "collectives", "objects", "host", "advice"],
    ["step"],
    ["api"],
    ["strategies"],
    ["communicator"],
]


def test_imports_point_down_inside_dist():
    tiers = {part: tier for tier, parts in enumerate(DIST_TIERS) for part in parts}
    inside = {
        module: [tiers[each.split(".")[2]] for each in used if each.startswith("singa.dist.")]
        for module, used in dependencies().items()
        if module.startswith("singa.dist.")
    }
    assert inside
    for module, used in inside.items():
        assert max(used, default=0) <= tiers[module.split(".")[2]], module


def test_no_back_end_imports_device_even_for_types():
    assert not [
        path for path in PACKAGE.glob("backend/**/*.py") if "singa.device" in path.read_text()
    ]
