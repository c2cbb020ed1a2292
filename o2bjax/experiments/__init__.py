"""What `o2bjax run` does. Nothing here is public."""

from o2bjax.experiments._experiment import run_experiment
from o2bjax.experiments.config import load_config

__all__ = ["load_config", "run_experiment"]
