"""Scores in, estimates out. Nothing here reads a file or knows how scores were made."""

from sweeps.stats.analysis import Analysis, Comparison, Estimate, Measurand, analyze_scores

__all__ = ["Analysis", "Comparison", "Estimate", "Measurand", "analyze_scores"]
