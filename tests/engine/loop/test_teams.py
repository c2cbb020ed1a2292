"""Runs made together in vector lanes are the runs that `minimize` makes one by one."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import o2bjax as o2b
from o2bjax.engine import _sweep
from o2bjax.engine.loop import form_teams
from o2bjax.learners import KT, OGD, AdaGrad, AdaGradNorm

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3)).astype(np.float32)
PROBLEM = o2b.losses.Logistic(), np.zeros(3, np.float32), (X, np.sign(X[:, 0] + rng.normal(size=40)))
SIZES = np.geomspace(0.01, 0.3, 8).tolist()
BALL = o2b.domains.Ball(1.0)
needs_lanes = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="An older XLA gains nothing from lanes.")


@pytest.fixture
def teams(monkeypatch):
    """A list that gains the teams of each sweep, formed as if the machine had one core."""
    formed, form = [], _sweep._teams
    monkeypatch.setattr(_sweep, "cpu_workers", lambda *_: 1)
    monkeypatch.setattr(_sweep, "_teams", lambda *arguments: formed.append(form(*arguments)) or formed[-1])
    return formed


def pick(tree, *index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 4))
def test_dealing_and_collecting_returns_each_run_to_its_place(settings, seeds, workers):
    runs = np.arange(settings * seeds).reshape(settings, seeds)
    if (teams := form_teams(settings, seeds, workers)) is None:
        assert runs.size < 16 * workers
        return
    dealt = teams.deal(runs, runs.shape)
    np.testing.assert_array_equal(teams.collect(dealt, runs.shape), runs)
    assert not teams.share_a_seed or (np.ptp(dealt % seeds, axis=1) == 0).all()


@needs_lanes
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda size: o2b.classic(OGD(size, domain=BALL)), {"regret": X[0] / 9, "record": jnp.sum}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (lambda size: o2b.classic(KT(gradient_bound=9 + size)), {"sampling": "shuffle"}),
                (lambda size: o2b.anytime(AdaGrad(size)), {"batch_size": 4}),
                (lambda size: o2b.classic(OGD(size)), {"penalty": o2b.penalties.L1(0.01)}),
                (lambda size: o2b.schedule_free(AdaGradNorm(domain=o2b.domains.Ball(size))), {}),
                (lambda size: o2b.classic(OGD(size, domain=BALL)), {"certificate": o2b.certificates.FromRegret()}),
            ]
        ),
    ],
)
def test_a_team_with_one_seed_makes_the_runs_of_minimize(teams, build, options):
    runs = o2b.sweep(*PROBLEM, list(map(build, SIZES)), steps=200, seeds=2, **options)
    assert teams[0].share_a_seed
    alone = o2b.minimize(*PROBLEM, build(SIZES[5]), steps=200, key=jax.random.key(1), **options)
    for field in "x", "regret", "certificate":
        chex.assert_trees_all_close(pick(getattr(runs, field), 5, 1), getattr(alone, field), rtol=1e-3, atol=1e-6)


@needs_lanes
@pytest.mark.slow
def test_a_team_of_seeds_resumes_and_is_driven(teams, tmp_path):
    arguments = *PROBLEM, o2b.classic(OGD(0.1))
    whole = o2b.sweep(*arguments, steps=200, seeds=7)
    resumed = o2b.sweep(*arguments, steps=130, seeds=7, resume=o2b.sweep(*arguments, steps=70, seeds=7))
    driven = o2b.drive(*arguments, steps=200, seeds=7, checkpoint=tmp_path / "run", progress=False)
    assert not any(each.share_a_seed for each in teams)
    chex.assert_trees_all_equal(whole.x, resumed.x, driven.x)
    np.testing.assert_allclose(whole.x[6], o2b.minimize(*arguments, steps=200, key=jax.random.key(6)).x, rtol=1e-4)


@needs_lanes
def test_a_diverging_run_spares_its_team(teams):
    methods = [o2b.classic(OGD(size)) for size in [*SIZES[:7], 1e4]]
    runs = o2b.sweep(o2b.losses.Squared(), *PROBLEM[1:], methods, steps=200, seeds=1)
    assert teams[0] is not None and runs.ok[:, 0].tolist() == [True] * 7 + [False] and np.isfinite(runs.x[:7]).all()


def test_runs_that_call_back_to_python_are_made_in_turn(teams):
    def record(x):
        return jax.pure_callback(np.negative, x, x)

    runs = o2b.sweep(*PROBLEM, o2b.classic(OGD(0.1)), steps=5, seeds=8, record=record)
    assert teams == [None]
    np.testing.assert_array_equal(runs.history.values[:, -1], -runs.x)
