"""Reading a results folder. This loads neither torch nor Ray, and runs no code that a folder names."""

from sweeps.report.build import build_report, save_report
from sweeps.report.document import Report
from sweeps.report.results import Results

__all__ = ["Report", "Results", "build_report", "save_report"]
