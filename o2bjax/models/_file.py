"""The model file: one safetensors file with an estimator, a description, a version and a checksum."""

import hashlib
import json
import os
from typing import Any

import numpy as np
import safetensors.numpy

from o2bjax._files import read_tensors, write_atomically
from o2bjax.linear_model import (
    Estimator,
    O2BClassifier,
    O2BRegressor,
    experience_tensors,
    has_several_targets,
    restore_experience,
)

_FORMAT = "o2bjax model"
_VERSION = 3
_MOSTLY_ZEROS = 0.25  # A tensor with a smaller share of non-zero entries is stored in sparse form.


class ModelError(ValueError):
    """A file is not a model that this release can read. The message names the file and the cause."""


def write_model(path: str | os.PathLike[str], estimator: Estimator, spreads: Any, description: dict[str, Any]) -> None:
    if not isinstance(estimator.loss, str):
        raise ValueError("a model file cannot hold a Loss object, since loading runs no code; pickle the estimator")
    if has_several_targets(estimator):
        raise ValueError("a model file holds one label or target for each row; pickle the estimator")
    description = description | {"classes": getattr(estimator, "classes_", None), "settings": settings_of(estimator)}
    text = json.dumps(description, default=lambda value: value.tolist())
    arrays = {"coef": estimator.coef_, "intercept": estimator.intercept_, **experience_tensors(estimator)}
    arrays |= {f"history.{name}": values for name, values in estimator.history_.items()}
    if spreads is not None:
        arrays["spreads"] = spreads * np.atleast_2d(estimator.coef_).any(axis=0)
    # The description is a tensor, since safetensors limits the size of its metadata.
    tensors = _packed(arrays) | {"model": np.frombuffer(text.encode(), np.uint8)}
    metadata = {"format": _FORMAT, "version": str(_VERSION), "checksum": _checksum("", tensors)}
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def read_model(path: str | os.PathLike[str]) -> tuple[Estimator, np.ndarray | None, dict[str, Any]]:
    metadata, tensors = read_tensors(path, "model", _VERSION, lambda cause: ModelError(f"{path} {cause}"))
    # Version 1 has its description in the metadata, where the checksum covers it too.
    if metadata.get("checksum") != _checksum(metadata.get("model", ""), tensors):
        raise ModelError(f"{path} is damaged: its checksum does not match")
    description = json.loads(metadata.get("model") or tensors.pop("model").tobytes())
    arrays = _unpacked(tensors)
    return _estimator(description, arrays), arrays.get("spreads"), description


def settings_of(estimator: Estimator) -> dict[str, Any]:
    """The arguments of the plain estimator, as JSON can hold them."""
    settings = {name: value for name, value in estimator.get_params().items() if name not in ("method", "alphas", "cv")}
    if hasattr(estimator, "alpha_"):
        settings["alpha"] = estimator.alpha_
    if isinstance(settings["random_state"], np.random.RandomState):
        settings["random_state"] = None
    if isinstance(settings.get("class_weight"), dict):
        settings["class_weight"] = list(settings["class_weight"].items())  # JSON keys would become text.
    return settings


def _packed(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    tensors = {}
    for name, array in arrays.items():
        if np.count_nonzero(array) >= _MOSTLY_ZEROS * array.size:
            tensors[name] = np.ascontiguousarray(array)
        else:
            places = np.flatnonzero(array)
            tensors |= {name: array.flat[places], f"{name}.places": places, f"{name}.shape": np.array(array.shape)}
    return tensors


def _unpacked(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    arrays = dict(tensors)
    for name, values in tensors.items():
        if f"{name}.places" in tensors:
            arrays[name] = np.zeros(tensors[f"{name}.shape"], values.dtype)
            arrays[name].flat[tensors[f"{name}.places"]] = values
    return arrays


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
