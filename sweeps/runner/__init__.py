"""Computes the units that are missing, starting from `runner.Runner`. All code that touches Ray is here.

Every worker imports this package and `sweeps.jobs`, so neither `__init__` imports anything.
"""
