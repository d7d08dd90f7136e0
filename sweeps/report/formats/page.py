"""A document as one HTML page that needs no other file, and runs no script."""

from collections import defaultdict
from pathlib import Path

import jinja2

from sweeps.report.charts import charts_of
from sweeps.report.charts.drawing import Chart
from sweeps.report.document import Document
from sweeps.report.wording import printable_lines
from sweeps.stats.analysis.conclusions import CHOOSE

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
    charts = charts_of(document.subject)
    sections: defaultdict[str, list[Chart]] = defaultdict(list)
    for chart in charts[1:]:
        sections[chart.section].append(chart)
    main = document.main_tables[:_MOST_OPEN_TABLES]
    return environment.get_template("page.html").render(
        document=document,
        open_steps=int(_is_undecided(document)),
        main=main,
        main_chart=charts[0] if charts else None,
        others=[table for table in document.tables if not any(table is shown for shown in main)],
        sections=sections,
        samples=document.samples[:_MOST_SAMPLES],
        all_samples=len(document.samples),
    )


def _is_undecided(document: Document) -> bool:
    """Whether no choice follows yet, so that the first next step is a part of the answer."""
    return not any(sentence.startswith(CHOOSE) for sentence in document.conclusions)
