"""`o2bjax run`."""

from pathlib import Path
from typing import Annotated

import tyro

from o2bjax.cli._reading import INFERRED, ReadingFlags


def run(
    config: Annotated[Path | None, tyro.conf.arg(metavar="CONFIG")] = None,
    /,
    data: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None,
    steps: Annotated[int | None, tyro.conf.arg(metavar="N")] = None,
    seeds: Annotated[int | None, tyro.conf.arg(metavar="N")] = None,
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None,
    reading: ReadingFlags = INFERRED,
) -> None:
    """Run an experiment, and measure each method's gap beside its guarantee.

    Args:
        config: A TOML file. By default, online gradient descent on the hinge loss.
        data: A LIBSVM file or a table, in place of the config's data.
        steps: The longest horizon, in place of the config's.
        seeds: The number of runs at each horizon, in place of the config's.
        out: The folder for results; by default a new one under results/. An unfinished run there carries on.
    """
    from o2bjax.experiments import load_config, run_experiment

    settings = load_config(config, steps=steps, seeds=seeds, data=data, reading=reading.options())
    run_experiment(settings, "hinge" if config is None else config.stem, out)
