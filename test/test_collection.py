"""pytest and ruff pass over some folders, such as any that is named `dist`, and say nothing."""

import re
import shutil
import sys
from pathlib import Path

from support import jobs
from support.devices import missing

ROOT = jobs.TESTS.parent

# pytest's own walk from its configuration, but with no test module imported, which would be slow.
LIST_MODULES = """if True:
    import os, sys, pytest

    class Listing:
        @pytest.hookimpl(tryfirst=True)
        def pytest_make_collect_report(self, collector):
            if isinstance(collector, pytest.Module):
                print("module", collector.path)
                return pytest.CollectReport(collector.nodeid, "passed", None, [])

    os.chdir(sys.argv[1])
    pytest.main(["--collect-only", "-qs", "-p", "no:cacheprovider"], [Listing()])
"""


def test_pytest_collects_every_file_that_has_tests():
    _, output = jobs.run([sys.executable, "-c", LIST_MODULES, ROOT], PYTEST_ADDOPTS="")
    collected = set(map(Path, re.findall(r"^module (.*)", output, re.MULTILINE)))
    has_tests = re.compile(r"^(def test|class Test[A-Z])", re.MULTILINE).search
    written = {path for path in jobs.TESTS.rglob("*.py") if has_tests(path.read_text("utf-8"))}
    assert collected == written, output


def test_ruff_checks_every_source_file():
    ruff = shutil.which("ruff", path=Path(sys.executable).parent) or missing("ruff")
    checked = set(map(Path, jobs.run([ruff, "check", "--show-files", ROOT])[1].splitlines()))
    folders = "singa", "test", "benchmarks"
    assert {path for folder in folders for path in (ROOT / folder).rglob("*.py")} - checked == set()
