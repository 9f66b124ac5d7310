"""Tests skip for want of a GPU or an optional tool. In CI only a missing GPU is an excuse."""

import importlib
import os

import pytest

from singa import device


def missing(what):
    if os.environ.get("SINGA_TEST_REQUIRE_ALL") == "1":
        pytest.fail(f"{what} is missing")
    pytest.skip(f"{what} is missing", allow_module_level=True)


def require_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(name)


def require_gpu():
    if not device.get_num_gpus():
        pytest.skip("no GPU")
