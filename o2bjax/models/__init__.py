"""A linear model together with the layout of its training file, and the file that stores both."""

from o2bjax.models._commands import fit_file as fit_file
from o2bjax.models._commands import predict_file as predict_file
from o2bjax.models._file import Model, ModelError, load

__all__ = ["Model", "ModelError", "load"]
