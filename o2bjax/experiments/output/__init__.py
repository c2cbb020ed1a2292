"""The results folder and its files. `plots` is not imported here, because Matplotlib is slow to load."""

from o2bjax.experiments.output._folder import (
    Folder,
    claimed,
    default_path,
    identity_of,
    joint_identity,
    json_bytes,
    require_own_overview,
)
from o2bjax.experiments.output._report import Curve, Report, overview
from o2bjax.experiments.output._text import overview_text, report_text

__all__ = [
    "Curve",
    "Folder",
    "Report",
    "claimed",
    "default_path",
    "identity_of",
    "joint_identity",
    "json_bytes",
    "overview",
    "overview_text",
    "report_text",
    "require_own_overview",
]
