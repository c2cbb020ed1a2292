"""Options for each method, the count of gradients, and methods that need their horizon."""

import jax.numpy as jnp
import numpy as np
import pytest

import o2bjax as o2b
from o2bjax.learners import OGD
from o2bjax.oracles import TwoPoint

ROWS = np.linspace(0, 4, 10, dtype=np.float32)
PROBLEM = lambda x, row: (x - row) ** 2 / 2, 0.0, ROWS
METHOD = o2b.classic(OGD(0.1))


def objective(x):
    return np.mean((np.asarray(x)[..., None] - ROWS) ** 2, axis=-1) / 2


@pytest.mark.slow
def test_each_method_has_its_own_options_and_its_gradients_are_counted():
    methods = {
        "plain": METHOD,
        "batches": {"method": METHOD, "batch_size": 4, "steps": 8, "record_at": [8], "penalty": o2b.penalties.L2(1)},
        "bandit": {"method": METHOD, "oracle": [TwoPoint(0.1), TwoPoint(1)], "record_state": METHOD.query},
        "SVRG": {"method": METHOD, "variance_reduction": True},
    }
    table = o2b.compare(*PROBLEM, methods, steps=25, seeds=3, record_at=[5, 25])
    frame = table.to_frame()
    last = frame.groupby("method")["gradients evaluated"].max().to_dict()
    assert last == {"plain": 25, "batches": 32, "bandit": 50, "SVRG": 2 * 25 + 3 * 10}
    assert set(frame["radius"].dropna()) == {0.1, 1} and frame["state"].notna().equals(frame["method"] == "bandit")
    x = np.asarray(o2b.sweep(*PROBLEM, METHOD, steps=8, seeds=3, batch_size=4, penalty=o2b.penalties.L2(1)).x)
    np.testing.assert_allclose(frame[frame["method"] == "batches"]["objective"], objective(x) + x**2 / 2, rtol=1e-5)
    axes = table.plot(against="gradients").axes[0]
    assert axes.get_xlabel() == "gradients evaluated" and list(axes.lines[3].get_xdata()) == [20, 80]


@pytest.mark.slow
def test_a_method_that_needs_its_horizon_is_run_anew_for_each():
    def tuned(steps):
        return [o2b.classic(OGD(size / steps**0.5)) for size in (0.5, 1)]

    table = o2b.compare(
        *PROBLEM, {"decay": o2b.linear_decay(OGD(0.3), 100), "tuned": tuned}, steps=100, seeds=2, record_at=[4, 100]
    )
    frame = table.to_frame().query("step == 4")
    for name, method in ("decay", o2b.linear_decay(OGD(0.3), 4)), ("tuned", tuned(4)):
        expected = objective(o2b.sweep(*PROBLEM, method, steps=4, seeds=2).x)
        np.testing.assert_allclose(frame[frame["method"] == name]["objective"], expected.ravel(), rtol=1e-5)
    assert jnp.all(table.results["tuned"].step == 100)


@pytest.mark.parametrize("entry", [{"batch_size": 2}, {"method": METHOD, "seeds": 2}, o2b.schedule_free_muon])
def test_a_bad_entry_is_named(entry):
    with pytest.raises(TypeError, match=r"^mine: "):
        o2b.compare(*PROBLEM, {"mine": entry}, steps=5, seeds=1)


def test_a_horizon_that_cannot_be_made_is_named_before_anything_runs():
    with pytest.raises(ValueError, match=r"^mine is run anew.* 1 steps.*record_at"):
        o2b.compare(*PROBLEM, {"mine": lambda steps: o2b.classic(OGD(steps - 1.5))}, steps=5, seeds=1)


@pytest.mark.slow
def test_a_short_run_that_fails_spares_the_longer_ones():
    def unstable_if_short(steps):
        return o2b.classic(OGD(1e30 if steps < 10 else 0.1))

    table = o2b.compare(*PROBLEM, {"mine": unstable_if_short}, steps=20, seeds=2, record_at=[5, 20])
    assert table.to_frame().groupby("step")["ok"].all().tolist() == [False, True]
    assert table.results["mine"].history.steps.tolist() == [[[5, 20]] * 2]
