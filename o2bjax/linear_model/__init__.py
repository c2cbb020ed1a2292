"""Linear models that need no tuning and prove their accuracy, as scikit-learn estimators."""

from o2bjax.linear_model._estimators import O2BClassifier, O2BRegressor

__all__ = ["O2BClassifier", "O2BRegressor"]
