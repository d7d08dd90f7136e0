"""A document in each format. Users' text stays text in all of them."""

import json
import re

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from sweeps.core.errors import counted
from sweeps.report.document import Document, Table, tone_of
from sweeps.report.latex import to_latex
from sweeps.report.spreadsheets import to_csv
from sweeps.report.text import printable

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")


def render(document: Document, form: str) -> str:
    if form == "html":
        from sweeps.report.page import to_html  # matplotlib is slow to import

        return to_html(document)
    return {"json": to_json, "md": to_markdown, "csv": to_csv, "tex": to_latex}[form](document)


def to_json(document: Document) -> str:
    return json.dumps(document.data, indent=2, allow_nan=False) + "\n"


def to_markdown(document: Document) -> str:
    def escape(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", printable(text))

    def listed(sentences: list[str]) -> str:
        return "\n".join(f"- {escape(sentence)}" for sentence in sentences)

    def grid(table: Table) -> str:
        places = range(len(table.header))
        rows = [list(map(escape, table.header)), [":--" if place in table.words else "--:" for place in places]]
        rows += [[escape(row[n]) if n in table.words else row[n] for n in places] for row in table.rows]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    blocks = [f"# {escape(document.title)}", listed([f"{name}: {text}" for name, text in document.facts.items()])]
    blocks += map(escape, document.conclusions)
    blocks += ["**This table is incomplete.**", listed(document.lacking)] * bool(document.lacking)
    blocks += ["**Warnings**", listed(document.warnings)] * bool(document.warnings)
    for table in document.tables:
        blocks += [f"## {escape(table.title)}", grid(table), escape(table.caption)]
    return "\n\n".join(filter(None, [*blocks, listed(document.notes)])) + "\n"


def to_terminal(document: Document, *, full: bool = False) -> RenderableType:
    parts: list[RenderableType] = [Text(printable(document.title), "bold")]
    parts += [Text(printable(f"{name:8} {text}"), "dim") for name, text in document.facts.items()]
    shown = [table for table in document.tables if full or not table.is_detail]
    for table in shown:
        parts += ["", Text(printable(table.title), "bold"), _grid(table)]
        parts += [Text(printable(table.caption))] * bool(table.caption)
    if hidden := sum(table.is_detail and table.topic != "cost" for table in document.tables) * (not full):
        parts += ["", Text(f"--full shows {counted(hidden, 'more table')}, with every interval and comparison.", "dim")]
    if document.notes:
        parts += ["", *(Text(printable(note)) for note in document.notes)]
    if document.conclusions:
        parts += ["", *(Text(printable(sentence), "bold") for sentence in document.conclusions)]
    if document.warnings:
        parts += ["", *(Text(f"warning: {printable(warning)}", "yellow") for warning in document.warnings)]
    if document.lacking:
        parts += ["", Text("This table is incomplete.", "bold red")]
        parts += [Text(printable(lack), "red") for lack in document.lacking]
    return Group(*parts)


def _grid(table: Table) -> RichTable:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for place, name in enumerate(table.header):
        is_text = place in table.words
        grid.add_column(
            Text(printable(name)), justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold"
        )
    colours = {"good": "green", "bad": "red", "": ""}
    for row in table.rows:
        styles = [colours[tone_of(name, cell)] for name, cell in zip(table.header, row, strict=True)]
        grid.add_row(*(Text(printable(cell), style) for cell, style in zip(row, styles, strict=True)))
    return grid
