"""The conformance suite that every built-in learner passes, for use on your own."""

from o2bjax.testing._checks import check_learner

__all__ = ["check_learner"]
