"""The checkpoint file: one safetensors file with a version, the run's fingerprint and a checksum.

The tensors are `progress.*`, the fields of `Progress`, and `history.*`. A sweep's have its leading axes. In the
metadata, `run` is JSON with a digest of each argument. A function's is named `argument @ releases`, and a memory map
has two, of 256 rows and of all, joined by a space. An iterator's `bookmark` likewise joins the digests of the last
step's rows and of all its rows so far. `checksum` is a digest of the other metadata and the tensors.
"""

import json
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from o2bjax._files import read_tensors, write_atomically
from o2bjax._settings import PyTree
from o2bjax.driver._fingerprint import argument_in, digest, releases_in
from o2bjax.engine.loop import unwrap_keys, wrap_keys

FORMAT = "o2bjax checkpoint"
VERSION = 4

# Version 2 added the tensors with these names.
_NEW_PROGRESS = re.compile(r"progress\.(landmark|tallies.*\.(sizes|tangents|lowest_seen)\b.*)")
# A run whose file does not name one of these options was begun before it existed, and so did not use it.
_LATER_OPTIONS = "penalty", "variance_reduction", "oracle", "record_state", "interval", "starts"
_DELETE_OR_MOVE = "Delete it to start over, or choose another path."
_MOVE = "To start over, choose another path."  # This is for a file that may be valuable to something else.


class CheckpointError(ValueError):
    """A checkpoint is damaged, too new, or belongs to another run. The file is left as it is."""


class UpgradeWarning(UserWarning):
    """A checkpoint was made with other releases of o2bjax, JAX or Optax than those that carry it on."""


class Contents(NamedTuple):
    """What was read from a checkpoint: its tensors by name, the reader's bookmark, and its format version."""

    tensors: dict[str, np.ndarray]
    bookmark: str
    version: int


class Checkpoint(NamedTuple):
    """A file, and the run that may use it.

    Attributes:
        path: Where the file is, or will be.
        fingerprint: A digest of each argument. Those that the file does not name are not compared.
    """

    path: Path
    fingerprint: dict[str, str]

    def refusal(self, cause: str, remedy: str = _DELETE_OR_MOVE) -> CheckpointError:
        return CheckpointError(f"the checkpoint {self.path} {cause}. {remedy}")

    def save(self, tree: PyTree, bookmark: str) -> None:
        from safetensors.numpy import save

        tensors = {name: np.asarray(leaf, order="C") for name, leaf in _named(unwrap_keys(tree)).items()}
        run = json.dumps(self.fingerprint, sort_keys=True)
        metadata = {"format": FORMAT, "version": str(VERSION), "run": run, "bookmark": bookmark}
        write_atomically(self.path, save(tensors, metadata | {"checksum": digest((metadata, tensors))}))

    def read(self) -> Contents | None:
        """What the file holds, or None if there is none yet. It must be whole and belong to this run."""
        if not self.path.exists():
            return None
        metadata, tensors = self._open()
        theirs = dict.fromkeys(_LATER_OPTIONS, digest(None)) | json.loads(metadata["run"])
        differing = {
            argument_in(name) for name, ours in self.fingerprint.items() if not agrees(theirs.get(name, ours), ours)
        }
        if differing:
            cause = f"belongs to another run, with a different {' and '.join(sorted(differing))}"
            raise self.refusal(cause, "Repeat that run's arguments, choose another path, or delete it to start over.")
        if (made_by := releases_in(theirs)) != releases_in(self.fingerprint):
            warnings.warn(
                f"the checkpoint {self.path} was made with {made_by}. The run carries on, but its bits may differ from "
                "an unbroken run's, and its functions could not be compared with this run's.",
                UpgradeWarning,
                stacklevel=4,
            )
        return Contents(tensors, metadata["bookmark"], int(metadata["version"]))

    def unpack(self, contents: Contents, template: PyTree) -> PyTree:
        """The tree that `save` was given, as NumPy arrays in the structure of `template`."""
        template = unwrap_keys(template)
        wanted, tensors = _named(template), contents.tensors
        if contents.version == 1:
            tensors = _from_version_1(wanted, tensors)
        if contents.version <= 2:
            tensors = _from_version_2(wanted, tensors)
        for name in sorted(wanted.keys() | tensors.keys()):
            if name not in wanted or name not in tensors or wanted[name].dtype != tensors[name].dtype:
                raise self.refusal(f"holds another kind of state than this run's (see {name})")
        return wrap_keys(jax.tree.unflatten(jax.tree.structure(template), [tensors[name] for name in wanted]))

    def _open(self) -> tuple[dict[str, str], dict[str, np.ndarray]]:
        if not self.path.is_file():
            cause = "is a folder" if self.path.is_dir() else "is a pipe or a device"
            raise self.refusal(cause, "Give the path of a file.")
        metadata, tensors = read_tensors(self.path, "checkpoint", VERSION, lambda cause: self.refusal(cause, _MOVE))
        if metadata.pop("checksum", None) != digest((metadata, tensors)):
            raise self.refusal("is damaged: its contents do not match their checksum")
        return metadata, tensors


def agrees(stored: str, digests: str) -> bool:
    """Whether a stored digest is the one that this run has.

    A stream has two digests, one of a few rows and one of all. Before version 4, only the first was stored.
    """
    return stored in (digests, digests.partition(" ")[0])


def _from_version_1(wanted: dict[str, np.ndarray], stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A version 1 file's tensors in version 2. The new totals start empty, and the old records have no faults."""
    added = {name: np.asarray(leaf) for name, leaf in wanted.items() if _NEW_PROGRESS.fullmatch(name)}
    for name, gaps in stored.items():
        if name.startswith("history.certificate") and name.endswith(".gap"):
            added[name.removesuffix("gap") + "fault"] = np.zeros(gaps.shape, np.int32)
    # With 64-bit mode on, version 1 kept some sums of a float32 run in float64.
    sums = {name for name in stored.keys() & wanted.keys() if name.startswith(("progress.tallies", "history.regret"))}
    return added | stored | {name: stored[name].astype(wanted[name].dtype) for name in sums}


def _from_version_2(wanted: dict[str, np.ndarray], stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A version 2 file's tensors in version 3. No certificate counts as refuted yet."""
    return stored | {name: np.zeros_like(leaf) for name, leaf in wanted.items() if name.startswith("progress.refuted")}


def _named(tree: PyTree) -> dict[str, np.ndarray]:
    return {jax.tree_util.keystr(path).lstrip("."): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
