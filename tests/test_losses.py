import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import o2bjax as o2b
from o2bjax import losses

CASES = [
    (losses.Hinge(), lambda m, y: np.maximum(1 - y * m, 0)),
    (losses.SquaredHinge(), lambda m, y: np.maximum(1 - y * m, 0) ** 2),
    (losses.Logistic(), lambda m, y: np.log1p(np.exp(-y * m))),
    (losses.Squared(), lambda m, y: (m - y) ** 2 / 2),
    (losses.Huber(0.7), lambda m, y: scipy.special.huber(0.7, m - y)),
    (losses.EpsilonInsensitive(0.3), lambda m, y: np.maximum(abs(m - y) - 0.3, 0)),
    (losses.Quantile(0.8), lambda m, y: np.maximum(0.8 * (y - m), 0.2 * (m - y))),
]
rng = np.random.default_rng(0)
SCORES, LABELS = 2 * rng.normal(size=200), rng.choice([-1.0, 1.0], 200)


@pytest.mark.parametrize(("loss", "formula"), CASES, ids=[type(loss).__name__ for loss, _ in CASES])
def test_value_derivative_and_conjugate(loss, formula):
    values, slopes = formula(SCORES, LABELS), loss.derivative(SCORES, LABELS)
    np.testing.assert_allclose(loss.value(SCORES, LABELS), values, atol=1e-12)
    np.testing.assert_allclose(slopes, (formula(SCORES + 1e-7, LABELS) - values) / 1e-7, atol=1e-5)
    np.testing.assert_allclose(values + loss.conjugate(slopes, LABELS), slopes * SCORES, atol=1e-12)
    np.testing.assert_allclose(loss.damped_derivative(SCORES, LABELS, slopes, 3.0), slopes, atol=1e-9)
    traced = jax.jit(jax.vmap(jax.grad(lambda m, y: loss({"w": m}, ({"w": 1.0}, y)))))(SCORES, LABELS)
    np.testing.assert_allclose(traced, slopes, atol=1e-5)


def test_conjugate_is_infinite_outside_the_slopes():
    assert losses.Hinge().conjugate(np.array(0.5), np.array(1.0)) == np.inf


@pytest.mark.parametrize("loss", [losses.Hinge(), losses.Logistic()], ids=repr)
def test_label_zero_is_the_negative_class(loss):
    assert jax.grad(loss)(0.0, (1.0, 0)) == jax.grad(loss)(0.0, (1.0, -1.0)) > 0
    assert jnp.isnan(loss(0.0, (1.0, jnp.nan)))


@pytest.mark.parametrize("loss", [losses.Hinge(), losses.SquaredHinge(), losses.Logistic()], ids=repr)
@pytest.mark.parametrize("labels", [[1, 2, 1], [-1, 0, 1], [0.5, 0, 1]], ids=str)
def test_labels_that_would_merge_two_classes_are_refused(loss, labels):
    data, learner = (np.ones(3), np.array(labels)), o2b.learners.OGD(0.1)
    for call in (
        lambda: o2b.minimize(loss, 0.0, data, o2b.classic(learner), steps=3, sampling="sequential"),
        lambda: o2b.sweep(loss, 0.0, data, o2b.classic(learner), steps=3, seeds=1),
        lambda: o2b.play(loss, 0.0, data, learner),
        lambda: o2b.solve(loss, 0.0, data),
    ):
        with pytest.raises(ValueError, match=r"takes the labels -1 and 1, or 0 and 1, but data\[1\] holds"):
            call()


@pytest.mark.parametrize("loss", [losses.Hinge(), losses.Logistic()], ids=repr)
def test_a_label_of_no_class_makes_the_loss_nan(loss):
    for labels in np.array([2.0, 1, 0, -1]), np.array([2, 1, 0, -1]), jnp.array([2, 1, 0, -1]):
        assert np.isnan(loss.value(0.0, labels)).tolist() == [True, False, False, False]
    assert loss(0.5, (1.0, True)) == loss(0.5, (1.0, np.uint8(1))) == loss(-0.5, (1.0, False))


def test_the_multinomial_loss_takes_a_classs_number_or_a_one_hot_vector():
    rng = np.random.default_rng(0)
    x, features, loss = rng.normal(size=(4, 3)).astype(np.float32), np.ones(4, np.float32), losses.Multinomial()
    expected = np.log(np.exp(x.sum(axis=0)).sum()) - x.sum(axis=0)[2]
    np.testing.assert_allclose([loss(x, (features, label)) for label in (2, np.eye(3)[2])], expected, rtol=1e-5)
    assert np.isnan(loss(x, (features, 3)))
