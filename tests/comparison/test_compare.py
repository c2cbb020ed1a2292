import csv

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from driver.problem import DATA, X0, X, Y, loss
from scipy import stats

import o2bjax as o2b
from o2bjax.comparison import Run
from o2bjax.learners import KT, OGD

METHODS = {
    "=KT $x$": o2b.classic(KT(gradient_bound=3)),
    "OGD": [o2b.classic(OGD(step_size)) for step_size in (0.001, 0.3, 1e38)],
    "Adam": [
        [o2b.last_iterate(o2b.from_optax(optax.adam, learning_rate=rate, b1=b1)) for rate in (1e-4, 1e-3)]
        for b1 in (0, 0.9)
    ],
}


@pytest.fixture(scope="module")
def table():
    return o2b.compare(loss, X0, DATA, METHODS, steps=200, seeds=[3, 1, 4, 5], record_at=[10, 200])


def test_the_frame_has_a_row_for_each_run_and_record(table):
    frame = table.to_frame()
    assert list(frame) == ["method", "setting", "step_size", "learning_rate", "b1", "seed", "step", "ok", "objective"]
    assert len(frame) == (1 + 3 + 4) * 4 * 2
    row = frame.query("step_size == 0.3 and seed == 4 and step == 200")
    x = o2b.minimize(loss, X0, DATA, METHODS["OGD"][1], steps=200, key=jax.random.key(4)).x
    assert row["objective"].item() == pytest.approx(np.logaddexp(0, -Y * (X @ np.float64(x))).mean(), rel=1e-5)
    assert frame.query("step_size > 1")["objective"].isna().all() and frame["ok"].sum() == 7 * 4 * 2


def test_best_settings_and_paired_intervals_are_those_of_scipy(table):
    best, final = table.best(), table.to_frame().query("step == 200")
    assert best.index[0] == "OGD" and best.loc["OGD", "setting"] == "step_size=0.3"
    assert best["on_edge"].to_dict() == {"OGD": False, "=KT $x$": False, "Adam": True}
    leader, other = final.query("step_size == 0.3")["objective"], final.query("method == '=KT $x$'")["objective"]
    paired, alone = (
        stats.ttest_rel(other, leader).confidence_interval(),
        stats.ttest_1samp(other, 0).confidence_interval(),
    )
    np.testing.assert_allclose(
        best.loc["=KT $x$", ["low", "high", "difference_low", "difference_high"]].tolist(), [*alone, *paired]
    )
    assert table.best(maximize=True).loc["OGD", "setting"] == "step_size=0.001"
    with pytest.raises(ValueError, match="'objective'"):
        table.best("accuracy")


@pytest.mark.slow
def test_files_keep_names_as_text(table, tmp_path):
    for suffix, start in ("png", b"\x89PNG"), ("PDF", b"%PDF"), ("svg", b"<?xml"):
        figure = table.plot(tmp_path / f"figure.{suffix}")
        assert (tmp_path / f"figure.{suffix}").read_bytes().startswith(start)
    assert [axes.get_xlabel() for axes in figure.axes] == ["step", "step_size", "learning_rate", "b1"]
    assert not figure.legends[0].get_texts()[0].get_parse_math()
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    assert names[:2] == ["=KT $x$", "OGD (best: step_size=0.3; diverged where not shown)"]
    with pytest.raises(ValueError, match="must end in"):
        table.plot(tmp_path / "figure.docx")
    table.to_csv(tmp_path / "runs.csv")
    assert list(csv.reader((tmp_path / "runs.csv").read_text().splitlines()))[1][:4] == ["'=KT $x$", "", "", ""]


def test_metrics_and_ready_made_optimisers_get_their_own_names():
    batch_loss = o2b.BatchLoss(lambda w, batch, *_: (loss(w, (batch[0][0], batch[1][0])), None, {"size": w @ w}))
    grid = [o2b.schedule_free_adamw(rate, warmup) for rate, warmup in ((0.1, 1), (0.2, 5))]
    record = lambda w: {"ends": jnp.array([w[0], w[-1]]), "size": w @ w}
    table = o2b.compare(batch_loss, X0, DATA, {"AdamW": grid}, steps=5, seeds=2, record=record)
    assert table.metrics == ["ends[0]", "ends[1]", "size", "training size"]
    assert table.to_frame()["setting"][0] == "learning_rate=0.1, warmup_steps=1"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"methods": [METHODS["OGD"]]}, "dict from names"),
        ({"methods": {"Fine": METHODS["OGD"], "Bare": OGD(0.1)}}, "Bare: method must be"),
        ({"data": jax.random.normal}, "pass record="),
    ],
)
def test_what_cannot_be_compared_is_refused_before_anything_runs(changes, cause, compilations):
    with pytest.raises((TypeError, ValueError), match=cause):
        o2b.compare(**{"loss": loss, "x0": X0, "data": DATA, "methods": METHODS} | changes, steps=1, seeds=1)
    assert not [name for name in compilations if "_in_turn" in name or "_begin" in name]


def test_a_record_keeps_a_name_that_the_table_would_use():
    record = lambda w: {"regret": jnp.full((), 7.0)}
    table = o2b.compare(loss, X0, DATA, {"OGD": METHODS["OGD"][1]}, steps=5, seeds=1, record=record, regret=X0)
    assert table.metrics == ["regret", "built-in regret"]
    assert (table.to_frame()["regret"] == 7).all()


def test_a_grid_may_vary_an_array():
    def grid(lows):
        return [o2b.classic(OGD(0.1, o2b.domains.Box(low, 1.0))) for low in lows]

    methods = {"Arrays": grid(-np.outer([0.01, 1], np.ones(5))), "Numbers": grid([-0.01, -1.0])}
    table = o2b.compare(loss, X0, DATA, methods, steps=20, seeds=2, record_at=[5, 20])
    best = table.best()
    assert best["on_edge"].to_dict() == {"Arrays": False, "Numbers": True}
    level = table.plot().axes[1].lines[0]
    np.testing.assert_allclose(level.get_ydata(), best.loc["Arrays", "mean"])


def test_a_comparison_without_records_is_refused():
    with pytest.raises(ValueError, match="steps must be positive"):
        o2b.compare(loss, X0, DATA, {"OGD": METHODS["OGD"][1]}, steps=0, seeds=1)


def two_methods(metric):
    return o2b.Comparison([Run(method, {}, 0, 1, True, {metric: value}) for method, value in (("high", 1), ("low", 0))])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("metric", "best"),
    [
        *((name, "low") for name in ("inaccuracy", "loss", "test_rmse", "sauce")),
        *((name, "high") for name in ("accuracy", "AUC", "test_accuracy", "val/roc_auc", "training acc", "auc[1]")),
    ],
)
def test_only_an_exact_name_makes_more_better(metric, best):
    assert two_methods(metric).best().index[0] == best and f"{best}est {metric}" in repr(two_methods(metric))
    assert two_methods(metric).best(maximize=best == "low").index[0] != best


@pytest.mark.parametrize("metric", ["accuracy_drop", "1 - accuracy", "one_minus_auc"])
def test_a_name_that_only_mentions_a_score_is_minimised_with_a_warning(metric):
    with pytest.warns(UserWarning, match="pass maximize="):
        assert two_methods(metric).best().index[0] == "low"


def test_a_users_setting_keeps_its_name():
    class Rated(OGD):
        rate: float = 1.0

    table = o2b.compare(
        loss, X0, DATA, {"own": [o2b.classic(Rated(0.1, rate=r)) for r in (1.0, 2.0)]}, steps=2, seeds=1
    )
    assert set(table.to_frame()["rate"]) == {1, 2}
