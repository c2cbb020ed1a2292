"""The rules of docs/architecture.md: which way imports run, what is private, and one meaning for each name."""

import ast
import collections
import subprocess
import sys
from pathlib import Path

import o2bjax

ROOT = Path(o2bjax.__file__).parent
# A module belongs to the longest of these names that it starts with.
LAYERS = """_settings _numerics _random _inputs _tally _files _csv _threads _prefetch tracing
domains constraints penalties weights losses
oracles learners
conversions certificates optax_adapter engine.loop engine.data engine driver._fingerprint driver.readers
driver comparison solver._status solver._results solver.problem solver.interior solver.bundle solver.linear.problem
solver.linear.passes solver.linear.stages solver.linear solver testing linear_model
datasets datasets.tables datasets.formats
datasets._read datasets.__init__ models experiments.config
experiments.problems experiments._hooks experiments._trials
experiments._wealth experiments.output experiments cli __main__""".split()  # noqa: SIM905
MOST_FILES = 14


def dotted(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


TREES = {dotted(path): ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.rglob("*.py")}


def imports(tree):
    """The full name, less the package's own, of everything that a module imports from the package."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "o2bjax":
            yield from (f"{node.module}.{alias.name}".removeprefix("o2bjax.") for alias in node.names)


def rank(name):
    return LAYERS.index(max((layer for layer in LAYERS if f"{name}.".startswith(f"{layer}.")), key=len))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_imports_run_one_way():
    edges = [(module, name) for module, tree in TREES.items() if module != "__init__" for name in imports(tree)]
    assert len(edges) > 100
    assert [edge for edge in edges if edge[1] != "__version__" and rank(edge[1]) > rank(edge[0])] == []


def test_a_private_name_is_imported_only_in_its_folder_and_below():
    def may_see(module, name):
        parts = name.split(".")
        return all(module.split(".")[:depth] == parts[:depth] for depth, part in enumerate(parts) if is_private(part))

    def is_sibling(module, name):
        return module.split(".")[:-1] == name.split(".")[:-2]

    edges = [(module, name) for module, tree in TREES.items() for name in imports(tree)]
    assert [edge for edge in edges if not may_see(*edge) and not is_sibling(*edge)] == []


def test_a_private_attribute_is_used_only_in_the_package_that_defines_it():
    defined, used = collections.defaultdict(set), set()
    for module, tree in TREES.items():
        package = module.partition(".")[0]
        for node in ast.walk(tree):
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            if isinstance(node, ast.FunctionDef) or (is_stored and isinstance(node, ast.Name | ast.Attribute)):
                defined[getattr(node, "name", None) or getattr(node, "id", None) or node.attr].add(package)
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                used.add((package, node.attr))
    # `Settings` lends its checks to every subclass, and names that nothing here defines are those of named tuples.
    owners = {use: defined[use[1]] for use in used if defined[use[1]] and "_settings" not in defined[use[1]]}
    assert [use for use, packages in owners.items() if use[0] not in packages] == []


def test_no_two_classes_share_a_name():
    classes = [node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(classes).items() if count > 1] == [
        "Clipped"
    ]  # A learner and an oracle.


def test_no_folder_but_the_learners_is_crowded():
    sizes = collections.Counter(module.rpartition(".")[0] for module in TREES)
    assert {folder for folder, size in sizes.items() if size > MOST_FILES} <= {"learners"}


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    script = """
import os, sys, jax, optax, chex
before = dict(jax.config.values), dict(os.environ), set(sys.modules)
import o2bjax
assert before[:2] == (dict(jax.config.values), dict(os.environ))
print(*{name.split(".")[0] for name in set(sys.modules) - before[2]} - sys.stdlib_module_names)
"""
    assert set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) <= {"o2bjax", "jax"}
