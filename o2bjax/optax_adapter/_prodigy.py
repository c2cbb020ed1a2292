"""Optax states that 0.1.0 pickled look Prodigy's state up here."""

from o2bjax.learners import ProdigyState as ProdigyState
