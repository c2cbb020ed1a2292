"""Conversions, which turn an online learner into a stochastic optimiser."""

from o2bjax.conversions._accelerated import accelerated
from o2bjax.conversions._average import Average as Average
from o2bjax.conversions._base import Conversion as Conversion
from o2bjax.conversions._base import Method
from o2bjax.conversions._base import as_keyword as as_keyword
from o2bjax.conversions._base import require_points_like as require_points_like
from o2bjax.conversions._interpolated import Interpolated as Interpolated
from o2bjax.conversions._interpolated import WeightsLike as WeightsLike
from o2bjax.conversions._interpolated import anytime, classic, schedule_free
from o2bjax.conversions._last_iterate import last_iterate
from o2bjax.conversions._linear_decay import LinearDecay as LinearDecay
from o2bjax.conversions._linear_decay import linear_decay
from o2bjax.conversions._non_convex import NonConvex as NonConvex
from o2bjax.conversions._non_convex import non_convex
from o2bjax.conversions._non_convex import reseeded as reseeded

__all__ = ["Method", "accelerated", "anytime", "classic", "last_iterate", "linear_decay", "non_convex", "schedule_free"]
