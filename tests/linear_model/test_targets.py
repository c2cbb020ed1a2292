"""Counts and amounts, offsets, several targets a row, and a user's own loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from linear_model.references import ALPHA, CANCER, IRIS, LOSSES, logistic
from sklearn import linear_model as peers
from sklearn.base import clone
from sklearn.datasets import make_multilabel_classification
from sklearn.metrics import mean_tweedie_deviance

import o2bjax as o2b
from o2bjax.linear_model import O2BClassifier, O2BRegressor

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 4))
EXPOSURE = rng.lognormal(size=300)
COUNTS = rng.poisson(EXPOSURE * np.exp(X @ [0.5, -0.3, 0, 0])).astype(float)
POWERS = {"poisson": 1, "tweedie": 1.5, "gamma": 2}


@pytest.mark.parametrize("loss", POWERS)
def test_log_link_losses_equal_scikit_learns(loss):
    y = COUNTS + 0.5 * (loss == "gamma")
    ours = O2BRegressor(loss, alpha=ALPHA, tol=1e-8).fit(X, y, EXPOSURE)
    peer = peers.TweedieRegressor(power=POWERS[loss], alpha=ALPHA, link="log", tol=1e-10).fit(X, y, EXPOSURE)
    deviance = mean_tweedie_deviance(y, peer.predict(X), sample_weight=EXPOSURE, power=POWERS[loss])
    assert -1e-12 <= ours.objective_ - deviance / 2 - ALPHA * peer.coef_ @ peer.coef_ / 2 <= ours.gap_ + 1e-12
    np.testing.assert_allclose(ours.predict(X), peer.predict(X), rtol=1e-3)
    assert ours.score(X, y) == pytest.approx(peer.score(X, y), abs=1e-4)


@pytest.mark.parametrize("loss", [*POWERS, "huber"])
def test_an_offset_is_added_to_the_score(loss):
    y, offset = COUNTS + 0.5, np.log(EXPOSURE)
    ours = O2BRegressor(loss, penalty=None, tol=1e-9).fit(X, y, offset=offset)

    def mean_loss(model):
        scores = X @ model[:-1] + model[-1] + offset
        if loss == "huber":
            return LOSSES[loss](scores, y).mean()
        return mean_tweedie_deviance(y, np.exp(scores), power=POWERS[loss]) / 2

    assert ours.objective_ == pytest.approx(scipy.optimize.minimize(mean_loss, np.zeros(5)).fun, rel=1e-6)
    plain = ours.predict(X)
    np.testing.assert_allclose(ours.predict(X, offset=offset), plain + offset if loss == "huber" else plain * EXPOSURE)


@given(st.floats(1, 2), st.floats(-4, 4), st.sampled_from([0.0, 0.01, 1.0, 300.0]))
def test_the_tweedie_conjugate_touches_the_loss(power, score, label):
    loss, score, label = o2b.losses.Tweedie(power), np.array([score]), np.array([label + (power > 1.99)])
    slope = loss.derivative(score, label)
    assert loss.value(score, label) + loss.conjugate(slope, label) == pytest.approx(score * slope, abs=1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: O2BRegressor("poisson").fit(X, COUNTS - 1), "0 or more, but y has -1"),
        (lambda: O2BRegressor("gamma").fit(X, COUNTS), "above 0"),
        (lambda: O2BRegressor("tweedie", power=3).fit(X, COUNTS), "power"),
        (lambda: O2BRegressor("poisson").fit(X, COUNTS, offset=EXPOSURE[1:]), "offset must have one"),
        (lambda: O2BRegressor("poisson").fit(X, COUNTS, offset=1e4 * EXPOSURE), "logarithm"),
        (lambda: O2BRegressor(o2b.losses.Hinge()).fit(X, COUNTS), "for classifiers"),
        (lambda: O2BClassifier().fit(X, np.c_[COUNTS, COUNTS]), "0 and 1"),
        (lambda: O2BRegressor().fit(X, COUNTS, 0 * COUNTS), "non-zero"),
    ],
)
def test_bad_targets_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("loss", ["squared_error", "quantile", "poisson"])
def test_several_outputs_are_separate_fits(loss):
    Y = np.c_[COUNTS, 1e3 * EXPOSURE]
    model = O2BRegressor(loss, alpha=1e-7, tol=1e-8)
    together, apart = clone(model).fit(X, Y), [clone(model).fit(X, y) for y in Y.T]
    np.testing.assert_allclose(together.predict(X).T, [each.predict(X) for each in apart], rtol=1e-3, atol=1e-3)
    assert together.objective_ == pytest.approx(sum(each.objective_ for each in apart))


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_several_labels_are_separate_fits(class_weight):
    X, Y = make_multilabel_classification(200, 8, n_classes=3, random_state=0)
    ours = O2BClassifier("log_loss", alpha=ALPHA, tol=1e-9, class_weight=class_weight).fit(X, scipy.sparse.csr_array(Y))
    peer = logistic(1 / (ALPHA * 200), class_weight=class_weight)
    expected = np.transpose([peer.fit(X, y).predict_proba(X)[:, 1] for y in Y.T])
    np.testing.assert_allclose(ours.predict_proba(X), expected, atol=1e-3)
    np.testing.assert_array_equal(ours.predict(X), ours.predict_proba(X) > 0.5)


def test_a_label_that_is_never_set():
    Y = np.c_[COUNTS > 0, COUNTS < 0]
    assert not O2BClassifier("log_loss").fit(X, Y).predict(X)[:, 1].any()


class Expectile(o2b.losses.Loss):
    """Written with `jax.numpy`, as users will."""

    level: float = 0.8

    def _kink_curvature(self, signed):
        return jnp.where(signed > 0, 1 - self.level, self.level)

    def value(self, score, label):
        return self._kink_curvature(score - label) * (score - label) ** 2 / 2

    def derivative(self, score, label):
        return self._kink_curvature(score - label) * (score - label)

    def conjugate(self, slope, label):
        return slope * label + slope**2 / (2 * self._kink_curvature(slope))

    def slope_range(self, label):
        return -np.inf, np.inf


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_a_loss_of_ones_own_is_certified_in_float64(penalty):
    ours = O2BRegressor(Expectile(), penalty=penalty, alpha=ALPHA, tol=1e-8).fit(X, COUNTS)

    def whole(model):
        residuals, coef = X @ model[:-1] + model[-1] - COUNTS, model[:-1]
        return np.mean(np.where(residuals > 0, 0.2, 0.8) * residuals**2) / 2 + ALPHA * (
            coef @ coef / 2 if penalty == "l2" else abs(coef).sum()
        )

    assert ours.objective_ == pytest.approx(whole(np.r_[ours.coef_, ours.intercept_]), rel=1e-12)
    assert -1e-6 <= ours.objective_ - scipy.optimize.minimize(whole, np.ones(5)).fun <= ours.gap_ + 1e-14
    assert not jax.config.jax_enable_x64


def test_a_wrong_conjugate_is_refused():
    class Careless(Expectile):
        def conjugate(self, slope, label):
            return slope * label + slope**2 / 2

    with pytest.raises(ValueError, match=r"Careless cannot be certified.*conjugate"):
        O2BRegressor(Careless()).fit(X, COUNTS)


def test_the_librarys_loss_objects_equal_their_names():
    assert O2BClassifier(o2b.losses.Hinge()).fit(*IRIS).objective_ == O2BClassifier("hinge").fit(*IRIS).objective_
    ours = O2BClassifier(o2b.losses.Squared(), alpha=ALPHA).fit(*CANCER)
    np.testing.assert_allclose(
        ours.coef_[0], np.ravel(peers.RidgeClassifier(ALPHA * 569).fit(*CANCER).coef_), atol=1e-6
    )


@pytest.mark.parametrize("power", [1, 2])
def test_the_conjugate_keeps_its_digits_where_the_mean_is_near_a_large_label(power):
    loss, labels = o2b.losses.Tweedie(power), 1e10 + 1e5 * np.arange(-20, 20)
    scores = np.full_like(labels, np.log(1e10 + 1234))
    slopes = loss.derivative(scores, labels)
    # The certificate allows for this much rounding. Any more could lift its bound above the optimum.
    np.testing.assert_allclose(
        loss.conjugate(slopes, labels), scores * slopes - loss.value(scores, labels), rtol=64 * np.finfo(float).eps
    )
