"""Digests that tell one run from another, and come out the same in every process."""

import dataclasses
import enum
import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.extend.core
import numpy as np
import optax

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings
from o2bjax.certificates import Round, Snapshot, Tangent, is_monitor
from o2bjax.engine import BatchLoss, Program
from o2bjax.engine.data import Sampler
from o2bjax.engine.loop import gather, unwrap_keys

# These parameters of an operation name it or place it, and a run may carry on under other names and on other devices.
_INCIDENTAL = re.compile(r"name|.*(sharding|layout|mesh|device).*")
_BEFORE_RELEASES = " @ "  # The name of a digest of code is the argument, this mark, and the releases that traced it.


def digest(tree: PyTree) -> str:
    """A digest of the numbers, names and classes in `tree`. All functions count as equal."""
    return _hashed(_contents(tree))


def code_digest(function: Callable[..., Any], *arguments: PyTree) -> str:
    """A digest of what `function` now computes from arguments of these shapes, with the numbers that it captures."""
    return _hashed(_traced(function, *arguments))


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
        "variance_reduction": program.anchor_every,
    }
    if isinstance(program.loss, BatchLoss):
        arguments["loss"] = program.loss.state
    first_method = jax.tree.leaves(methods, is_leaf=lambda node: isinstance(node, Settings))[0]
    digests = {name: digest(value) for name, value in arguments.items()}
    return digests | {"data": data} | _code_digests(program, first_method, x0)


def argument_in(name: str) -> str:
    """The argument of `drive` that a name in a fingerprint stands for."""
    return name.partition(_BEFORE_RELEASES)[0]


def releases_in(digests: dict[str, str]) -> str:
    """The releases of o2bjax, JAX and Optax with which a fingerprint was made."""
    return next((name.partition(_BEFORE_RELEASES)[2] for name in digests if _BEFORE_RELEASES in name), "")


def _code_digests(program: Program, method: Any, x0: PyTree) -> dict[str, str]:
    """Digests of what the user's functions compute, with the numbers they capture.

    Another release may trace the same function differently, so each name ends with the releases that it holds for.
    """
    from o2bjax import __version__

    key, source = jax.random.key(0, impl=program.key_type), program.source
    x = jax.eval_shape(lambda: method.average(method.init(x0)))
    if isinstance(source, Sampler):
        example = jax.eval_shape(source.sample, key)
    else:
        arrays = getattr(source, "arrays", None)
        example = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), arrays)
    calls: dict[str, tuple[Any, ...]] = {}  # Each is a function followed by its arguments.
    if isinstance(loss := program.loss, BatchLoss):
        batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((source.batch_size, *leaf.shape), leaf.dtype), example)
        calls["loss"] = jax.value_and_grad(loss.evaluate, has_aux=True), x, batch, key, loss.state
    else:
        calls["loss"] = jax.value_and_grad(program.objective(jax.random.key_data(key)).example_loss), x, example
    if program.record is not None:
        calls["record"] = program.recorded, x, loss.state if isinstance(loss, BatchLoss) else None
    if isinstance(source, Sampler):
        calls["data"] = source.sample, key
    if _has_users_code(method):
        calls["method"] = lambda x: method.update(method.init(x), x), x
    if (penalty := program.penalty) is not None and _has_users_code(penalty):
        calls["penalty"] = lambda x: (penalty.value(x), penalty.prox(x)), x
    if _has_users_code(program.monitors[1]):
        calls["certificate"] = functools.partial(_terms, program, method), x, jax.random.key_data(key)
    releases = f"o2bjax {__version__}, jax {jax.__version__}, optax {optax.__version__}"
    return {name + _BEFORE_RELEASES + releases: code_digest(*call) for name, call in calls.items()}


def _terms(program: Program, method: Any, x: PyTree, key_data: jax.Array) -> PyTree:
    """What the certificates add to their tallies in a made-up round, which needs neither the loss nor the data."""
    value, step = nx.sum_all(x), nx.zero_count()
    run = Snapshot(method, program.objective(key_data), nx.widen(x), method.init(x), step)
    plane = None if program.penalty is None else program.penalty.minorant(x, x)
    round_ = Round(x, value, x, Tangent(value, value, x), x, plane)
    with nx.promoting():
        return [monitor.terms(run, round_) for monitor in jax.tree.leaves(program.monitors[1], is_monitor)]


def _has_users_code(part: Any) -> bool:
    """Whether `part` holds a function, or a class that the release of o2bjax does not pin down."""
    if isinstance(part, Settings):
        is_foreign = not type(part).__module__.startswith("o2bjax.")
        return is_foreign or _has_users_code(list(vars(part).values()))
    leaves = jax.tree.leaves(part, lambda node: isinstance(node, Settings | jax.tree_util.Partial))
    return any(_has_users_code(leaf) if isinstance(leaf, Settings) else callable(leaf) for leaf in leaves)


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
            # Leaving out defaults lets a later release add a setting without disowning older checkpoints.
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


def _traced(function: Callable[..., Any], *arguments: PyTree) -> Iterator[Any]:
    """The strings and bytes to hash for the numbers that `function` captures and the operations that it makes."""
    # The lambda keeps JAX from reusing a trace made when the function's globals held other numbers.
    closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments)
    yield from _contents(list(closed.consts))
    yield from _operations(closed.jaxpr)


def _operations(jaxpr: Any) -> Iterator[Any]:
    # Variables are numbered in order of appearance, because JAX's names for them differ between processes.
    numbers = {variable: number for number, variable in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def value_or_number(atom: Any) -> Iterator[Any]:
        return _contents(np.asarray(atom.val) if isinstance(atom, jax.extend.core.Literal) else numbers[atom])

    for equation in jaxpr.eqns:
        parameters = {name: value for name, value in equation.params.items() if not _INCIDENTAL.fullmatch(name)}
        yield f"{equation.primitive.name}{_spelled(parameters)}{[_typed(output) for output in equation.outvars]}"
        for operand in equation.invars:
            yield from value_or_number(operand)
        numbers |= {variable: len(numbers) + offset for offset, variable in enumerate(equation.outvars)}
        for value in equation.params.values():
            yield from _contents(list(getattr(value, "consts", ())))
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _operations(inner)
    for output in jaxpr.outvars:
        yield from value_or_number(output)


def _typed(variable: Any) -> str:
    return f"{getattr(variable.aval, 'dtype', '')}{getattr(variable.aval, 'shape', '')}"


def _spelled(parameter: Any) -> str:
    """A parameter of an operation, in words that all processes agree on. `_operations` reads inner jaxprs."""
    if isinstance(parameter, dict):
        return str(sorted((str(name), _spelled(value)) for name, value in parameter.items()))
    if isinstance(parameter, tuple | list):
        return str([_spelled(each) for each in parameter])
    if isinstance(parameter, np.ndarray):
        return digest(parameter)
    if dataclasses.is_dataclass(parameter) and not callable(parameter):
        return _spelled({field.name: getattr(parameter, field.name) for field in dataclasses.fields(parameter)})
    is_plain = isinstance(parameter, int | float | complex | str | None | np.dtype | np.generic | enum.Enum)
    return repr(parameter) if is_plain else type(parameter).__name__
