"""Reads a config, and builds the library's objects from it."""

from o2bjax.experiments.config._catalogue import build, build_method
from o2bjax.experiments.config._file import Config, ConfigError, MethodConfig, ProblemConfig, load_config
from o2bjax.experiments.config._formula import ROUND, Variables

__all__ = [
    "ROUND",
    "Config",
    "ConfigError",
    "MethodConfig",
    "ProblemConfig",
    "Variables",
    "build",
    "build_method",
    "load_config",
]
