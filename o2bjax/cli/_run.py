"""`o2bjax run`."""

from pathlib import Path
from typing import Annotated

import tyro

from o2bjax.cli._reading import INFERRED, NO_ROLES, ReadingFlags, RoleFlags

_Files = Annotated[tyro.conf.UseAppendAction[tuple[Path, ...]], tyro.conf.arg(metavar="FILE")]


def run(
    config: Annotated[Path | None, tyro.conf.arg(metavar="CONFIG")] = None,
    /,
    data: _Files = (),
    test: _Files = (),
    steps: Annotated[int | None, tyro.conf.arg(metavar="N")] = None,
    epochs: Annotated[float | None, tyro.conf.arg(metavar="N")] = None,
    seeds: Annotated[int | None, tyro.conf.arg(metavar="N")] = None,
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None,
    figure: Annotated[str | None, tyro.conf.arg(metavar="FORMAT")] = None,
    allow_imports: tyro.conf.FlagCreatePairsOff[bool] = False,
    reading: ReadingFlags = INFERRED,
    roles: RoleFlags = NO_ROLES,
) -> None:
    """Run an experiment, and measure each method's gap beside its guarantee.

    Repeating a finished run only rewrites its outputs, so title, slopes, metric and figure may be changed afterwards.

    Args:
        config: A TOML file. By default, online gradient descent on the hinge loss, with and without averaging.
        data: A LIBSVM file or a table, in place of the config's data. Repeat it for several data sets.
        test: A file on which to score the answers, one for each data file.
        steps: The longest horizon, in place of the config's.
        epochs: The same, in passes over the data.
        seeds: The number of runs at each horizon, in place of the config's.
        out: The folder for results; by default a new one under results/. An unfinished run there carries on.
        figure: png, pdf or svg.
        allow_imports: Let the config import a learner or a loss as module:name, which runs that module's code.
    """
    from o2bjax.experiments import load_config, run_experiment

    files = {key: list(map(str, paths)) for key, paths in (("data", data), ("test", test)) if paths}
    options = {"steps": steps, "epochs": epochs, "seeds": seeds, "figure": figure}
    problem = files | reading.options() | roles.options()
    settings = load_config(config, problem=problem, allow_imports=allow_imports, **options)
    run_experiment(settings, "hinge" if config is None else config.stem, out)
