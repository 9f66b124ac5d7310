"""What counts as the public interface."""

import ast
import importlib
import inspect
from functools import cache
from pathlib import Path

import singa

INTERNAL = {"backend", "compat", "doctor", "ops", "profiling", "proto"}


def public_modules():
    package = Path(singa.__file__).parent
    files = [
        *package.glob("[!_]*.py"),
        *(each.parent for each in package.glob("[!_]*/__init__.py")),
    ]
    return sorted({each.stem for each in files} - INTERNAL)


def defined_in(module):
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign):
            stored = (each for target in node.targets for each in ast.walk(target))
            yield from (each.id for each in stored if isinstance(each, ast.Name))


@cache
def public_names():
    """Of each module: its `__all__`, or else what it defines, less names that start with `_`."""
    modules = {name: importlib.import_module(f"singa.{name}") for name in public_modules()}
    return {
        name: sorted({n for n in getattr(each, "__all__", defined_in(each)) if n[0] != "_"})
        for name, each in modules.items()
    }
