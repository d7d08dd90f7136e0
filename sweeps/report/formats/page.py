"""A document as one HTML page that needs no other file, and runs no script."""

from collections import defaultdict
from pathlib import Path

import jinja2

from sweeps.report.charts import charts_of
from sweeps.report.charts.drawing import Chart
from sweeps.report.document import Document, Table
from sweeps.report.wording import printable_lines

_MOST_SAMPLES = 500
_MOST_OPEN_TABLES = 8


def to_html(document: Document) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["lines"] = printable_lines
    sections: defaultdict[str, list[Chart]] = defaultdict(list)
    for chart in charts_of(document.subject):
        sections[chart.section].append(chart)
    main = _open_tables(document)
    folded = [table for table in document.tables if not any(table is shown for shown in main)]
    return environment.get_template("page.html").render(
        document=document,
        main=main,
        costs=[table for table in folded if table.topic == "cost"],
        others=[table for table in folded if table.topic != "cost"],
        sections=sections,
        samples=document.samples[:_MOST_SAMPLES],
        all_samples=len(document.samples),
    )


def _open_tables(document: Document) -> list[Table]:
    """The tables that are in sight when the page opens, those of gates first."""
    topics = ("summary", "gate") if document.is_large else ("summary", "results", "gate")
    tables = [table for table in document.tables if not table.is_detail and table.topic in topics]
    return sorted(tables, key=lambda table: table.topic != "gate")[:_MOST_OPEN_TABLES]
