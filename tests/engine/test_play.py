import jax.numpy as jnp
import numpy as np
import pytest

import o2bjax as o2b

LEARNER = o2b.learners.OGD(0.1, o2b.domains.Box())


def test_a_given_sequence_against_a_float64_recursion():
    targets = np.random.default_rng(0).normal(size=1500)
    result = o2b.play(lambda x, z: (x - z) ** 2 / 2, 0.0, targets, LEARNER, comparator=0.2, record=lambda x: x)
    points = [0.0]
    for target in targets[:-1]:
        points.append(np.clip(points[-1] - 0.1 * (points[-1] - target), -1, 1))
    errors = np.array(points) - targets
    np.testing.assert_allclose(result.values, points, atol=1e-5)
    np.testing.assert_allclose(result.losses, errors**2 / 2, atol=1e-5)
    np.testing.assert_allclose(result.regret, np.cumsum(errors**2 - (0.2 - targets) ** 2) / 2, atol=1e-3)
    np.testing.assert_allclose(result.linearised_regret, np.cumsum(errors * (np.array(points) - 0.2)), atol=1e-3)
    assert np.all(result.linearised_regret <= result.bound + 1e-4)


def test_an_adversary_that_sees_the_point_attains_the_bounds_rate():
    adversary = lambda count, x: (count + 1, jnp.where(x > 0.05, 1.0, -1.0))
    result = o2b.play(jnp.multiply, 0.0, adversary, LEARNER, rounds=100, memory=0)
    assert result.linearised_regret[-1] == pytest.approx(100 * 0.1 / 2)
    assert np.all(result.linearised_regret <= result.bound + 1e-5)


def test_the_length_must_be_known():
    with pytest.raises(ValueError, match="rounds"):
        o2b.play(jnp.multiply, 0.0, lambda memory, x: (memory, x), LEARNER)
    with pytest.raises(ValueError, match="only 3 rows"):
        o2b.play(jnp.multiply, 0.0, np.ones(3), LEARNER, rounds=4)


def test_one_comparator_a_round_gives_the_dynamic_regret():
    targets = np.random.default_rng(0).normal(size=(20, 2))
    game = o2b.play(lambda x, z: jnp.sum((x - z) ** 2), np.zeros(2), targets, LEARNER, comparator=targets)
    np.testing.assert_allclose(game.regret, np.cumsum(game.losses), rtol=1e-5)
    np.testing.assert_allclose(game.linearised_regret, 2 * np.cumsum(game.losses), rtol=1e-5)
    has_left_the_box = np.maximum.accumulate(abs(targets).max(axis=1) > 1)
    assert np.array_equal(np.isinf(game.bound), has_left_the_box) and np.all(game.linearised_regret <= game.bound)
