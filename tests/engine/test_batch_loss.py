import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from driver.problem import DATA, PLAIN, ROWS, X0, X, Y, assert_same_bits, loss, method, stop_after

import o2bjax as o2b


def normalised(w, batch, key, state):
    """A linear model behind BatchNorm and dropout."""
    features, labels = batch
    kept = jax.random.bernoulli(key, 0.8, features.shape).astype(features.dtype)
    scores = ((features - features.mean(0, keepdims=True)) * kept) @ w
    value = jnp.logaddexp(0, -labels * scores).mean()
    state = {"mean": 0.9 * state["mean"] + 0.1 * scores.var(), "seen": state["seen"] + len(labels)}
    return value, state, {"loss": value, "right": jnp.sum(labels * scores > 0), "noise": kept.mean()}


def with_state(w, state):
    return w[0], state["seen"]


LOSS = o2b.BatchLoss(normalised, {"mean": 0.0, "seen": 0})
TRAINING = PLAIN | {"loss": LOSS, "batch_size": 8, "record": with_state}


def test_it_follows_a_loop_in_float64_and_averages_the_metrics_between_records():
    def squares(w, batch, key, total):
        errors = batch[0] @ w - batch[1]
        return jnp.mean(errors**2), total + errors.sum(), errors[0]

    options = {"steps": 30, "batch_size": 3, "sampling": "sequential", "record_at": [10, 25]}
    result = o2b.minimize(o2b.BatchLoss(squares, 1.0), X0, DATA, o2b.classic(o2b.learners.OGD(0.1)), **options)
    w, iterates, errors = np.zeros(5), [], []
    for rows in np.arange(90).reshape(30, 3):
        iterates.append(w)
        errors.append(X[rows] @ w - Y[rows])
        w = w - 0.1 * 2 * errors[-1] @ X[rows] / 3
    firsts = np.array(errors)[:, 0]
    expected = np.mean(iterates, 0), 1 + np.sum(errors), firsts[-1], [firsts[:10].mean(), firsts[10:25].mean()]
    found = result.x, result.loss_state, result.metrics, result.history.metrics
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_it_sees_the_rows_that_a_loss_of_one_example_sees(batch_size):
    mean = o2b.BatchLoss(lambda w, batch, key, state: jax.vmap(loss, (None, 0))(w, batch).mean())
    options = PLAIN | {"steps": 50, "batch_size": batch_size, "regret": True, "penalty": o2b.penalties.L1(0.01)}
    ours, theirs = o2b.minimize(**options | {"loss": mean}), o2b.minimize(**options)
    chex.assert_trees_all_close((ours.x, ours.regret), (theirs.x, theirs.regret), atol=1e-5)


def test_every_step_and_seed_has_its_own_key_which_is_not_the_samplers():
    noise = o2b.BatchLoss(lambda w, batch, key, _: (w**2, None, (jax.random.uniform(key), batch[0])))
    runs = o2b.sweep(noise, 0.0, jax.random.uniform, method(), steps=20, seeds=3, record_at=np.arange(1, 21))
    assert len(np.unique(runs.history.metrics)) == 2 * 3 * 20


def test_resuming_sweeping_and_driving_give_the_same_run(tmp_path):
    whole = o2b.minimize(**TRAINING, steps=300, record_at=[100, 300])
    assert whole.history.values[1].tolist() == [800, 2400] and whole.history.metrics["right"][1] > 4
    rest = o2b.minimize(
        **TRAINING, steps=200, record_at=[0, 200], resume=o2b.minimize(**TRAINING, steps=100, record_at=[9, 100])
    )
    assert_same_bits(rest.progress, whole.progress)

    driven = TRAINING | {"steps": 300, "record_at": [100, 300], "checkpoint": tmp_path / "run"}
    assert 0 < o2b.drive(**driven, callbacks=stop_after(1)).step < 100
    assert_same_bits(o2b.drive(**driven), whole)
    for other in LOSS.replace(state={"mean": 1.0, "seen": 0}), LOSS.replace(function=lambda w, *_: w @ w):
        with pytest.raises(o2b.CheckpointError, match="different loss"):
            o2b.drive(**driven | {"loss": other})

    options = {name: value for name, value in TRAINING.items() if name != "key"}
    runs = o2b.sweep(**options, steps=300, seeds=2, record_at=[100, 300])
    second = jax.tree.map(lambda leaf: leaf[1], (runs.x, runs.loss_state, runs.history))
    chex.assert_trees_all_close(second, (whole.x, whole.loss_state, whole.history), atol=1e-5)


def test_an_iterator_takes_a_key_for_the_loss():
    rows = tuple(column[:96] for column in DATA)
    streamed = o2b.drive(**TRAINING | {"data": iter([rows]), "record": None})
    expected = o2b.minimize(**TRAINING | {"data": rows, "record": None}, steps=12, sampling="sequential")
    chex.assert_trees_all_close((streamed.x, streamed.metrics), (expected.x, expected.metrics), atol=1e-6)


def test_a_state_that_is_not_finite_fails_the_run():
    blowing_up = o2b.BatchLoss(lambda w, batch, key, state: (w**2, state * 1e30, None), 1.0)
    assert not o2b.minimize(blowing_up, 1.0, None, method(), steps=3).ok


def test_refreshed_statistics_are_those_at_the_given_point():
    w, stale = np.float32([1, -2, 0, 3, 1]), {"mean": 100.0, "seen": 0}
    fresh = o2b.refresh_statistics(LOSS, w, stale, DATA, batch_size=ROWS, steps=200)
    centred = X - X.mean(0)
    # Dropout keeps an entry with the probability 0.8, which shrinks the scores and adds noise to them.
    expected = 0.64 * np.var(centred @ w) + 0.16 * np.mean(centred**2 @ w**2)
    assert fresh["seen"] == 200 * ROWS and abs(fresh["mean"] / expected - 1) < 0.1


@pytest.mark.parametrize(
    "build",
    [
        lambda: o2b.schedule_free_adamw(0.05, 5, weight_decay=0.1),
        lambda: o2b.schedule_free_muon(warmup_steps=5),
        lambda: o2b.schedule_free_prodigy(initial_step_size=0.01),
        lambda: optax.chain(optax.clip(0.1), o2b.schedule_free_adamw(0.05, lean=True)),
    ],
    ids=["adamw", "muon", "prodigy", "chain"],
)
def test_a_ready_made_optimiser_is_a_method(build):
    def two_layers(params, example):
        return loss(params["kernel"] @ params["v"], example)

    def step(carry, example):
        updates, state = tx.update(jax.grad(two_layers)(carry[0], example), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    tx, start = build(), {"kernel": X[:5, :2], "v": np.float32([1, -1])}
    params, state = jax.jit(lambda: jax.lax.scan(step, (start, tx.init(start)), (X[:40], Y[:40]))[0])()
    result = o2b.minimize(two_layers, start, DATA, tx, steps=40, sampling="sequential")
    chex.assert_trees_all_close(result.x, o2b.averaged_params(state, params), atol=1e-4)


def test_ready_made_optimisers_make_a_grid_and_a_checkpoint_knows_their_settings(tmp_path):
    options = {"loss": loss, "x0": X0, "data": DATA, "steps": 20, "seeds": 1, "checkpoint": tmp_path / "run"}
    runs = o2b.drive(**options, method=[o2b.schedule_free_adamw(rate) for rate in (0, 0.1)])
    assert not np.any(runs.x[0]) and np.all(runs.x[1])
    with pytest.raises(o2b.CheckpointError, match="different method"):
        o2b.drive(**options, method=[o2b.schedule_free_adamw(rate) for rate in (0, 0.2)])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"loss": LOSS.replace(function=lambda w, b, k, state: (w @ w, state))}, "one number, state, metrics"),
        ({"loss": LOSS.replace(function=lambda w, *_: w)}, "one number"),
        ({"loss": o2b.BatchLoss(lambda w, b, k, count: (w @ w, w[0], None), 0)}, "int32.*got float32"),
        ({"certificate": o2b.certificates.LowerModel()}, "one example"),
        ({"variance_reduction": True}, "one example"),
        ({"method": optax.adam(0.1)}, "from_optax"),
        ({"method": o2b.schedule_free_adamw(), "regret": X0}, "no regret"),
    ],
)
def test_what_cannot_work_is_refused(changes, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        o2b.minimize(**TRAINING | changes, steps=1)


def test_a_newcomers_slips_are_explained():
    with pytest.raises(TypeError, match=r"called as function\(x, batch, key, state\)"):
        o2b.minimize(o2b.BatchLoss(lambda x, batch: x), 0.0, None, o2b.schedule_free_prodigy(), steps=1)
    with pytest.raises(TypeError, match="Call it, as in schedule_free_muon"):
        o2b.minimize(lambda x, _: x, 0.0, None, o2b.schedule_free_muon, steps=1)
