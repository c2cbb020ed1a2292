"""Optax, in both directions."""

__all__: list[str] = []
