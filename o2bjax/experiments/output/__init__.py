"""The results folder and its files. `plots` is not imported here, because Matplotlib is slow to load."""

from o2bjax.experiments.output._folder import Folder, claimed, default_path, identity_of, json_bytes
from o2bjax.experiments.output._report import Curve, Report

__all__ = ["Curve", "Folder", "Report", "claimed", "default_path", "identity_of", "json_bytes"]
