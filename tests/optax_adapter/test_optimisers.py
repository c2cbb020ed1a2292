import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax_adapter.training import START, reference, train

import o2bjax as o2b
from o2bjax._numerics import sum_all

OPTIMISERS = {
    "adamw": functools.partial(o2b.schedule_free_adamw, 0.1),
    "lean adamw": functools.partial(o2b.schedule_free_adamw, 0.1, lean=True),
    "muon": o2b.schedule_free_muon,
    "prodigy": o2b.schedule_free_prodigy,
}
each_optimiser = pytest.mark.parametrize("build", OPTIMISERS.values(), ids=OPTIMISERS)


def beside(tx):
    """Runs `tx` and carries an idle o2bjax optimiser along, so that `train` finds an average."""
    return optax.partition({"all": tx, "none": o2b.as_optax(o2b.classic(o2b.learners.OGD(1)))}, lambda _: "all")


def test_adamw_queries_the_same_points_as_optax():
    settings = {"learning_rate": 0.1, "b1": 0.8, "b2": 0.9, "weight_decay": 0.2}
    ours, theirs = o2b.schedule_free_adamw(**settings), optax.contrib.schedule_free_adamw(**settings)
    with jax.numpy_dtype_promotion("standard"):  # Optax's own optimiser mixes integers and floats.
        expected = train(beside(theirs))[0]
    chex.assert_trees_all_close(train(ours)[0], expected, atol=1e-5)


def test_adamw_with_injected_warmup_masked_decay_and_no_interpolation():
    squares = []

    def direction(t, grad, query):
        squares.append(grad**2)
        root = np.average(squares, axis=0, weights=0.9 ** np.arange(t)[::-1]) ** 0.5
        return grad / root + np.array([0.2, 0.2, 0]) * query

    inject = optax.inject_hyperparams(o2b.schedule_free_adamw)
    params, _, average = train(inject(0.1, 4, b1=0.0, b2=0.9, weight_decay=0.2, mask={"w": True, "b": False}))
    warmed = lambda k: min(k / 4, 1)
    expected = reference(lambda t: 0.1 * warmed(t), 0.0, direction=direction, weight=lambda t: warmed(t - 1) ** 2)
    chex.assert_trees_all_close((params, average), expected, atol=1e-5)


def test_prodigy_is_that_of_optax_inside_the_conversion():
    mask = lambda params: {"w": True, "b": False}
    learner = o2b.from_optax(optax.contrib.prodigy(betas=(0.0, 0.99), weight_decay=0.1, weight_decay_mask=mask))
    theirs = o2b.as_optax(o2b.schedule_free(learner, o2b.weights.Polynomial(4), average_only=True))
    ours = optax.inject_hyperparams(o2b.schedule_free_prodigy, "mask")(
        scale=1.0, growth=np.inf, b2=0.99, weight_decay=0.1, mask=mask
    )
    start = jax.tree.map(np.zeros_like, START)  # where Optax's version loses nothing to rounding
    average = train(ours, start, steps=120)[2]
    assert np.abs(average["w"]).max() > 0.01
    chex.assert_trees_all_close(average, train(theirs, start, steps=120)[2], rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({}, 1e-6 * (1 + 0.216 * np.arange(60)) ** 3),
        ({"initial_step_size": 0.1, "growth": 0.05}, 0.1 * 1.05 ** np.arange(60)),
        ({"growth": np.inf, "max_step_size": 1e-4}, np.full(60, 1e-4)),
    ],
)
def test_prodigy_starts_grows_and_stops_as_it_is_told(settings, most):
    # On a linear loss the estimate of the step size grows without end.
    learner = o2b.learners.Prodigy(**settings)
    step = lambda state, _: (learner.update(state, jnp.ones(())), state.step_size)
    sizes = jax.lax.scan(step, learner.init(0.0), length=60)[1]
    assert np.all(sizes <= 1.001 * most) and sizes[-1] > 0.6 * most[-1]
    assert sizes[0] == pytest.approx(settings.get("initial_step_size", 1e-6))


def test_prodigy_finds_its_step_size_at_any_scale():
    def error(scale):
        distance = lambda x, _: jnp.abs(x - scale * jnp.array([2.0, -1.0])).sum()
        average = train(o2b.schedule_free_prodigy(), scale * jnp.ones(2), distance, steps=2000)[2]
        return distance(average, None) / distance(scale * jnp.ones(2), None)

    assert jax.jit(jax.vmap(error))(np.float32([1e-3, 1, 1e4])).max() < 0.05


@pytest.mark.parametrize("warmup_steps", [0, 7])
def test_the_lean_state_follows_the_full_one(warmup_steps):
    lean, full = (o2b.schedule_free_adamw(0.01, warmup_steps, weight_decay=0.1, lean=lean) for lean in (True, False))
    for steps in 1, 3000:
        chex.assert_trees_all_close(train(lean, steps=steps)[::2], train(full, steps=steps)[::2], atol=2e-4)


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("rate", [0.01, None])
def test_muon_follows_a_recursion_in_float64(lean, rate):
    random = np.random.default_rng(0)
    start, targets = random.normal(size=(3, 5)), random.normal(size=(1100, 3, 5))  # The average is recentred once.
    z, query, mean, momentum, total = start, start, start, 0, 0
    for t, target in enumerate(targets, 1):
        total += t**4
        mean = mean + t**4 / total * (z - mean)
        query = 0.7 * mean + 0.3 * z
        momentum = 0.8 * momentum + 0.2 * (query - target)
        ahead = 0.8 * momentum / (1 - 0.8 ** (t + 1)) + 0.2 * (query - target) / (1 - 0.8**t)
        left, values, right = np.linalg.svd(ahead / np.linalg.norm(ahead), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        lengths = np.linalg.norm(direction := left * values @ right, axis=0)
        scale = (
            0.2 * 5**0.5 if rate else 1.75 * (5 / 3) ** 0.5 * (64 / 3) ** 0.25 * np.mean(lengths**2) ** 0.5 / lengths
        )
        z = z - (rate or 0.02 / (1 + t / 300) ** 0.5) * min(t / 9, 1) * (scale * direction + 0.1 * query)
    tx = o2b.schedule_free_muon(rate, warmup_steps=9, b1=0.7, momentum=0.8, weight_decay=0.1, lean=lean)
    distance = lambda x, target: jnp.sum((x - target) ** 2) / 2
    np.testing.assert_allclose(train(tx, np.float32(start), distance, np.float32(targets))[2], mean, atol=2e-4)


@pytest.mark.parametrize(
    ("tx", "copies"),
    [
        (o2b.schedule_free_adamw(lean=True), 2),
        (o2b.schedule_free_muon(), 3),
        (o2b.schedule_free_muon(lean=True), 2),
    ],
)
def test_copies_of_the_parameters(tx, copies):
    params = {"kernel": np.zeros((30, 40), np.float32), "embedding": np.zeros((50, 30), np.float32)}
    assert round(optax.tree.size(jax.eval_shape(tx.init, params)) / optax.tree.size(params), 1) == copies


def test_a_compact_state_needs_the_average_in_the_query():
    for build in o2b.schedule_free_muon, OPTIMISERS["lean adamw"]:
        with pytest.raises(ValueError, match="b1 must be positive"):
            build(b1=0)


@each_optimiser
def test_zero_gradients_leave_the_start(build):
    params, _, average = train(build(), loss=lambda params, _: 0 * params["b"], steps=5)
    chex.assert_trees_all_close(params, average, START, rtol=1e-7)


@each_optimiser
def test_bfloat16_parameters_keep_the_state_of_float32_ones(build):
    fading = np.float32((-1) ** np.arange(5000) / 2 ** (np.arange(5000) // 1000))  # exact in bfloat16
    start = {"narrow": np.ones(1, jnp.bfloat16), "wide": np.ones(1, np.float32)}
    _, state, average = train(build(), start, lambda params, size: size * sum_all(params), fading)
    is_pair = lambda node: isinstance(node, dict) and isinstance(node.get("wide"), jax.Array)
    pairs = list(filter(is_pair, jax.tree.leaves(state, is_pair)))
    assert len(pairs) >= 2
    for pair in pairs:
        np.testing.assert_allclose(pair["narrow"], pair["wide"], rtol=1e-3, strict=True)
    np.testing.assert_allclose(np.float32(average["narrow"]), average["wide"], rtol=2**-8)


@pytest.mark.parametrize(
    "setting", [{"learning_rate": -1}, {"warmup_steps": -1}, {"b1": 1.5}, {"b2": 1}, {"eps": 0}, {"weight_decay": -1}]
)
def test_senseless_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        o2b.schedule_free_adamw(**setting)
