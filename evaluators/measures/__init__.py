"""Measures: scores of a checkpoint that need no replies."""
