"""Computes the units that are missing. All code that touches Ray is here, and is imported only when needed."""

from sweeps.runner.runner import Runner

__all__ = ["Runner"]
