"""`check_learner` and its checks, one function for each."""

import dataclasses
import functools
import pickle
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from o2bjax import _numerics as nx
from o2bjax._settings import PyTree, Settings, require_count
from o2bjax.engine.loop import usable_devices
from o2bjax.learners import Learner
from o2bjax.testing._games import DISTANCES, SEQUENCES, Games, GameState, Matchup, Transcript, updated

_REORDERED_SUMS = 1e-4  # A GPU may add in another order each time, which changes a point by less than this share.
_SHORT = 8  # The checks that replay part of a game take this many rounds.
_FAR = 1e6  # From a start this many times as far out, float32 swallows a learner's small steps.
_TINY = 1e-10  # Gradients this much smaller fall below the constants that often guard a division.
_VARIATION = 0.875  # The last game scales every setting by this, to expose a learner that ignores its own fields.

# Float32 rounding must not fail a sound learner.
_ITERATE_RTOL, _ITERATE_ATOL = 1e-4, 1e-6  # Two compilations of one learner may play points this far apart.
_DOMAIN_RTOL = 1e-5  # An iterate may be outside its domain by this share of its largest entry.
_BOUND_RTOL = 1e-4  # The regret may exceed its bound by this share of the bound,
_TERMS_RTOL = 2e-6  # and by this share of the sizes of the terms that add up to it.


@dataclasses.dataclass
class _Subject:
    """The learner under test. Its games are played once, when a check first needs them."""

    learner: Learner
    x0: PyTree
    rounds: int
    gradient_norm: float
    seed: int

    @functools.cached_property
    def games(self) -> Games:
        """Each sequence from `x0` and from near the origin, then one game with other settings."""
        near_origin = jax.tree.map(lambda leaf: leaf / 16, self.x0)
        varied = jax.tree.map(
            lambda leaf: leaf * _VARIATION if np.asarray(leaf).dtype.kind == "f" else leaf, self.learner
        )
        matchups = [Matchup(name, self.learner, self.x0) for name in SEQUENCES]
        matchups += [Matchup(name, self.learner, near_origin, uneven=True) for name in SEQUENCES]
        return Games([*matchups, Matchup("biased", varied, near_origin)])

    @functools.cached_property
    def transcript(self) -> Transcript:
        return self.games.play(self.rounds, self.gradient_norm, np.random.default_rng(self.seed))

    def require_always(self, holds: np.ndarray, describe: Callable[..., str]) -> None:
        """Fails at the first false entry of `holds`, whose axes are (round, matchup, ...).

        The last game is exempt, because its varied settings need not make sense.
        """
        for t, matchup, *rest in np.argwhere(~holds[:, :-1])[:1]:
            game = self.games.matchups[matchup]
            uneven = " with weights and hints" if game.uneven else ""
            raise AssertionError(
                f"in round {t + 1} of {game.sequence} gradients{uneven}, {describe(t, matchup, *rest)}"
            )


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _close(a: Any, b: Any) -> np.ndarray:
    return np.abs(a - b).max(axis=-1) <= _ITERATE_RTOL * np.abs(b).max(axis=-1) + _ITERATE_ATOL


def _layout(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)


def _check_pytree(subject: _Subject) -> None:
    for path, leaf in jax.tree.leaves_with_path(subject.learner):
        _require(
            isinstance(leaf, int | float | np.generic | np.ndarray | jax.Array),
            f"the setting {jax.tree_util.keystr(path)} is {leaf!r}, which is not a number. "
            "Declare it with o2bjax.static().",
        )
    state = jax.eval_shape(lambda x: subject.learner.init(x), subject.x0)
    x = jax.eval_shape(lambda s: subject.learner.iterate(s), state)
    shapes, wanted = (jax.tree.map(lambda leaf: list(leaf.shape), tree) for tree in (x, subject.x0))
    _require(shapes == wanted, f"the iterate has the shapes {shapes}, but the start has {wanted}")


def _check_pickling(subject: _Subject) -> None:
    copy = pickle.loads(pickle.dumps(subject.learner))
    same = map(np.array_equal, jax.tree.leaves(copy), jax.tree.leaves(subject.learner))
    structure: Any = jax.tree.structure(subject.learner)
    _require(structure == jax.tree.structure(copy) and all(same), f"it came back as {copy}")


def _rebuilt(node: Any) -> Any:
    """`node` with all the settings inside it passed through their constructors again."""
    if not isinstance(node, Settings):
        return node
    fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node) if field.init}  # type: ignore[arg-type]
    return node.replace(**jax.tree.map(_rebuilt, fields, is_leaf=lambda inner: isinstance(inner, Settings)))


def _check_traced_settings(subject: _Subject) -> None:
    def one_round(learner: Learner, x0: PyTree) -> PyTree:
        learner = _rebuilt(learner)
        return learner.iterate(updated(learner, learner.init(x0), x0))

    jax.eval_shape(one_round, subject.learner, subject.x0)


def _check_dtypes(subject: _Subject) -> None:
    def one_round(x0: PyTree) -> tuple[Any, Any]:
        learner, state = subject.learner, subject.learner.init(x0)
        with nx.promoting():
            return state, learner.hint(updated(learner, state, x0, jnp.ones(())), x0)

    for x0 in subject.x0, jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), subject.x0):
        before, after = _layout(jax.eval_shape(one_round, x0))
        _require(
            before == after,
            f"from the start {_layout(x0)}, an update turns the state {before} into {after}. A loop needs it to "
            "keep its shapes and dtypes; converting the start to float32 in init is usually enough.",
        )


def _check_donation(subject: _Subject) -> None:
    x0 = jax.tree.map(jnp.array, subject.x0)
    arrays = [leaf for leaf in jax.tree.leaves((x0, subject.learner.init(x0))) if isinstance(leaf, jax.Array)]
    buffers = [_raw(leaf).unsafe_buffer_pointer() for leaf in arrays if leaf.size]
    _require(
        len(set(buffers)) == len(buffers),
        "the first state shares an array with the start or with itself, so jit cannot be given both to reuse. "
        "Copy it in init, with jnp.array.",
    )


def _check_jit_and_vmap(subject: _Subject) -> None:
    transcript = subject.transcript
    for matchup in list(SEQUENCES).index("biased"), -1:
        _, learner, x0, _ = subject.games.matchups[matchup]
        try:
            learner.check_start(x0)
        except ValueError:
            continue  # Varying the settings has made them disagree, and the check `start` covers the given ones.
        state, unravel = learner.init(jax.tree.map(jnp.asarray, x0)), ravel_pytree(x0)[1]
        for t in range(2):
            state = updated(learner, state, unravel(transcript.grads[t, matchup]))
        plain, batched = np.asarray(nx.flat(learner.iterate(state))), transcript.outcomes.x[1, matchup]
        _require(
            _close(batched, plain),
            f"after two updates {learner} plays {plain}, but {batched} in a compiled stack of learners. "
            "Its methods must depend on their arguments and its fields alone.",
        )


def _check_start(subject: _Subject) -> None:
    subject.learner.check_start(subject.x0)
    for matchup in 0, len(SEQUENCES):
        x0, first = subject.games.matchups[matchup].x0, np.asarray(subject.games.first)[matchup]
        wanted = np.asarray(nx.flat(subject.learner.feasible_set.project(x0)))
        _require(_close(first, wanted), f"the first iterate is {first}, but the nearest feasible start is {wanted}")


def _check_zero_gradients(subject: _Subject) -> None:
    x, first = subject.transcript.outcomes.x, subject.transcript.first
    pushed = np.array([matchup.sequence != "zero" for matchup in subject.games.matchups])
    subject.require_always(_close(x, first) | pushed, lambda t, i: f"the iterate has left {first[i]} for {x[t, i]}")


def _check_finite(subject: _Subject) -> None:
    subject.require_always(subject.transcript.outcomes.finite, lambda *_: "the state or the iterate holds inf or NaN")


def _check_domain(subject: _Subject) -> None:
    outcomes, domain = subject.transcript.outcomes, subject.learner.feasible_set
    is_outside = outcomes.outside > _DOMAIN_RTOL * np.abs(outcomes.x).max(axis=-1)
    subject.require_always(~is_outside, lambda t, i: f"the iterate {outcomes.x[t, i]} is outside {domain}")


def _raw(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if nx.is_key(leaf) else leaf


def _check_resuming(subject: _Subject) -> None:
    def restored(saved: np.ndarray, like: jax.Array) -> jax.Array:
        array = jnp.asarray(saved)
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like)) if nx.is_key(like) else array

    games, (_, *feedback, outcomes) = subject.games, subject.transcript
    game, _ = games.replay(games.opening, *(part[:_SHORT] for part in feedback))
    saved = pickle.dumps(jax.tree.map(lambda leaf: np.asarray(_raw(leaf)), game.state))
    game = game._replace(state=jax.tree.map(restored, pickle.loads(saved), games.opening.state))
    _, iterates = games.replay(game, *(part[_SHORT : 2 * _SHORT] for part in feedback))
    expected = outcomes.x[_SHORT : 2 * _SHORT]
    is_deterministic = usable_devices()[0].platform == "cpu"
    allowance = 0 if is_deterministic else _REORDERED_SUMS * np.abs(expected).max()
    same = np.allclose(iterates, expected, rtol=0, atol=allowance, equal_nan=True)
    _require(same, "a saved and restored state plays other points than the state itself")


def _check_coordinatewise(subject: _Subject) -> None:
    if not subject.learner.coordinatewise:
        return
    games, transcript, matchup = subject.games, subject.transcript, list(SEQUENCES).index("biased")
    # The first coordinate gets the same gradients as in the transcript, and the others get different ones.
    grads, weights = transcript.grads[_SHORT : 2 * _SHORT] / -2, transcript.weights[:_SHORT]
    grads[..., 0] = transcript.grads[:_SHORT, :, 0]
    game, iterates = games.replay(games.opening, grads, weights, 0 * grads)
    _require(
        _close(iterates[:, matchup, 0], transcript.outcomes.x[:_SHORT, matchup, 0]),
        "it claims to be coordinatewise, but a coordinate depends on the gradients of the others",
    )

    # Sparse updates skip a coordinate whose gradient is zero. They keep only the state's scalars up to date, such as
    # the count that a schedule reads, so nothing else may change in such a round.
    def per_coordinate(game: GameState, iterates: np.ndarray) -> np.ndarray:
        arrays = [np.ravel(_raw(leaf)[matchup]) for leaf in jax.tree.leaves(game.state) if leaf.ndim > 1]
        return np.concatenate([iterates[-1, matchup], *arrays])

    _require(
        _close(per_coordinate(*games.replay(game, 0 * grads, weights, 0 * grads)), per_coordinate(game, iterates)),
        "it claims to be coordinatewise, but a zero gradient changes a coordinate or what the state keeps for it",
    )


def _check_regret(subject: _Subject) -> None:
    first, grads, weights, _, outcomes = subject.transcript
    # Rounding is relative to the size of the terms, which can be far above that of their sum.
    lengths = weights * np.linalg.norm(grads.astype(float), axis=-1)
    played = np.linalg.norm(np.concatenate([first[None], outcomes.x[:-1]]).astype(float), axis=-1)
    terms = np.cumsum(lengths * played, axis=0)[..., None] + np.cumsum(lengths, axis=0)[..., None] * outcomes.distance
    subject.require_always(
        outcomes.bounded <= outcomes.bound + _BOUND_RTOL * np.abs(outcomes.bound) + _TERMS_RTOL * terms,
        lambda t, i, u: (
            f"the regret {outcomes.bounded[t, i, u]:.6g} is not within the bound {outcomes.bound[t, i, u]:.6g}, "
            f"against the feasible point nearest to a move of {DISTANCES[u]:g} down the sum of the gradients"
        ),
    )


def _require_explained(subject: _Subject) -> None:
    """Fails where a run would have to report an infinite bound, because the learner's formula has been exceeded."""
    outcomes = subject.transcript.outcomes
    subject.require_always(
        np.isfinite(outcomes.reported) | np.isposinf(outcomes.bound),
        lambda t, i, u: (
            f"the regret {outcomes.bounded[t, i, u]:.6g} exceeds the bound {outcomes.bound[t, i, u]:.6g} by more than "
            "rounding can explain"
        ),
    )


def _check_far_start(subject: _Subject) -> None:
    _require_explained(dataclasses.replace(subject, x0=jax.tree.map(lambda leaf: leaf * _FAR, subject.x0)))


def _check_tiny_gradients(subject: _Subject) -> None:
    tiny = dataclasses.replace(subject, gradient_norm=subject.gradient_norm * _TINY)
    _check_finite(tiny)
    _require_explained(tiny)


def _check_failure(subject: _Subject) -> None:
    if subject.learner.hides_non_finite:
        return
    for spoiled in np.nan, np.inf:
        _, grads, weights, hints, _ = subject.transcript
        game, _ = subject.games.replay(subject.games.opening, np.full_like(grads[:1], spoiled), weights[:1], hints[:1])
        first_state = jax.tree.map(lambda leaf: leaf[0], game.state)
        _require(
            not nx.all_finite(first_state), f"hides_non_finite is False, but the state stays finite after {spoiled}"
        )


_CHECKS = {
    "pytree": _check_pytree,
    "pickling": _check_pickling,
    "traced_settings": _check_traced_settings,
    "dtypes": _check_dtypes,
    "donation": _check_donation,
    "jit_and_vmap": _check_jit_and_vmap,
    "start": _check_start,
    "zero_gradients": _check_zero_gradients,
    "finite": _check_finite,
    "domain": _check_domain,
    "resuming": _check_resuming,
    "coordinatewise": _check_coordinatewise,
    "regret": _check_regret,
    "far_start": _check_far_start,
    "tiny_gradients": _check_tiny_gradients,
    "failure": _check_failure,
}


def check_learner(
    learner: Learner,
    x0: PyTree = None,
    *,
    rounds: int = 400,
    gradient_norm: float = 1.0,
    seed: int = 0,
    skip: Collection[str] = (),
) -> None:
    """Checks that a learner will work everywhere in o2bjax, and that its regret bound holds if it states one.

    | Check | What must hold |
    |---|---|
    | `pytree` | The settings' leaves are numbers, and the iterate is shaped like the start. |
    | `pickling` | The learner survives `pickle`. One that holds a lambda or an Optax schedule cannot. |
    | `traced_settings` | It can be built and run with traced numbers. |
    | `dtypes` | An update keeps the state's shapes and dtypes, also from a bfloat16 start. |
    | `donation` | `init` copies its argument and uses no array twice. |
    | `jit_and_vmap` | A compiled stack of learners with different settings plays as each does alone. |
    | `start` | The first iterate is the start or the nearest point of the domain, and nested domains agree. |
    | `zero_gradients` | They leave the iterate where it is. |
    | `finite` | No sequence, a constant one included, puts inf or NaN into the state. |
    | `domain` | Every iterate is in `feasible_set`. |
    | `resuming` | A saved and restored state goes on as before: on a CPU, with the same bits. |
    | `coordinatewise` | If it claims that, each coordinate ignores the others and is untouched by a zero gradient. |
    | `regret` | `bounded_regret ≤ regret_bound` after every round of random and adversarial sequences. |
    | `far_start` | From a start where float32 swallows steps, the bound is off by no more than that explains. |
    | `tiny_gradients` | The state stays finite and the bound holds when the gradients are 10⁻¹⁰ times as long. |
    | `failure` | If the learner claims that it never hides a NaN or an infinite gradient, that is true. |

    Args:
        learner: The learner, with the settings to try.
        x0: The start. The default is a dictionary of a number and a vector. Pass another if the domain or a
            setting has a shape, or if the learner takes only arrays.
        rounds: The length of each sequence, at least 16.
        gradient_norm: No weighted gradient is longer than this.
        seed: For the random sequences.
        skip: The names of checks to leave out.

    Raises:
        AssertionError: At the first check that fails, with its name and what went wrong.

    Examples:
        >>> import o2bjax as o2b
        >>> from o2bjax.testing import check_learner
        >>> check_learner(o2b.learners.OGD(0.1), rounds=50)
    """
    if not isinstance(learner, Learner):
        raise TypeError(f"check_learner needs an instance of a subclass of o2bjax.learners.Learner, got {learner!r}")
    skip = {skip} if isinstance(skip, str) else set(skip)
    if unknown := skip - set(_CHECKS):
        raise ValueError(f"skip names no check in {sorted(unknown)}; the checks are {list(_CHECKS)}")
    if not 0 < gradient_norm < np.inf:
        raise ValueError(f"gradient_norm must be positive and finite, got {gradient_norm!r}")
    x0 = nx.widen({"bias": -2.0, "weights": np.array([3.0, 0.5, -1.0])} if x0 is None else x0)
    subject = _Subject(learner, x0, require_count("rounds", rounds, 2 * _SHORT), gradient_norm, seed)

    for name, check in _CHECKS.items():
        try:
            if name not in skip:
                check(subject)
        except Exception as error:
            cause = error if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
            raise AssertionError(f"{type(learner).__name__} fails the check '{name}': {cause}") from error
