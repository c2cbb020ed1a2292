"""The output folder: which experiment it belongs to, and how far that has run."""

import contextlib
import glob
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax

from o2bjax._files import write_atomically
from o2bjax.comparison import FIGURE_FORMATS
from o2bjax.experiments._trials import Measurements, Point
from o2bjax.experiments.output._report import versions
from o2bjax.experiments.problems import Reference

VERSION = 2
_FIGURES = [f"{name}.{suffix}" for name in ("convergence", "wealth") for suffix in FIGURE_FORMATS]
_OUTPUTS = ["summary.json", "curve.csv", "seeds.csv", "best.csv", "wealth.csv", *_FIGURES]

_SOFTWARE = "library versions or device"  # This part of an identity may change while a run goes on.
_PRIVATE_FIELD = re.compile(r", _finite=\w+")  # Version 1 had this in the name of a box.
_LOCK = ".o2bjax.lock"
_ELSEWHERE = "Nothing there was changed. Choose another --out, or delete the folder to start over."


def json_bytes(content: Any) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n"


def checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def identity_of(settings: dict[str, Any]) -> dict[str, str]:
    """A digest of each of the settings that decide the results, and one of the software that computes them."""
    software = [jax.default_backend(), *(version for name, version in versions().items() if name != "python")]
    return {key: checksum(value) for key, value in (settings | {_SOFTWARE: software}).items()}


def joint_identity(identities: list[dict[str, str]]) -> dict[str, str]:
    return {"data sets": checksum([identity | {_SOFTWARE: ""} for identity in identities])}


def _differences(identity: dict[str, str], stored: dict[str, str]) -> list[str]:
    """The settings whose digests differ. Version 1 stored one for the config's `version`, which decides nothing."""
    keys = [key for key in identity | stored if key not in (_SOFTWARE, "version")]
    return [key for key in keys if stored.get(key) != identity.get(key)]


def default_path(name: str, identity: dict[str, str]) -> Path:
    """The folder under `results` for this experiment: the one that holds it already, or else a new one."""
    # The names that 0.1.0 chose depend on the software, so such a folder can be found only by its contents.
    for progress in sorted(Path("results").glob(f"{glob.escape(name)}-*/progress.json")):
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if not _differences(identity, json.loads(progress.read_bytes())["identity"]):
                return progress.parent
    return Path("results", f"{name}-{checksum(identity | {_SOFTWARE: ''})[:8]}")


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Locks the folder at `path` against other jobs. Folders that this creates are removed if they stay empty."""
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is a file, and --out takes a folder")
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another job is writing to {path}. Wait for it, or choose another --out.") from None
    try:
        with lock:
            try:
                yield
            finally:
                # Unix must remove the file while it is held. Windows refuses that, and filelock removes it on release.
                with contextlib.suppress(OSError):
                    (path / _LOCK).unlink()
    finally:
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()


def require_own_overview(path: Path, parts: list[Path]) -> None:
    """Refuses to put the overview of several data sets where it would replace another run's files."""
    found = [name for name in ("progress.json", *_OUTPUTS) if (path / name).exists()]
    if found and ("progress.json" in found or not any((part / "progress.json").exists() for part in parts)):
        raise ValueError(f"{path} holds {found[0]}, which may be another run's. {_ELSEWHERE}")


class Folder:
    """Keeps the finished trials in `progress.json`. The driver keeps the unfinished one in a checkpoint beside it.

    Attributes:
        identity: A digest of each setting that affects the results, keyed by the name that messages use for it.
        was_upgraded: Whether the folder was begun with other releases of the libraries, or on another device.
        answers: The answer of each method's latest trial.
        by_seed: For each point, its metrics for every seed. Version 1 kept none.
    """

    def __init__(self, path: Path, identity: dict[str, str]) -> None:
        self.path, self.identity = path, identity
        self.was_upgraded = False
        self.points: list[Point] = []
        self.answers: dict[str, list[Any] | None] = {}
        self.by_seed: list[dict[str, list[float | None]]] = []
        self.references: dict[str, Reference] = {}
        self._file = path / "progress.json"
        if self._file.exists():
            self._load()
        elif found := [name for name in _OUTPUTS if (path / name).exists()]:
            raise ValueError(f"{path} holds {found[0]} but no progress.json, so it may be another run's. {_ELSEWHERE}")

    def _load(self) -> None:
        try:
            progress = json.loads(self._file.read_bytes())
            version, stored = progress["version"], progress.pop("checksum", None)
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{self._file} is truncated or damaged. {_ELSEWHERE}") from None
        if version not in range(1, VERSION + 1):
            raise ValueError(
                f"{self._file} has version {version!r}, and this o2bjax reads up to {VERSION}. {_ELSEWHERE}"
            )
        if stored != checksum(progress):
            raise ValueError(f"{self._file} is damaged: it does not match its checksum. {_ELSEWHERE}")
        if differing := _differences(self.identity, progress["identity"]):
            causes = ", ".join(differing)
            raise ValueError(f"{self.path} holds the results of another config or data (other {causes}). {_ELSEWHERE}")
        self.was_upgraded = progress["identity"].get(_SOFTWARE) != self.identity[_SOFTWARE]
        self.points, self.answers = [Point(**point) for point in progress["points"]], progress["answers"]
        self.by_seed = progress["by_seed"] if version > 1 else [{} for _ in self.points]
        for reference in progress["references"]:
            name = _PRIVATE_FIELD.sub("", reference["domain"])
            self.references[name] = Reference(**reference | {"domain": name})

    @property
    def checkpoint(self) -> Path:
        """Where the next trial's unfinished runs are kept."""
        return self.path / f"checkpoint-{len(self.points) + 1}.safetensors"

    def add(self, outcome: Measurements) -> None:
        self.points.append(outcome.point)
        self.by_seed.append(outcome.by_seed)
        self.answers[outcome.point.method] = outcome.answer
        self.save()

    def save(self) -> None:
        progress = {
            "version": VERSION,
            "identity": self.identity,
            "points": [point._asdict() for point in self.points],
            "answers": self.answers,
            "by_seed": self.by_seed,
            "references": [reference._asdict() for reference in self.references.values()],
        }
        write_atomically(self._file, json_bytes(progress | {"checksum": checksum(progress)}))
        (self.path / f"checkpoint-{len(self.points)}.safetensors").unlink(missing_ok=True)
