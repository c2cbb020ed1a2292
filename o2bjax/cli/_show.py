"""`o2bjax show`."""

from pathlib import Path
from typing import Annotated

import tyro


def show(model: Annotated[Path, tyro.conf.arg(metavar="MODEL")], /, top: int = 20) -> None:
    """Print a model's settings, certificate, scores, columns and largest coefficients.

    Args:
        model: A file from `o2bjax fit`.
        top: How many coefficients to print.
    """
    from o2bjax.models import describe, load

    print(describe(load(model), top))
