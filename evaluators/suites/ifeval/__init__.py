"""IFEval (Zhou et al. 2023, arXiv:2311.07911): instructions that a program can check."""

from evaluators.suites.ifeval.suite import IFEval

__all__ = ["IFEval"]
