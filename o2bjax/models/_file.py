"""The model file: one safetensors file with an estimator, a schema, a version and a checksum."""

import dataclasses
import hashlib
import json
import os
from typing import Any

import numpy as np
import safetensors.numpy

from o2bjax._files import read_tensors, write_atomically
from o2bjax.datasets import Schema
from o2bjax.linear_model import (
    Estimator,
    O2BClassifier,
    O2BRegressor,
    experience_tensors,
    has_several_targets,
    restore_experience,
)

_FORMAT = "o2bjax model"
_VERSION = 2
_LOG_LINK_LOSSES = ("poisson", "gamma", "tweedie")  # Only these need version 2, so other files open in 0.1.0 too.


class ModelError(ValueError):
    """A file is not a model that this release can read. The message names the file and the cause."""


@dataclasses.dataclass(frozen=True)
class Model:
    """What `o2bjax fit` produces.

    Attributes:
        estimator: The fitted estimator.
        schema: Pass it to `o2bjax.datasets.read` to turn a file into the estimator's features.
    """

    estimator: Estimator
    schema: Schema

    def __post_init__(self) -> None:
        if (width := self.estimator.coef_.shape[-1]) != self.schema.width:
            raise ValueError(f"the estimator has {width} features, but the schema has {self.schema.width}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, atomically. A custom `method` or a generator as `random_state` is left out.

        A cross-validated estimator is stored as the plain one with its `alpha_`.
        """
        estimator = self.estimator
        settings = {
            name: value for name, value in estimator.get_params().items() if name not in ("method", "alphas", "cv")
        }
        if not isinstance(estimator.loss, str):
            raise ValueError("a model file cannot hold a Loss object, since loading runs no code; pickle the estimator")
        if has_several_targets(estimator):
            raise ValueError("a model file holds one label or target for each row; pickle the estimator")
        if hasattr(estimator, "alpha_"):
            settings["alpha"] = estimator.alpha_
        version = _VERSION if estimator.loss in _LOG_LINK_LOSSES else 1
        if version == 1:
            settings.pop("power", None)
        if isinstance(settings["random_state"], np.random.RandomState):
            settings["random_state"] = None
        if isinstance(settings.get("class_weight"), dict):
            settings["class_weight"] = list(settings["class_weight"].items())  # JSON keys would become text
        description = {
            "schema": self.schema.to_dict(),
            "classes": getattr(estimator, "classes_", None),
            "settings": settings,
        }
        tensors = {"coef": estimator.coef_, "intercept": estimator.intercept_}
        tensors |= {f"history.{name}": values for name, values in estimator.history_.items()}
        tensors |= experience_tensors(estimator)
        tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        text = json.dumps(description, default=lambda value: value.tolist())
        metadata = {"format": _FORMAT, "version": str(version), "model": text, "checksum": _checksum(text, tensors)}
        write_atomically(path, safetensors.numpy.save(tensors, metadata))


def load(path: str | os.PathLike[str]) -> Model:
    """Reads a model file. Loading runs no code from it.

    Examples:
        >>> from pathlib import Path
        >>> from o2bjax import datasets, linear_model, models
        >>> _ = Path("line.csv").write_text("x,y\\n0,1\\n1,3\\n2,5\\n")
        >>> data = datasets.read("line.csv")
        >>> models.Model(linear_model.O2BRegressor().fit(data.X, data.y), data.schema).save("line.model")
        >>> models.load("line.model").estimator.predict([[3.0]]).round().tolist()
        [7.0]
    """
    metadata, tensors = read_tensors(path, "model", _VERSION, lambda cause: ModelError(f"{path} {cause}"))
    if metadata.get("checksum") != _checksum(metadata.get("model", ""), tensors):
        raise ModelError(f"{path} is damaged: its checksum does not match")
    description = json.loads(metadata["model"])
    return Model(_estimator(description, tensors), Schema.from_dict(description["schema"]))


def _checksum(text: str, tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode() + tensor.tobytes())
    return digest.hexdigest()


def _estimator(description: dict[str, Any], tensors: dict[str, np.ndarray]) -> O2BClassifier | O2BRegressor:
    settings, classes = description["settings"], description["classes"]
    if isinstance(settings.get("class_weight"), list):
        settings["class_weight"] = dict(settings["class_weight"])
    estimator = O2BRegressor(**settings) if classes is None else O2BClassifier(**settings)
    if classes is not None:
        estimator.classes_ = np.array(classes)
    estimator.coef_, estimator.intercept_ = tensors["coef"], tensors["intercept"]
    estimator.n_features_in_ = estimator.coef_.shape[-1]
    estimator.history_ = {name: tensors[f"history.{name}"] for name in ("epoch", "objective", "gap")}
    estimator.n_iter_, estimator.objective_, estimator.gap_ = (a[-1].item() for a in estimator.history_.values())
    restore_experience(estimator, tensors)
    return estimator
