import ast
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

import o2bjax as o2b
from o2bjax.linear_model import O2BClassifier, O2BClassifierCV, O2BRegressor, O2BRegressorCV

X, y = load_breast_cancer(return_X_y=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        O2BClassifier(),
        O2BClassifier("log_loss"),
        O2BRegressor(),
        O2BRegressor("poisson"),
        O2BClassifierCV(alphas=3),
        O2BRegressorCV(alphas=3),
    ],
    ids=repr,
)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}


@pytest.mark.slow
def test_grid_search_compiles_once(compilations):
    peer = GridSearchCV(
        make_pipeline(StandardScaler(), SVC(kernel="linear")), {"svc__C": 1 / (455 * np.r_[1e-3, 0.1, 1])}
    )
    expected = peer.fit(X, y).best_score_
    search = GridSearchCV(make_pipeline(StandardScaler(), O2BClassifier()), {"o2bclassifier__alpha": [1e-3, 0.1, 1]})
    assert search.set_params(refit=False).fit(X, y).best_score_ == pytest.approx(expected, abs=0.01)
    assert len(compilations) <= 1


def test_every_kind_of_input_gives_the_same_model():
    single = X.astype(np.float32).astype(np.float64)
    expected = O2BClassifier(random_state=0).fit(single, y)
    for same in (pd.DataFrame(single), scipy.sparse.coo_matrix(single), jnp.asarray(single)):
        model = O2BClassifier(random_state=0).fit(same, y)
        assert abs(model.objective_ - expected.objective_) <= max(model.gap_, expected.gap_)


def test_text_labels_pickling_and_plotting():
    matplotlib.use("agg")
    names = np.array(["malignant", "benign"])[y]
    model = pickle.loads(pickle.dumps(O2BClassifier(random_state=0).fit(X, names)))
    np.testing.assert_array_equal(model.predict(X), np.where(model.decision_function(X) > 0, "malignant", "benign"))
    np.testing.assert_allclose(model.decision_function(X), (X @ model.coef_.T + model.intercept_)[:, 0])
    assert not hasattr(model, "predict_proba")
    np.testing.assert_array_equal(model.plot_history().lines[1].get_ydata(), model.history_["gap"])
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: O2BClassifier().fit(X * np.nan, y), "NaN"),
        (lambda: O2BRegressor().fit(X, y + np.inf), "infinity"),
        (lambda: O2BClassifier().fit(X, 0 * y), "two classes"),
        (lambda: O2BClassifier().fit(X, y, sample_weight=y), "two classes"),
        (lambda: O2BClassifier().fit(X, y, sample_weight=y - 0.5), "Negative"),
        (lambda: O2BClassifier().fit(X, y).predict(X[:, :5]), "5 features"),
        (lambda: O2BClassifier(alpha=-1).fit(X, y), "alpha"),
        (lambda: O2BClassifier(alpha=np.nan).fit(X, y), "alpha"),
        (lambda: O2BClassifier(max_iter=2.5).fit(X, y), "max_iter.*whole number"),
        (lambda: O2BClassifier(random_state=-1).fit(X, y), "random_state"),
        (lambda: O2BClassifierCV(cv="five").fit(X, y), "cv"),
        (lambda: O2BRegressor(fit_intercept="no").partial_fit(X, y), "fit_intercept"),
        (lambda: O2BRegressor().fit(X, y, sample_weight=y[1:]), "one number for each of the 569 rows"),
        (lambda: O2BClassifier(loss="hinj").fit(X, y), "loss"),
        (lambda: O2BClassifier().partial_fit(X, y), "classes"),
        (lambda: O2BClassifier().partial_fit(X, y, classes=[1, 2]), "not among"),
        (lambda: O2BClassifier(method=o2b.classic(o2b.learners.OGD(1, o2b.domains.Ball()))).fit(X, y), "domain"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_no_private_name_of_scikit_learn_is_imported():
    for path in Path(o2b.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sklearn"):
                assert not [alias.name for alias in node.names if "._" in f"{node.module}.{alias.name}"], path
