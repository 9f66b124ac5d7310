"""The type information that ships: stubs that match the compiled modules, and the public names."""

import importlib
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.devices import require_module
from support.public import public_names

ROOT = Path(__file__).resolve().parents[1]

# Reading other libraries' types would take most of the time.
SETTINGS = """
[mypy]
strict = True
cache_dir = /dev/null
[mypy-numpy.*,mpi4py.*,PIL.*,onnx.*,google.*,safetensors.*,huggingface_hub.*,matplotlib.*]
follow_imports = skip
follow_imports_for_stubs = True
"""
ONLY_THE_CORE = """
[mypy-singa.*]
follow_imports = skip
[mypy-singa._core.*]
follow_imports = normal
"""

UNSTUBBED = r"""
.*\.__(test|pyx_capi)__  # Cython's own.
singa\._core\.(?!tensor\.)\w+\.(k[A-Z]\w+|NUMPY_TYPES)  # Imported from `tensor`.
.*\.HostBlock\.__(init|buffer)__  # Slots, which have no signature at run time.
singa\._core\.(cudnn\.Descriptor|dnnl\.(Layout|Primitive|Reorder))  # Used by no other module.
singa\._core\.(block_cache\.(Bin|Block)|channels\.(Gradient|Grid|Signs)|cudnn\.plans)  # Nor these.
singa\._core\.(channels|multi_tensor)\.BLOCK_THREADS  # Imported from `driver`.
"""

COLLECT = """
import sys
from setuptools import Distribution
from setuptools.config.pyprojecttoml import apply_configuration

project = apply_configuration(Distribution({"script_name": "setup.py"}), "pyproject.toml")
project.get_command_obj("build_py").build_lib = sys.argv[1]
project.run_command("build_py")
"""


def python(*arguments, cwd, **variables):
    command, env = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """What setuptools puts in a wheel, less the compiled modules."""
    require_module("setuptools")
    folder = tmp_path_factory.mktemp("site")
    result = python("-c", COLLECT, folder, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return folder


def test_a_wheel_has_the_marker_and_a_stub_for_each_compiled_module(installed):
    assert (installed / "singa/py.typed").exists()
    stubs = {path.stem for path in installed.glob("singa/_core/*.pyi")}
    assert stubs == {path.stem for path in ROOT.glob("src/*/*.pyx")} != set()


def test_a_copy_without_the_compiled_modules_says_so(installed):
    result = python("-m", "singa", "doctor", cwd=installed)
    assert "is not built for this Python" in result.stderr


def test_the_stubs_match_the_compiled_modules(tmp_path):
    require_module("mypy")
    settings, allowed = tmp_path / "mypy.ini", tmp_path / "allowed"
    settings.write_text(SETTINGS + ONLY_THE_CORE)
    allowed.write_text(UNSTUBBED)
    options = "--mypy-config-file", settings, "--allowlist", allowed, "--ignore-unused-allowlist"
    lenient = "--ignore-disjoint-bases", "--ignore-positional-only"
    result = python("-m", "mypy.stubtest", "singa._core", *options, *lenient, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def is_from_onnx(name):
    return getattr(pkgutil.resolve_name(name), "__module__", "").split(".")[0] == "onnx"


def test_a_typed_script_sees_every_public_name_and_no_other(installed, tmp_path):
    require_module("mypy")
    names = [f"singa.{module}.{name}" for module, each in public_names().items() for name in each]
    lazy = "singa.checkpoint.save", "singa.opt.DistOpt", "singa.autograd.Conv2d"
    assert {*lazy, "singa.singa_wrap.NcclIdHolder", "singa.zoo.resnet18"} <= set(names)
    names += ["singa.autograd.Layer", "singa.autograd.training", "singa.singa_wrap.USE_CUDA"]
    served = importlib.import_module("singa")._ON_FIRST_USE
    imports = ["singa", *(f"singa.{module}" for module in public_names() if module not in served)]
    typos = [f"singa.{module}misspelt" for module in ("", "autograd.", "opt.", "singa_wrap.")]
    lines = [f"import {each}" for each in imports] + [f"reveal_type({each})" for each in names]
    lines += [f"{each}  # type: ignore[attr-defined]" for each in typos]  # Unused, it is an error.
    (tmp_path / "script.py").write_text("\n".join(lines))
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    result = python("-m", "mypy", "script.py", cwd=tmp_path, PYTHONPATH=str(installed))
    *notes, summary = result.stdout.splitlines()
    assert summary.startswith("Success"), [each for each in notes if "Revealed" not in each]
    untyped = [name for name, note in zip(names, notes, strict=True) if note.endswith('"Any"')]
    assert not [name for name in untyped if not is_from_onnx(name)]
