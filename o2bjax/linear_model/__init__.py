"""Linear models that need no tuning and prove their accuracy, as scikit-learn estimators."""

from o2bjax.linear_model._cross_validation import O2BClassifierCV, O2BRegressorCV
from o2bjax.linear_model._estimators import O2BClassifier, O2BRegressor
from o2bjax.linear_model._storage import Estimator as Estimator
from o2bjax.linear_model._storage import expect_many_rows as expect_many_rows
from o2bjax.linear_model._storage import experience_tensors as experience_tensors
from o2bjax.linear_model._storage import has_several_targets as has_several_targets
from o2bjax.linear_model._storage import log_link_power as log_link_power
from o2bjax.linear_model._storage import restore_experience as restore_experience
from o2bjax.linear_model._storage import unscale as unscale

__all__ = ["O2BClassifier", "O2BClassifierCV", "O2BRegressor", "O2BRegressorCV"]
