"""What is kept with a run's record when it ends, and the page that stands in until then."""

import io
from dataclasses import replace
from datetime import UTC, datetime

from sweeps.report.build import report_of_results
from sweeps.report.document import Document
from sweeps.report.formats import render
from sweeps.report.inspect_logs import save_inspect_logs
from sweeps.results import Results
from sweeps.stats import Question

PAGE = "report.html"


def save_report(results: Results) -> Document:
    """Write the scores and the report into the run's folder, and the page and any logs at the top.

    Only the latest run writes at the top. A run that finds its own report there already writes nothing.
    """
    run = results.run
    report = report_of_results(results, Question())
    as_json = render(report, "json")
    if run.holds("report.json", as_json.encode()) and PAGE in run.folder.names(""):
        return report
    scores = io.BytesIO()
    results.scores.to_parquet(scores, index=False)
    run.write("scores.parquet", scores.getvalue())
    run.write("report.md", render(report, "md"))
    page = render(report, "html")
    if run.is_latest:
        run.folder.write(PAGE, page)
        save_inspect_logs(results)
    run.write("report.json", as_json)  # last, since it says that the run has ended
    return report


def partial_page(results: Results) -> str:
    """The page of the scores so far. It draws no conclusion and no chart."""
    report = report_of_results(results, Question())
    units = results.record.units
    partial = (
        f"{results.record.round + ': ' if results.record.round else ''}{len(results.done):,} of {len(units):,} units "
        f"were done at {datetime.now(UTC):%H:%M:%S UTC on %d %B}, so the figures will change. "
        "sweeps status says whether the run is still at work."
    )
    failed = [f"{failure.name} failed: {failure.message}" for failure in results.failures.values()]
    report = replace(
        report, partial=partial, lacking=failed, conclusions=[], findings=[], methods="", next_steps=[], subject=None
    )
    return render(report, "html")
