"""Reads a config, and builds the library's objects from it.

An argument called `steps` defaults to the horizon, and an Optax optimiser also takes a `domain`. A method that draws
nothing at random runs once, whatever `seeds` is. Of two classes, the one that sorts last is +1.
"""

from o2bjax.experiments.config._catalogue import build, build_method, build_number
from o2bjax.experiments.config._file import load_config
from o2bjax.experiments.config._formula import ROUND, Variables
from o2bjax.experiments.config._imports import imported_sources
from o2bjax.experiments.config._sections import Config, ConfigError, MethodConfig, ProblemConfig

__all__ = [
    "ROUND",
    "Config",
    "ConfigError",
    "MethodConfig",
    "ProblemConfig",
    "Variables",
    "build",
    "build_method",
    "build_number",
    "imported_sources",
    "load_config",
]
