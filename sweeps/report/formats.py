"""A report as JSON, as Markdown and for the terminal. Users' text stays text in each."""

import json
import re
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from sweeps.report.document import Report
from sweeps.report.text import printable
from sweeps.stats import Comparison, Estimate

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")


def to_json(report: Report) -> str:
    def entry(result: Estimate | Comparison) -> dict[str, Any]:
        fields = {name: value for name, value in vars(result).items() if name != "of"}
        return fields | {"metric": result.of.metric.name, "suite": result.of.suite, "judge": result.of.judge}

    content = {
        "estimates": [entry(estimate) for estimate in report.analysis.estimates],
        "comparisons": [entry(comparison) for comparison in report.analysis.comparisons],
        "incomplete": bool(report.gaps),
        "gaps": report.gaps,
        "notes": report.notes,
        **report.facts,
    }
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def to_markdown(report: Report) -> str:
    def escape(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", printable(text))

    lines = [f"# {escape(report.title)}", "", *(f"- {name}: {escape(text)}" for name, text in report.facts.items())]
    if report.gaps:
        lines += ["", "**This table is incomplete.**", "", *(f"- {escape(gap)}" for gap in report.gaps)]
    for table in report.tables():
        rows = [[escape(name) for name in table.header], [":--", *["--:"] * (len(table.header) - 1)]]
        rows += [[escape(name), *numbers] for name, *numbers in table.rows]
        lines += ["", f"## {escape(table.title)}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    if report.notes:
        lines += ["", *(f"- {escape(note)}" for note in report.notes)]
    return "\n".join(lines) + "\n"


def to_terminal(report: Report) -> RenderableType:
    parts: list[RenderableType] = [Text(printable(report.title), "bold")]
    parts += [Text(f"{name:8} {printable(text)}", "dim") for name, text in report.facts.items()]
    for table in report.tables():
        grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(table.header):
            grid.add_column(Text(printable(name)), justify="right" if index else "left", overflow="fold")
        for row in table.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        parts += ["", Text(printable(table.title), "bold"), grid]
    if report.gaps:
        parts += [
            "",
            Text("This table is incomplete.", "bold red"),
            *(Text(printable(gap), "red") for gap in report.gaps),
        ]
    if report.notes:
        parts += ["", *(Text(printable(note)) for note in report.notes)]
    return Group(*parts)
