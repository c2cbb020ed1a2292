"""The manual's examples run, its links lead somewhere, and its API reference is complete."""

import doctest
import importlib
import inspect
import json
import re
import sys
import types
from pathlib import Path

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest

import o2bjax

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK_PAGES = "README", "extending"  # The other pages make runs of a realistic length.
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
MODULES = [
    "certificates",
    "constraints",
    "datasets",
    "domains",
    "learners",
    "linear_model",
    "losses",
    "models",
    "oracles",
    "penalties",
    "testing",
    "weights",
]
FENCE = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(page):
    """The page's Python blocks, each padded so that a traceback gives its lines in the page."""
    text = page.read_text(encoding="utf-8")
    blocks = (block for block in FENCE.finditer(text) if block["language"] == "python")
    return ["\n" * text.count("\n", 0, block.start("code")) + block["code"] for block in blocks]


def prose(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        text = "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] != "code")
    return FENCE.sub("", text)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def can_import(name):
    try:
        importlib.import_module(name)
    except ImportError:
        return False
    return True


def entry_points():
    """Every public function, and the estimators."""
    for module in map(importlib.import_module, ["o2bjax", *(f"o2bjax.{name}" for name in MODULES)]):
        members = (getattr(module, name) for name in module.__all__)
        yield from (each for each in members if inspect.isfunction(each) or hasattr(each, "fit"))


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor.startswith("o2bjax.") or anchor in anchors(target))


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.stem not in QUICK_PAGES)) for page in PAGES if examples(page)],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, script.__name__, script)  # dataclasses and pickle look classes up there
    try:
        for code in examples(page):
            if "import nnx" in code and not can_import("flax.nnx"):
                continue  # It imports private names of JAX, so it can be unusable for a while after a JAX release.
            with jax.numpy_rank_promotion("allow"):  # The examples broadcast, as users' own code does.
                exec(compile(code, page, "exec"), vars(script))
    finally:
        plt.close("all")


@pytest.mark.parametrize("entry_point", [*entry_points(), o2bjax.Method], ids=lambda each: each.__name__)
def test_an_entry_point_has_an_example_that_runs(entry_point, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(entry_point.__doc__, {}, entry_point.__name__, None, None)
    outcome = doctest.DocTestRunner(verbose=False).run(example)
    assert outcome.attempted and not outcome.failed


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda page: page.name)
def test_relative_links_and_images_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if ":" not in link and not resolves(page, link)] == []


def test_the_api_reference_has_every_public_name():
    """An entry for a module stands for all the names in its `__all__`."""
    listed = set(re.findall(r"^::: o2bjax\.(\w+)$", prose(ROOT / "docs/api.md"), re.MULTILINE))
    assert listed == set(o2bjax.__all__) - {"__version__"} | set(MODULES)


@pytest.mark.parametrize("module", ["o2bjax", *(f"o2bjax.{name}" for name in MODULES)])
def test_public_classes_and_functions_have_docstrings(module):
    """The reference silently leaves out whatever has none."""
    module = importlib.import_module(module)
    members = {name: getattr(module, name) for name in module.__all__}
    documented = {name: member.__doc__ for name, member in members.items() if callable(member)}
    # A dataclass or a named tuple without a docstring is given its signature as one.
    assert [name for name, doc in documented.items() if not doc or doc.startswith(f"{name}(")] == []
