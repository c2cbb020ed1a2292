"""From a raw table to a linear model that reads new rows the same way, and the file that stores it."""

from o2bjax.models._commands import fit_file as fit_file
from o2bjax.models._commands import predict_file as predict_file
from o2bjax.models._file import ModelError
from o2bjax.models._fit import fit
from o2bjax.models._model import Model, load
from o2bjax.models._scores import Score
from o2bjax.models._show import describe as describe

__all__ = ["Model", "ModelError", "Score", "fit", "load"]
