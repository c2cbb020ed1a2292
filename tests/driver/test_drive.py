import io

import jax
import numpy as np
import pytest
from driver.problem import GRID, PLAIN, ROWS, WATCHED, X0, X, Y, assert_same_bits, length, loss, method, stop_after
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize as solve
from tqdm import tqdm

import o2bjax as o2b
from o2bjax.driver._position import Position
from o2bjax.engine import Options, plan_run
from o2bjax.engine.data import as_source


@pytest.mark.parametrize("arguments", [PLAIN, WATCHED], ids=["plain", "watched"])
@pytest.mark.parametrize("steps", [6, 200_000])
def test_the_result_is_that_of_minimize(arguments, steps):
    assert_same_bits(o2b.drive(**arguments, steps=steps), o2b.minimize(**arguments, steps=steps))


@pytest.mark.slow
def test_the_result_is_that_of_sweep():
    result = o2b.drive(**GRID, steps=20_000)
    assert_same_bits(result, o2b.sweep(**GRID, steps=20_000))
    assert result.band().mean.shape == (3, 6)


def test_no_steps_give_the_start():
    assert_same_bits(o2b.drive(**PLAIN, steps=0), o2b.minimize(**PLAIN, steps=0))


@given(cuts=st.lists(st.sampled_from([0, 1, 5, 1023, 1024, 1025]) | st.integers(0, 3000), max_size=6))
def test_any_chunks_give_the_same_bits(cuts):
    options = Options(3000, length, [0, 1, 5, 1024, 2000, 3000], certificate=WATCHED["certificate"])
    expected = o2b.minimize(
        **WATCHED | {"steps": 3000, "record": length, "record_at": options.record_at, "regret": None}
    )
    position = Position.first(plan_run(loss, X0, as_source((X, Y), 1, "shuffle"), method(), PLAIN["key"], options))
    for cut in sorted(cuts):
        position = position.move(cut, read=False)
    assert_same_bits(position.move(3000, read=True).result, expected.replace(_premises=None))


def test_it_goes_on_from_an_earlier_result():
    earlier = o2b.minimize(**WATCHED, steps=700)
    assert_same_bits(
        o2b.drive(**WATCHED, steps=900, resume=earlier), o2b.minimize(**WATCHED, steps=900, resume=earlier)
    )


@pytest.mark.parametrize(
    ("whole", "arguments"),
    [(o2b.minimize, WATCHED), pytest.param(o2b.sweep, GRID, marks=pytest.mark.slow)],
    ids=["run", "sweep"],
)
def test_chunks_compile_nothing_new(single_steps, path, compilations, whole, arguments):
    arguments = arguments | {"loss": lambda w, example: 0.75 * loss(w, example)}  # No other test compiles this loss.
    whole(**arguments, steps=10)
    unbroken = set(compilations)
    assert unbroken
    compilations.clear()
    o2b.drive(**arguments, steps=40, checkpoint=path, callbacks=stop_after(20))
    o2b.drive(**arguments, steps=40, checkpoint=path)
    assert not unbroken & set(compilations)
    assert len(compilations) <= 3  # Preparing the keys and the fingerprint takes a few small programs.


def test_records_and_certificates_are_computed_only_when_due(single_steps):
    calls = []

    def record(w):
        jax.debug.callback(lambda: calls.append(1))
        return w

    o2b.drive(**PLAIN, steps=30, record=record, record_at=[3, 20])
    assert len(calls) == 3  # the third goes with the final reading


def test_a_callback_sees_each_chunk_and_can_stop_the_run(single_steps):
    seen = []
    arguments = WATCHED | {"record_at": [1, 2, 4, 8, 16, 100]}
    result = o2b.drive(**arguments, steps=100, callbacks=[stop_after(9), seen.append, lambda result: result.x])
    assert [int(each.step) for each in seen] == list(range(1, 10))
    assert result.history.steps.tolist() == [1, 2, 4, 8]
    expected = o2b.minimize(**WATCHED, steps=9)
    assert_same_bits(result.replace(history=None), expected.replace(history=None))
    assert seen[-1].certificate.gap == expected.certificate.gap


@pytest.mark.parametrize(
    ("answer", "last_step"),
    [((0, X0), 3), ([], 3), (1, 3), (np.array([True, False]), 3), (np.array([True, True]), 1), ([True, np.True_], 1)],
)
def test_only_true_stops_a_run(single_steps, answer, last_step):
    assert o2b.drive(**PLAIN, steps=3, callbacks=lambda result: answer).step == last_step


def test_a_first_step_that_overflows_is_not_blamed_on_the_start_alone():
    with pytest.raises(FloatingPointError, match=r"step 1: .*lower the step size"):
        o2b.drive(lambda x, _: 1e10 * x, np.float32(0), None, o2b.classic(o2b.learners.OGD(1e35)), steps=5)


def test_progress(capsys):
    bar = tqdm(total=900, file=io.StringIO())
    o2b.drive(**PLAIN, steps=500, progress=bar)
    o2b.drive(**PLAIN, steps=400, progress=bar)
    assert (bar.n, capsys.readouterr().err) == (900, "")
    o2b.drive(**PLAIN, steps=500, progress=True)
    assert "100%" in capsys.readouterr().err


def test_it_stops_at_the_first_check_with_a_true_gap_within_the_tolerance():
    result = o2b.drive(**WATCHED, steps=10**8, tolerance=0.015)
    epochs = int(result.step) / ROWS
    checks = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64]
    assert epochs in checks[1:]
    before = o2b.minimize(**WATCHED, steps=checks[checks.index(epochs) - 1] * ROWS)
    assert result.certificate.gap <= 0.015 < before.certificate.gap

    objective = lambda w: np.logaddexp(0, -Y * (X @ np.asarray(w, float))).mean()
    best = solve(objective, np.zeros(5), constraints={"type": "ineq", "fun": lambda w: 4 - w @ w}, tol=1e-12)
    assert objective(result.x) - best.fun <= result.certificate.gap


@pytest.mark.slow
def test_a_sweep_stops_when_every_run_is_within_the_tolerance():
    result = o2b.drive(**GRID, steps=10**8, tolerance=0.9)
    assert result.certificate.gap.max() <= 0.9
    assert result.step.max() < 10**5


def test_stopping_on_an_expectation_is_refused():
    with pytest.raises(ValueError, match="only in expectation"):
        o2b.drive(**PLAIN, steps=10, certificate=o2b.certificates.FromRegret(), tolerance=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tolerance": 0.1}, "pass certificate="),
        ({"tolerance": -1}, "tolerance must be a positive number"),
        ({"seeds": 2}, "not both"),
        ({"method": [method()]}, "pass seeds="),
        ({"steps": None}, "pass steps="),
        ({"progress": "yes"}, "progress must be"),
        ({"callbacks": [3]}, "callbacks must be"),
        ({"checkpoint_every": -1}, "checkpoint_every must be"),
    ],
)
def test_senseless_arguments_are_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        o2b.drive(**PLAIN | {"steps": 10} | changes)


def test_it_refuses_to_be_traced():
    with pytest.raises(TypeError, match="runs on the host"):
        jax.jit(lambda: o2b.drive(**PLAIN, steps=10))()


def test_a_failed_run_names_the_step_and_the_cause(path):
    spoiled = PLAIN | {"data": (X, np.where(np.arange(ROWS) == 40, np.nan, Y))}
    step = next(steps for steps in range(1, 2000) if not o2b.minimize(**spoiled, steps=steps).ok)
    for _ in range(2):  # the checkpoint never holds the failure
        with pytest.raises(FloatingPointError, match=rf"step {step}: data\[1\] holds NaN"):
            o2b.drive(**spoiled, steps=5000, checkpoint=path)
    with pytest.raises(FloatingPointError, match="step 0: x0"):
        o2b.drive(**PLAIN | {"x0": np.full(5, np.nan, np.float32)}, steps=10)


@pytest.mark.slow
def test_divergence_is_reported_for_each_seed_of_a_sweep():
    too_long = jax.tree.map(lambda number: np.inf if number == 0.01 else number, GRID["method"])
    with pytest.warns(RuntimeWarning, match=r"3 of 9 runs .* seed 4 of method\[1\], seed 9 of method\[1\], seed 2 "):
        result = o2b.drive(**GRID | {"method": too_long}, steps=500)
    assert result.ok.tolist() == [[True] * 3, [False] * 3, [True] * 3]
    np.testing.assert_array_equal(result.x[0], o2b.sweep(**GRID, steps=500).x[0])
