import ast
import subprocess
import sys
from pathlib import Path

import o2bjax

LAYERS = """_settings _numerics _tally _files domains weights losses learners conversions certificates optax_adapter
engine testing linear_model datasets models experiments cli __main__""".split()  # noqa: SIM905


def test_imports_run_one_way():
    root, upward = Path(o2bjax.__file__).parent, []
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        rank = LAYERS.index(path.relative_to(root).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("o2bjax"):
                parts = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward += [(path.name, part) for part in parts if part in LAYERS[rank + 1 :]]
    assert upward == []


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    script = """
import os, sys, jax, optax, chex
before = dict(jax.config.values), dict(os.environ), set(sys.modules)
import o2bjax
assert before[:2] == (dict(jax.config.values), dict(os.environ))
print(*{name.split(".")[0] for name in set(sys.modules) - before[2]} - sys.stdlib_module_names)
"""
    assert set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) <= {"o2bjax", "jax"}
