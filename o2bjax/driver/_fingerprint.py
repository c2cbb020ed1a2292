"""Digests that tell one run from another, and come out the same in every process."""

import dataclasses
import hashlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from o2bjax._settings import PyTree, Settings
from o2bjax.engine import BatchLoss, Program, like_point, program_calls
from o2bjax.engine.loop import gather, unwrap_keys
from o2bjax.tracing import Call, Operation, releases, tokens, users_code

_BEFORE_RELEASES = " @ "  # The name of a digest of code is the argument, this mark, and the releases that traced it.
_ONLY_KNOWN_AS_CODE = "loss", "record", "record_state", "data", "starts"  # Only code digests hash their numbers.


def digest(tree: PyTree) -> str:
    """A digest of the numbers, names and classes in `tree`. All functions count as equal."""
    return _hashed(_contents(tree))


def fingerprint(program: Program, methods: Any, x0: PyTree, data: str, **arguments: PyTree) -> dict[str, str]:
    """A digest of each argument that shapes a run's result, by the argument's name. `data` is a digest already."""
    regret, certificate = program.monitors
    arguments |= {
        "method": methods,
        "x0": jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.numpy.asarray(leaf), x0),
        "batch_size": program.source.batch_size,
        "record": (program.record is None, program.records == 0),
        "regret": regret,
        "certificate": certificate,
        "penalty": program.penalty,
        "record_state": program.record_state,
        "interval": None if program.interval is None else True,
        "variance_reduction": program.anchor_every,
    }
    if isinstance(program.loss, BatchLoss):
        arguments["loss"] = program.loss.state
    first_method = jax.tree.leaves(methods, is_leaf=lambda node: isinstance(node, Settings))[0]
    digests = {name: digest(value) for name, value in arguments.items()}
    return digests | {"data": data} | _code_digests(program, first_method, x0, arguments.get("starts"))


def argument_in(name: str) -> str:
    """The argument of `drive` that a name in a fingerprint stands for."""
    return name.partition(_BEFORE_RELEASES)[0]


def releases_in(digests: dict[str, str]) -> str:
    """The releases of o2bjax, JAX and Optax with which a fingerprint was made."""
    return next((name.partition(_BEFORE_RELEASES)[2] for name in digests if _BEFORE_RELEASES in name), "")


def _code_digests(program: Program, method: Any, x0: PyTree, starts: Any = None) -> dict[str, str]:
    """Digests of what the user's functions compute, with the numbers they capture.

    Another release may trace the same function differently, so each name ends with the releases that it holds for.
    """
    digests = {}
    of_starts = {"starts": [(operator.call, starts, jax.random.key(0))]}
    for name, calls in (program_calls(program, method, like_point(x0)) | of_starts).items():
        is_only_digest = name in _ONLY_KNOWN_AS_CODE
        own = [call for call in calls if call[1] is not None and (is_only_digest or any(users_code(call[1])))]
        if own:
            digests[name + _BEFORE_RELEASES + releases()] = _hashed(
                part for call in own for part in _traced(call, is_only_digest)
            )
    return digests


def _hashed(parts: Iterable[Any]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part.encode() + b"\0" if isinstance(part, str) else part)
    return total.hexdigest()[:32]


def _contents(tree: PyTree) -> Iterator[Any]:
    """The strings and bytes to hash for `tree`. Stored digests depend on every detail of them."""
    for path, leaf in jax.tree.leaves_with_path(unwrap_keys(tree), is_leaf=lambda node: isinstance(node, Settings)):
        yield jax.tree_util.keystr(path)
        if isinstance(leaf, Settings):
            yield type(leaf).__name__
            # Leaving out defaults lets a later release add a setting and still accept older checkpoints.
            for field in dataclasses.fields(leaf):  # type: ignore[arg-type]
                value = getattr(leaf, field.name)
                if not (isinstance(value, bool | int | float | str | None) and value == field.default):
                    yield from _contents({field.name: value})
        elif isinstance(leaf, bool | int | float | str):
            yield repr(leaf)
        elif isinstance(leaf, jax.Array) and not leaf.is_fully_replicated:
            yield _sharded_digest(leaf)
        elif isinstance(leaf, jax.Array | np.ndarray | np.generic):
            array = np.asarray(leaf, order="C")
            yield f"{array.dtype.name}{array.shape}"
            yield array.reshape(-1).view(np.uint8)
        else:
            yield b"function" if callable(leaf) else type(leaf).__name__


def _sharded_digest(array: jax.Array) -> np.ndarray:
    """A digest of a sharded array, as bytes, for which each process reads only its own shards."""
    own = digest([shard.data for shard in array.addressable_shards])
    words = np.frombuffer(own.encode(), np.uint8)
    return words if array.is_fully_addressable else gather(words)


def _traced(call: Call, with_numbers: bool) -> Iterator[Any]:
    """The strings and bytes to hash for the operations of `call`, and for the numbers that its part holds."""
    for token in tokens(*call)[1:]:  # The first token is a pytree structure, whose text varies by process.
        yield from [token.text] if isinstance(token, Operation) else _contents(token)
    if with_numbers:
        yield from _contents(jax.tree.leaves(call[1]))
