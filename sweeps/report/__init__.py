"""Reading results and scores. This loads neither torch nor Ray, and runs no code that a folder names."""

from sweeps.report.build import report_of_panel, report_of_results
from sweeps.report.document import Document
from sweeps.report.saving import save_report
from sweeps.results.panels import panel_of
from sweeps.results.reading import Results

__all__ = ["Document", "Results", "panel_of", "report_of_panel", "report_of_results", "save_report"]
