import functools
import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from solver.problems import (
    ZEROS,
    X,
    Y,
    absolute,
    assert_proved,
    least_absolute,
    least_squares,
    logistic,
    slow,
    smooth_minimum,
    squared,
)

import o2bjax as o2b
from o2bjax.domains import Ball, Box, Domain, L1Ball, Product, Simplex
from o2bjax.penalties import L1, L2, GroupL1
from o2bjax.tracing import _jit

POLYHEDRA = {
    "free": (None, {}),
    "box": (Box(-0.5, 0.3), {"lower": -0.5, "upper": 0.3}),
    "orthant": (Box(0.0, np.inf), {"lower": 0.0}),
    "simplex": (Simplex(), {"lower": 0.0, "total": 1.0}),
    "l1 ball": (L1Ball(1.5), {"l1_radius": 1.5}),
}


@pytest.mark.parametrize(("name", "l1"), list(zip(POLYHEDRA, [0.1, 0.0, 0.1, 0.0, 0.1], strict=True)))
@slow
def test_a_kinked_loss_agrees_with_a_linear_program(name, l1):
    domain, program = POLYHEDRA[name]
    solution = o2b.solve(absolute, ZEROS, (X, Y), domain, L1(l1) if l1 else None)
    assert_proved(solution, least_absolute(X, Y, l1, **program))
    assert solution.value == pytest.approx(np.abs(X @ solution.x - Y).mean() + l1 * np.abs(solution.x).sum(), rel=1e-12)
    assert domain is None or domain.contains(solution.x)


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from(sorted(POLYHEDRA)), st.sampled_from([1e-2, 1e-6]), st.booleans())
@slow
def test_no_interval_misses_the_truth(seed, name, rtol, is_collinear):
    generator, (domain, program) = np.random.default_rng(seed), POLYHEDRA[name]
    rows = generator.standard_t(3, size=X.shape) * 10 ** generator.uniform(-2, 4, (1, 6))
    rows[:, 0] = rows[:, 1] if is_collinear else rows[:, 0]
    targets = Y * 10 ** generator.uniform(-2, 2)
    minimum = least_absolute(rows, targets, **program)
    assert_proved(o2b.solve(absolute, ZEROS, (rows, targets), domain, rtol=rtol), minimum, rtol, 1e-8 * minimum)
    with jax.enable_x64():
        point = np.asarray((domain or Box()).project(generator.normal(size=6)))
    proof, truth = (
        o2b.certify(absolute, point, (rows, targets), domain),
        np.abs(rows @ point - targets).mean() - minimum,
    )
    assert proof.floor - 1e-8 * minimum <= truth <= proof.gap + 1e-8 * minimum <= 1.51 * truth + 1e-7 * minimum


class Disc(Domain):
    """A user's own domain, of which the solver sees only these methods."""

    def project(self, x):
        return x / jnp.maximum(jnp.linalg.norm(x), 1)

    def diameter(self, like):
        return jnp.asarray(2.0)

    def extreme_point(self, direction):
        return direction / jnp.maximum(jnp.linalg.norm(direction), 1e-30)


@pytest.mark.parametrize(("domain", "middle"), [(Ball(1.0, 0.2), 0.2), (Disc(), 0.0)], ids=["ball", "own"])
@slow
def test_a_curved_domain(domain, middle):
    inside = {"type": "ineq", "fun": lambda w: 1 - np.sum((w - middle) ** 2)}
    minimum = smooth_minimum(lambda w: np.logaddexp(0, -np.sign(Y) * (X @ w)).mean(), ZEROS, constraints=inside)
    assert_proved(o2b.solve(logistic, ZEROS, (X, Y), domain), minimum)


@slow
def test_the_lasso_has_the_zeros_of_coordinate_descent():
    from sklearn.linear_model import Lasso

    peer = Lasso(0.2, fit_intercept=False, tol=1e-13).fit(X, Y).coef_
    solution = o2b.solve(squared, ZEROS, (X, Y), penalty=L1(0.2), rtol=1e-7)
    assert_proved(solution, np.mean((X @ peer - Y) ** 2) / 2 + 0.2 * np.abs(peer).sum(), 1e-7)
    assert (solution.x == 0).tolist() == (peer == 0).tolist() and (peer == 0).any()


@slow
def test_settings_may_be_lists_as_they_may_in_minimize():
    numbers = [0.1, 0.2, 0.0, 0.0, 0.3, 0.1]
    from_lists, from_arrays = (
        o2b.solve(absolute, ZEROS, (X, Y), Ball(1.0, given), L1(given)) for given in (numbers, np.array(numbers))
    )
    assert from_lists.converged and from_lists.value == pytest.approx(from_arrays.value, rel=1e-9)


@slow
def test_groups_on_one_leaf_of_a_pytree():
    from sklearn.linear_model import MultiTaskLasso

    def loss(model, example):
        return jnp.sum((example["row"] @ model["w"] + model["b"] - example["targets"]) ** 2) / 2

    targets = np.column_stack([Y + 5, X[:, 0] - Y])
    peer = MultiTaskLasso(0.3, tol=1e-13).fit(X, targets)
    minimum = np.sum((peer.predict(X) - targets) ** 2) / 600 + 0.3 * np.linalg.norm(peer.coef_, axis=0).sum()
    start, penalty = {"w": np.zeros((6, 2)), "b": np.zeros(2)}, {"w": GroupL1(0.3, axis=1), "b": None}
    solution = o2b.solve(loss, start, {"row": X, "targets": targets}, penalty=penalty, rtol=1e-6)
    assert_proved(solution, minimum, 1e-6)
    assert (solution.x["w"] == 0).tolist() == (peer.coef_.T == 0).tolist() and (peer.coef_ == 0).any()


@slow
def test_a_product_of_a_simplex_and_a_free_number():
    def loss(x, example):
        return jnp.abs(example[0] @ x["shares"] + x["level"] - example[1])

    domain, start = Product({"shares": Simplex(), "level": None}), {"shares": np.full(6, 1 / 6), "level": 0.0}
    solution = o2b.solve(loss, start, (X, Y + 100), domain, rtol=1e-6)
    assert_proved(solution, least_absolute(X, Y + 100 - solution.x["level"], lower=0, total=1), 1e-6, 1e-5)
    assert solution.x["level"] == pytest.approx(np.median(Y + 100 - X @ solution.x["shares"]), abs=0.02)
    assert (solution.x["shares"] == 0).any()


@slow
def test_the_scales_of_the_columns_do_not_matter():
    raw = np.column_stack([X[:, :4] * [[0.01, 1, 1e4, 1]], 1.7e9 + 1e5 * X[:, 4], np.ones(300)])
    solution = o2b.solve(squared, ZEROS, (raw, Y))
    assert_proved(solution, least_squares(raw, Y))
    assert solution.epochs < 20


@slow
def test_a_deterministic_objective():
    def worst(w, _):
        return jnp.abs(X[:40] @ w - Y[:40]).max()

    from scipy.optimize import linprog

    rows = np.block([[X[:40], -np.ones((40, 1))], [-X[:40], -np.ones((40, 1))]])
    assert_proved(
        o2b.solve(worst, ZEROS, None), linprog(np.eye(7)[6], rows, np.append(Y[:40], -Y[:40]), bounds=(None, None)).fun
    )


@slow
def test_a_rare_category_with_one_class_has_no_minimiser_and_still_gets_a_proof():
    rows = np.column_stack([X[:, :5], np.arange(300) < 5])
    labels = np.where(np.arange(300) < 5, 1.0, Y)
    limit = smooth_minimum(lambda w: np.logaddexp(0, -np.sign(Y[5:]) * (X[5:, :5] @ w)).sum() / 300, np.zeros(5))
    assert_proved(o2b.solve(logistic, ZEROS, (rows, labels)), limit)


@slow
def test_kinks_that_give_a_false_gradient_at_the_start_are_stepped_off():
    def stable(w, example):
        margin = -jnp.sign(example[1]) * (example[0] @ w)
        return jnp.maximum(margin, 0) + jnp.log1p(jnp.exp(-jnp.abs(margin)))

    assert_proved(
        o2b.solve(stable, ZEROS, (X, Y)), smooth_minimum(lambda w: np.logaddexp(0, -np.sign(Y) * (X @ w)).mean(), ZEROS)
    )


@slow
def test_losses_that_are_not_finite_everywhere():
    barrier = o2b.solve(lambda w, row: jnp.sum(row**2 * w - jnp.log(w)), np.full(6, 100.0), X)
    assert_proved(barrier, np.sum(1 + np.log(np.mean(X**2, axis=0))))
    entropy = o2b.solve(lambda w, row: jax.scipy.special.xlogy(w, w).sum() + row @ w, np.eye(6)[0], X, Simplex())
    assert_proved(entropy, -np.log(np.exp(-X.mean(axis=0)).sum()))


@pytest.mark.parametrize("domain", [None, Box(-0.01, 0.01)], ids=["penalty", "box"])
@slow
def test_many_dimensions_with_a_free_intercept(domain):
    rows = np.random.default_rng(1).normal(size=(60, 1500)) / 10
    targets, centred = Y[:60] + 3, rows - rows.mean(axis=0)

    def loss(model, example):
        return (example[0] @ model[0] + model[1] - example[1]) ** 2 / 2

    if domain is None:
        minimum, options = least_squares(centred, targets - targets.mean(), 0.5), {"penalty": (L2(0.5), None)}
    else:
        from scipy.optimize import lsq_linear

        minimum = lsq_linear(centred, targets - targets.mean(), (-0.01, 0.01), "bvls").cost / 60
        options = {"domain": Product((domain, None))}
    assert_proved(o2b.solve(loss, (np.zeros(1500), 0.0), (rows, targets), **options), minimum)


@slow
def test_the_answer_has_the_kind_of_the_start_and_the_value_is_that_of_the_answer():
    narrow = o2b.solve(absolute, jnp.zeros(6), (jnp.asarray(X), jnp.asarray(Y)))
    assert isinstance(narrow.x, jax.Array) and narrow.x.dtype == jnp.float32 and not jax.config.jax_enable_x64
    rows, targets, x = (np.float32(array).astype(float) for array in (X, Y, narrow.x))
    assert narrow.value == pytest.approx(np.abs(rows @ x - targets).mean(), rel=1e-13)
    assert o2b.solve(absolute, ZEROS, (X, Y)).x.dtype == np.float64


@slow
def test_a_jax_start_in_float64_is_not_rounded_on_the_way_back():
    with jax.enable_x64():
        start = jnp.zeros(6)
    assert o2b.solve(absolute, start, (X, Y)).x.dtype == o2b.certify(absolute, start, (X, Y)).x.dtype == np.float64


@slow
def test_a_number_that_is_bound_to_the_loss_may_change_between_calls():
    def shifted(w, example, shift):
        return absolute(w, (example[0], example[1] + shift))

    for shift in (0.0, 5.0):
        solution = o2b.solve(jax.tree_util.Partial(shifted, shift=shift), ZEROS, (X, Y))
        assert_proved(solution, least_absolute(X, Y + shift))


def test_it_repeats_exactly_compiles_once_and_pickles(compilations):
    first = o2b.solve(absolute, ZEROS, (X, Y), penalty=L1(0.1))
    compilations.clear()
    second = pickle.loads(pickle.dumps(o2b.solve(absolute, ZEROS, (X, Y), penalty=L1(0.1))))
    o2b.solve(absolute, ZEROS, (X[:293], Y[:293]), penalty=L1(0.2))
    assert not compilations and np.array_equal(first.x, second.x) and first.gap == second.gap


@slow
def test_history_plot_and_progress(tmp_path, capsys, compilations):
    solution = o2b.solve(absolute, ZEROS, (X, Y), progress=True)
    assert compilations.count("jit(_step)") <= 1
    epochs, values, gaps = solution.history
    assert (epochs[-1], values[-1], gaps[-1]) == (solution.epochs, solution.value, solution.gap)
    assert np.all(np.diff(values) <= 0) and np.all(values - gaps <= least_absolute(X, Y))
    assert f"gap {solution.gap:.3g}" in capsys.readouterr().err
    assert len(solution.plot(tmp_path / "history.pdf").axes[0].lines) == 3
    assert (tmp_path / "history.pdf").read_bytes().startswith(b"%PDF")


@pytest.fixture(scope="module")
def large():
    generator = np.random.default_rng(2)
    rows = generator.normal(size=(60_000, 6)) * [[0.01, 1, 1, 1, 100, 1e4]]
    return rows, rows @ [100, 1, 1, 1, 0.01, 1e-4] + generator.normal(size=60_000)


@pytest.mark.parametrize("domain", [None, Box(-1.0, 200.0)], ids=["free", "box"])
@slow
def test_on_a_large_table_the_stages_do_the_bulk_in_under_an_epoch(large, domain):
    solution, minimum = o2b.solve(squared, ZEROS, large, domain), least_squares(*large)
    assert_proved(solution, minimum)
    epochs, values, _ = solution.history
    assert 2 < epochs[1] <= 2.5 and values[1] - minimum < 0.002 * (values[0] - minimum)


@slow
def test_a_memory_map_is_read_in_chunks(large, tmp_path, monkeypatch):
    monkeypatch.setattr("o2bjax.solver.problem._table._CHUNK_BYTES", 1 << 17)
    monkeypatch.setattr("o2bjax.solver.problem._host_rows._WINDOW_BYTES", 1 << 19)
    np.save(tmp_path / "rows.npy", large[0])
    mapped = o2b.solve(squared, ZEROS, (np.load(tmp_path / "rows.npy", mmap_mode="r"), large[1]))
    assert_proved(mapped, least_squares(*large))


@slow
def test_a_memory_map_in_which_few_rows_have_any_weight(large, tmp_path, monkeypatch):
    monkeypatch.setattr("o2bjax.solver.problem._host_rows._WINDOW_BYTES", 1 << 13)
    np.save(tmp_path / "rows.npy", large[0])
    data, counts = (np.load(tmp_path / "rows.npy", mmap_mode="r"), large[1]), np.arange(len(large[1])) % 1499 == 0
    solution = o2b.solve(squared, ZEROS, data, sample_weight=counts.astype(float))
    assert_proved(solution, least_squares(large[0][counts], large[1][counts]))


@slow
def test_a_users_method_makes_the_stages_and_lends_its_domain():
    method = o2b.schedule_free(o2b.learners.AdaGrad(domain=Box(-0.5, 0.3)))
    solution, minimum = o2b.solve(absolute, ZEROS, (X, Y), method=method), least_absolute(X, Y, 0, -0.5, 0.3)
    assert_proved(solution, minimum)
    assert solution.history.epochs[1] > 3 and solution.history.values[1] < 1.02 * minimum
    bettor = o2b.solve(absolute, ZEROS, (X, Y), Box(-0.5, 0.3), method=o2b.classic(o2b.learners.KT()))
    assert_proved(bettor, minimum)


@slow
def test_a_number_that_the_loss_reads_may_change_between_calls():
    rows, shift = np.linspace(-1, 1, 11), [0.0]

    def loss(x, row):
        return (x - row - shift[0]) ** 2

    for shift[0] in 1.0, 5.0:
        np.testing.assert_allclose(o2b.solve(loss, 0.0, rows, rtol=1e-8).x, shift[0], rtol=1e-3)
    shift[0] = 7.0
    assert o2b.certify(loss, 5.0, rows).gap >= 4


@slow
def test_weights_count_as_repeats_and_a_row_with_none_may_hold_anything():
    repeats = np.arange(300) % 4
    solution = o2b.solve(absolute, ZEROS, (X, np.where(repeats, Y, np.nan)), sample_weight=repeats)
    assert_proved(solution, least_absolute(X.repeat(repeats, axis=0), Y.repeat(repeats)))


@slow
def test_a_float32_answer_is_inside_its_box():
    x = o2b.solve(absolute, np.float32(ZEROS), (X, Y), Box(0.0, 0.1)).x
    assert x.dtype == np.float32 and 0.09999999 < np.float64(x).max() <= 0.1 and x.min() >= 0


def poisson(w, example):
    return jnp.exp(example[0] @ w) - example[1] * (example[0] @ w) + example[2]


@pytest.mark.parametrize("constant", [0.0, 1e7])
@slow
def test_a_constant_in_the_loss_does_not_decide_the_accuracy(constant):
    generator = np.random.default_rng(0)
    rows = np.column_stack([generator.normal(size=(50_000, 5)), np.ones(50_000)])
    best = np.array([0.1, -0.1, 0.05, 0, 0.02, 6])
    counts = generator.poisson(np.exp(rows @ best)).astype(float)
    for _ in range(5):
        covariance = np.linalg.inv(rows.T * np.exp(rows @ best)[None] @ rows)
        best += covariance @ rows.T @ (counts - np.exp(rows @ best))
    general = o2b.solve(poisson, ZEROS, (rows, counts, np.full(50_000, constant)))
    linear = o2b.solve(o2b.losses.Tweedie(1), ZEROS, (rows, counts))
    assert np.all(np.abs([general.x - best, linear.x - best]) <= 0.1 * np.sqrt(covariance.diagonal()))


@pytest.mark.parametrize("columns", [513, 1025])
@slow
def test_no_width_is_a_cliff(columns):
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(2000, columns)) * np.geomspace(1, 1e4, columns)[None]
    targets = rows[:, 0] + generator.normal(size=2000)
    assert_proved(
        o2b.solve(squared, np.zeros(columns), (rows, targets), penalty=L2(0.01)), least_squares(rows, targets, 0.01)
    )


@slow
def test_a_loop_over_dimensions_keeps_few_programs(monkeypatch):
    """Each takes a thousand memory mappings, so a process that kept them all would be killed."""
    monkeypatch.setattr(_jit, "_kept_large", functools.lru_cache(1)(_jit._jitted))
    client, counts = jax.devices()[0].client, []
    for width in 1, 2:
        o2b.solve(squared, np.zeros(width), (X[:, :width], Y))
        gc.collect()
        counts.append(sum(each.hlo_modules()[0].name == "jit__run" for each in client.live_executables()))
    assert counts[1] <= counts[0] > 0
