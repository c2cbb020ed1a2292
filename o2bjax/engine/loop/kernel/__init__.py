"""Runs a block of steps as one GPU kernel, which is generated from the step's jaxpr.

XLA still draws the tickets and recentres the average between blocks. To support another primitive, add its rule to
`_arithmetic`, `_indexing` or `_rules`, and a case to `tests/engine/loop/kernel/test_operations.py`.
"""

from o2bjax.engine.loop.kernel._launch import in_gpu_kernel

__all__ = ["in_gpu_kernel"]
