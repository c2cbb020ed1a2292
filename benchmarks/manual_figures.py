"""Runs the examples of the manual's pages that draw something, and copies their plots to docs/figures."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from common import DOCS, FIGURES

if __name__ == "__main__":
    for page in "comparing.md", "games.md":
        blocks = re.findall(r"^```python\n(.*?)^```$", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            exec("\n".join(blocks), {})
            for plot in Path().glob("*.png"):
                shutil.copyfile(plot, FIGURES / plot.name)
