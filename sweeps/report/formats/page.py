"""A document as one HTML page that needs no other file, and runs no script."""

from collections import defaultdict
from pathlib import Path

import jinja2

from sweeps.primitives.text import printable
from sweeps.report.charts import charts_of
from sweeps.report.charts.drawing import Chart
from sweeps.report.document import Document

_MOST_SAMPLES, _MOST_OPEN_TABLES = 500, 8


def to_html(document: Document) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters["lines"] = lambda text: "\n".join(map(printable, text.strip().split("\n")))
    sections: defaultdict[str, list[Chart]] = defaultdict(list)
    for chart in charts_of(document.subject):
        sections[chart.section].append(chart)
    topics = ("summary", "gate") if document.is_large else ("summary", "results", "gate")
    main = [table for table in document.tables if not table.is_detail and table.topic in topics]
    main = sorted(main, key=lambda table: table.topic != "gate")[:_MOST_OPEN_TABLES]
    return environment.get_template("page.html").render(
        document=document,
        main=main,
        costs=[table for table in document.tables if table.topic == "cost"],
        others=[
            table for table in document.tables if table.topic != "cost" and not any(table is shown for shown in main)
        ],
        sections=sections,
        samples=document.samples[:_MOST_SAMPLES],
        all_samples=len(document.samples),
    )
