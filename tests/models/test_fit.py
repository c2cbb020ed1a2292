import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import PoissonRegressor, Ridge
from sklearn.preprocessing import scale

from o2bjax import models

rng = np.random.default_rng(0)
ROWS = 200
FEATURES = pd.DataFrame({"a": rng.normal(size=ROWS), "b": rng.normal(5, 100, ROWS)}, index=rng.permutation(ROWS))
SIGNAL = FEATURES["a"] + FEATURES["b"] / 100 + rng.normal(size=ROWS)


def scores(model, rows):
    return {score.name: score[2:] for score in model.scores if score.rows == rows}


def test_standardising_is_ridge_on_scaled_columns_whatever_their_units():
    options = {"label": "y", "alpha": 0.5, "standardize": True, "tol": 1e-9}
    model, rescaled = (models.fit(each.assign(y=SIGNAL), **options) for each in (FEATURES, FEATURES * [1e4, 1e-3]))
    peer = Ridge(0.5 * ROWS).fit(scale(FEATURES), SIGNAL)
    np.testing.assert_allclose(model.coefficients()["coefficient"], peer.coef_ / FEATURES.std(ddof=0), rtol=1e-6)
    np.testing.assert_allclose(rescaled.predict(FEATURES * [1e4, 1e-3]), peer.predict(scale(FEATURES)), atol=1e-6)


def test_counts_with_weights_and_an_offset():
    years, weights = rng.uniform(0.1, 3, ROWS), rng.integers(0, 3, ROWS)
    claims = rng.poisson(years * np.exp(FEATURES["a"] / 2))
    frame = FEATURES.assign(w=weights, log_years=np.log(years), y=claims)
    model = models.fit(frame, loss="poisson", weight="w", offset="log_years", penalty=None, tol=1e-9)
    peer = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-10).fit(FEATURES, claims / years, weights * years)
    expected = years * peer.predict(FEATURES)
    np.testing.assert_allclose(model.predict(frame.drop(columns=["w", "y"])), expected, rtol=1e-4)
    constant = years * (weights @ claims) / (weights @ years)
    deviances = [metrics.mean_poisson_deviance(claims, each, sample_weight=weights) for each in (expected, constant)]
    assert scores(model, "training")["deviance"] == pytest.approx(deviances, rel=1e-6)


@pytest.mark.parametrize("cuts", [[2], [-1, 1]])
def test_a_classifiers_scores_are_scikit_learns(cuts):
    frame = FEATURES.assign(y=np.array(["low", "mid", "top"])[np.digitize(SIGNAL, cuts)])
    model, test = models.fit(frame[:100], test=frame[100:]), frame[100:]
    found, chances, dummy = scores(model, "test"), model.predict_proba(test), DummyClassifier().fit(test, test["y"])
    assert chances.index.equals(test.index) and (chances.idxmax(axis=1) == model.predict(test)).all()
    assert found["accuracy"] == pytest.approx([np.mean(model.predict(test) == test["y"]), dummy.score(test, test["y"])])
    assert found["log loss"] == pytest.approx(
        [metrics.log_loss(test["y"], p) for p in (chances, dummy.predict_proba(test))]
    )
    ranks = chances["mid"] if len(cuts) == 1 else chances
    assert found["AUC"] == pytest.approx([metrics.roc_auc_score(test["y"], ranks, multi_class="ovr"), 0.5])


def test_a_holdout_exposes_overfitting_and_cross_validation_mends_it():
    noise = pd.DataFrame(rng.normal(size=(60, 40))).add_prefix("x").assign(y=np.sort(rng.normal(size=60)))
    plain, chosen = (models.fit(noise, holdout=0.25, alpha=alpha) for alpha in (1e-4, "auto"))
    assert scores(plain, "training")["R²"][0] > 0.5 > -0.5 > scores(plain, "holdout")["R²"][0]
    assert (
        scores(chosen, "holdout")["RMSE"][0] < 0.7 * scores(plain, "holdout")["RMSE"][0]
        and chosen.estimator.alpha_ > 0.1
    )
    np.testing.assert_array_equal(plain.estimator.coef_, models.fit(noise).estimator.coef_)


def test_a_class_of_one_row_survives_the_holdout_and_the_folds():
    frame = FEATURES[:21].assign(y=pd.Categorical([4, 6] * 10 + [8]))
    assert models.fit(frame, holdout=0.5, alpha="auto").coefficients().columns.tolist() == [4, 6, 8]


def test_booleans_class_weights_and_notes_are_stored(tmp_path):
    frame = FEATURES.assign(kind=rng.choice(["u", "v"], ROWS), y=SIGNAL > 0)
    (model := models.fit(frame, class_weight={True: 1000})).save(tmp_path / "m")
    for copy in models.load(tmp_path / "m"), pickle.loads(pickle.dumps(model)):
        assert (copy.notes, copy.scores, copy.schema) == (model.notes, model.scores, model.schema)
        assert copy.predict(frame).dtype == bool and copy.predict(frame).mean() > 0.8
    with pytest.warns(UserWarning, match="unseen in training.*'w'"):
        model.predict(frame.assign(kind="w"))


def test_words_are_listed_by_name():
    frame = pd.DataFrame({"review": ["a fine fine film", "a dull film", "fine", "so dull"], "y": [1, 0, 1, 0]})
    coefficients = models.fit(frame, text="review").coefficients()["coefficient"]
    assert (coefficients.idxmax(), coefficients.idxmin(), len(coefficients)) == ("review:fine", "review:dull", 4)


def test_a_frame_suits_a_model_of_any_file(tmp_path):
    (tmp_path / "rows.svm").write_text("1 1:1\n3 2:1\n8 3:2\n4.5 1:1 2:1\n")
    (tmp_path / "rows.csv").write_text("1,0,0,1\n0,1,0,3\n0,0,2,8\n1,1,0,4.5\n")
    row = np.array([[0, 1, 2.0]])
    for name, named in (
        ("rows.svm", {3: [2.0], 2: [1]}),
        ("rows.csv", {"column_2": [2], "column_1": [1], "column_0": [0]}),
    ):
        model = models.fit(tmp_path / name)
        for frame in pd.DataFrame(row), pd.DataFrame(row, columns=list("abc")), pd.DataFrame(named):
            np.testing.assert_allclose(model.predict(frame), model.estimator.predict(row))


def test_mistakes():
    with pytest.raises(TypeError, match="no option 'lable'"):
        models.fit(FEATURES, lable="a")
    with pytest.raises(TypeError, match="weight takes the name"):
        models.fit(FEATURES, weight=FEATURES["a"])
    with pytest.raises(ValueError, match="logarithm of the exposure"):
        models.fit(FEATURES.assign(y=1), loss="poisson", offset="b")
    with pytest.raises(TypeError, match="DataFrame or the path"):
        models.fit(np.eye(3))
    with pytest.raises(ValueError, match=r"missing the training column.*'a'"):
        models.fit(FEATURES).predict(FEATURES[["b"]])


def test_free_text_is_taken_for_classes_only_on_request():
    frame = pd.DataFrame({"size": np.arange(60.0) % 7, "remark": [f"remark {number // 1.5}" for number in range(60)]})
    with pytest.raises(ValueError, match=r"'remark' has 40 different texts in 60 rows.*--label"):
        models.fit(frame)
    with pytest.warns(UserWarning, match="unique classes"):
        assert len(models.fit(frame, task="classification", alpha=1.0).estimator.classes_) == 40
