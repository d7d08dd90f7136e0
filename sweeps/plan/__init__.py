"""From candidates to a graph of units, and what of it is left to do."""

from sweeps.plan.build import Plan, build_plan
from sweeps.plan.reasons import reasons_to_run

__all__ = ["Plan", "build_plan", "reasons_to_run"]
