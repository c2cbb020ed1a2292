"""Runs a block of steps as one GPU kernel, which is generated from the step's jaxpr."""

from o2bjax.engine.loop.kernel._launch import in_gpu_kernel

__all__ = ["in_gpu_kernel"]
