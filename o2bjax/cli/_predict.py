"""`o2bjax predict`."""

from pathlib import Path
from typing import Annotated

import tyro

from o2bjax.cli._reading import INFERRED, Columns, ReadingFlags, named


def predict(
    model: Annotated[Path, tyro.conf.arg(metavar="MODEL")],
    file: Annotated[Path, tyro.conf.arg(metavar="FILE")],
    /,
    out: Annotated[Path, tyro.conf.arg(metavar="CSV")],
    keep: Columns = (),
    stream: tyro.conf.FlagCreatePairsOff[bool] = False,
    reading: ReadingFlags = INFERRED,
) -> None:
    """Write a model's prediction for each row of a file.

    Args:
        model: A file from `o2bjax fit`.
        file: The rows. Columns are matched by name, and a table's label column may be absent. The model knows which
            are its label and its categories, so --label and --categorical are refused.
        out: The CSV file to write.
        keep: Columns to copy into the answers, such as an identifier.
        stream: Read the file in chunks, so that it may be larger than memory. Its labels are not scored.
    """
    from o2bjax.models import predict_file

    predict_file(model, file, out, reading.options() | {"keep": named(keep)}, stream)
