"""Other solvers. Each maps a task and a tolerance to coefficients, with a row for each output."""

import importlib.util

from sklearn.linear_model import Lasso, LogisticRegression
from sklearn.svm import LinearSVC, LinearSVR

COMMON = {"fit_intercept": False, "max_iter": 10_000, "random_state": 0}


def inverse_penalty(task):
    return 1 / task.alpha / len(task.y)


def scikit_learn(solver):
    def fit(task, tol):
        options = {"C": inverse_penalty(task), "l1_ratio": float(task.penalty == "l1"), "solver": solver, "tol": tol}
        return LogisticRegression(**options, **COMMON).fit(task.X, task.y).coef_

    return fit


def liblinear(task, tol):
    if task.loss == "log_loss":
        return scikit_learn("liblinear")(task, tol)
    model = (
        LinearSVC(loss="hinge", C=inverse_penalty(task))
        if task.loss == "hinge"
        else LinearSVR(C=inverse_penalty(task) / 2)
    )
    return model.set_params(tol=tol, **COMMON).fit(task.X, task.y).coef_


def snap_ml(task, tol):
    import snapml

    kind = snapml.SupportVectorMachine if task.loss == "hinge" else snapml.LogisticRegression
    return kind(regularizer=task.alpha * len(task.y), tol=tol, n_jobs=2, **COMMON).fit(task.X, task.y).coef_


def cyanure(task, tol):
    from cyanure.estimators import LogisticRegression

    model = LogisticRegression(lambda_1=task.alpha, tol=tol, fit_intercept=False, verbose=False, duality_gap_interval=3)
    return model.fit(task.X, task.y if task.y.max() > 1 else 2 * task.y - 1).coef_.T


def celer(task, tol):
    from celer import Lasso

    return Lasso(task.alpha, tol=tol, fit_intercept=False).fit(task.X, task.y).coef_


RIVALS = {
    "L-BFGS": scikit_learn("lbfgs"),
    "Newton-CG": scikit_learn("newton-cg"),
    "Newton-Cholesky": scikit_learn("newton-cholesky"),
    "LIBLINEAR": liblinear,
    "scikit-learn's Lasso": lambda task, tol: Lasso(task.alpha, tol=tol, **COMMON).fit(task.X, task.y).coef_,
}
OPTIONAL = {"Snap ML": ("snapml", snap_ml), "Cyanure": ("cyanure", cyanure), "celer": ("celer", celer)}
RIVALS |= {name: fit for name, (module, fit) in OPTIONAL.items() if importlib.util.find_spec(module)}
