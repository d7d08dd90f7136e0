"""A results folder, read: its scores, replies and costs. Searches and reports both start from here."""

from sweeps.results.panels import panel_of
from sweeps.results.reading import Results

__all__ = ["Results", "panel_of"]
