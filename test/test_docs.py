"""The manual's samples run, its links resolve, and its lists are complete.

A page's python blocks run in order as one script, in an empty folder, on the CPU. A block that
cannot run has `<!-- sketch -->` on the line before it, and is only parsed.
"""

import ast
import importlib
import inspect
import re
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest
from support import jobs
from support.public import public_names

from singa import autograd, layer
from singa.doctor import variables

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(<!-- sketch -->\n)? *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


def blocks(page, sketches=False):
    """Each python block's first line, counted from 0, and its code."""
    text = read(page)
    return [
        (text.count("\n", 0, found.start(3)), inspect.cleandoc(f"\n{found[3]}") + "\n")
        for found in FENCE.finditer(text)
        if found[2] == "python" and bool(found[1]) == sketches
    ]


def run(samples, folder, monkeypatch, launcher=()):
    """A traceback has the page's line numbers."""
    script = ""
    for line, code in samples:
        script += "\n" * (line - script.count("\n")) + code
    (folder / "page.py").write_text(script, encoding="utf-8")
    (folder / "empty").mkdir()
    monkeypatch.chdir(folder / "empty")
    command = [*launcher, sys.executable, "-W", "error::DeprecationWarning", folder / "page.py"]
    status, output = jobs.run(command, SINGA_DEVICE="cpu", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    assert status == 0, output
    return output


def accuracies(output):
    return {int(n): float(a) for n, a in re.findall(r"World of (\d): accuracy ([\d.]+)%", output)}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_the_samples_run(page, tmp_path, monkeypatch):
    output = run(blocks(page), tmp_path, monkeypatch)
    if page == "docs/tutorial.md":
        assert accuracies(output).keys() == {1, 2}
        assert min(accuracies(output).values()) > 80


def test_the_sample_transport_sums_between_ranks(tmp_path, monkeypatch):
    samples = [*blocks("docs/extending.md"), (0, "print(np.asarray(t)[0], end=';')")]
    assert run(samples, tmp_path, monkeypatch, jobs.mpiexec(2)).count("11.0") == 2


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, sketches=True)])
def test_the_sketches_are_python(page):
    for line, code in blocks(page, sketches=True):
        assert ast.parse("\n" * line + code, page).body


def anchors(page):
    """As GitHub makes them."""
    found = []
    for heading in re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE):
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        found.append(anchor)
        yield f"{anchor}-{found.count(anchor) - 1}" if found.count(anchor) > 1 else anchor


def links(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = unquote(target).partition("#")
            yield ((ROOT / page).parent / (path or Path(page).name)).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = [
        (path, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_every_page_can_be_reached_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        linked = {path for path, _ in links(page) if path.suffix == ".md" and path.exists()}
        reached += linked - set(reached)
    assert {ROOT / page for page in PAGES} <= set(reached)


def sections(page):
    """By heading; the opening is under the empty one."""
    parts = ["", *re.split(r"^## (.+)$", prose(page), flags=re.MULTILINE)]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_the_page_of_variables_lists_exactly_those_of_the_source():
    sources = [*ROOT.glob("singa/**/*.py"), *ROOT.glob("src/*/*.pyx")]
    reading = r"environ\b|getenv|launch\.base import number"
    texts = [text for path in sources if re.search(reading, text := read(path))]
    used = set(re.findall(r'"([A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+)"', "".join(texts)))
    used |= set(re.findall(r"SINGA_TEST_\w+", "".join(map(read, ROOT.glob("test/**/*.py")))))
    page = sections("docs/environment.md")
    del page["Other libraries'"]
    assert set(re.findall(r"`([A-Z]\w*_\w+)`", "".join(page.values()))) == used
    assert set(re.findall(r"`(SINGA_\w+)`", page[""])) == set(variables.READERS)


def is_covered_by_the_rule(name):
    """The one that docs/api.md states for autograd, after "Not listed"."""
    value = getattr(autograd, name)
    is_operator = isinstance(value, type) and issubclass(value, autograd.Operator)
    return is_operator or value is getattr(layer, name, None)


def mentions(text):
    """Each name in code font, with the parameters that are written after it."""
    for name, parameters in re.findall(r"`(\.?\w+)(?:\(([\w, ]*)\))?`", text):
        yield name, re.findall(r"\w+", parameters)


def test_the_api_has_a_section_for_each_public_module():
    assert set(sections("docs/api.md")) == {"", *public_names()}


@pytest.mark.parametrize("module", public_names())
def test_the_api_has_every_public_name(module):
    listed = {name for name, _ in mentions(sections("docs/api.md")[module])}
    left_out = set(public_names()[module]) - listed
    if module == "autograd":
        left_out = {name for name in left_out if not is_covered_by_the_rule(name)}
    assert not left_out


@pytest.mark.parametrize("module", public_names())
def test_what_the_api_lists_exists_with_those_parameters(module):
    holder = owner = importlib.import_module(f"singa.{module}")
    for line in sections("docs/api.md")[module].splitlines():
        in_table = line.startswith("|")
        if heading := re.match(r"\| `(\w+)` \| Purpose", line):
            owner = getattr(holder, heading[1])
        for name, parameters in mentions(line.split("|")[1] if in_table else line):
            if in_table or parameters:
                found = getattr(owner if name[0] == "." else holder, name.lstrip("."))
                if parameters:
                    real = [
                        each for each in inspect.signature(found).parameters if each in parameters
                    ]
                    assert real == parameters, name
