"""A document in a terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from sweeps.core import counted
from sweeps.primitives.text import printable
from sweeps.report.document import Document, Table
from sweeps.report.wording import printable_lines
from sweeps.results.samples import Sample

_WIDTH = 120
_LINES_IN_SIGHT = 20
_TOP_ROWS = 10
_MOST_REMARKS = 4
_COLOURS = {"good": "green", "bad": "red", "": ""}


def to_terminal(document: Document, *, full: bool = False) -> RenderableType:
    is_brief = document.is_large and not full

    def remarks(texts: list[str]) -> list[str]:
        if not is_brief or len(texts) <= _MOST_REMARKS + 1:
            return texts
        return [*texts[:_MOST_REMARKS], f"--full shows {len(texts) - _MOST_REMARKS:,} more."]

    parts: list[RenderableType] = [Text(printable(document.title), "bold")]
    width = max(map(len, document.facts), default=0)
    parts += _lines((f"{name:{width}}  {text}" for name, text in document.facts.items()), "dim")
    if document.warnings:
        parts += ["", *_lines((f"warning: {warning}" for warning in remarks(document.warnings)), "yellow")]
    if document.lacking:
        parts += ["", Text("This table is incomplete.", "bold red"), *_lines(remarks(document.lacking), "red")]

    tables = [table for table in document.tables if full or not table.is_detail]
    if is_brief:
        tables = [table.top(_TOP_ROWS) for table in tables if table.topic in ("ablation", "summary", "gate")]
    shown = [part for table in tables for part in table.within(_WIDTH)]
    for table in shown:
        parts += ["", Text(printable(table.title), "bold")]
        if table.rows:
            parts.append(to_grid(table))
        if table.caption:
            parts.append(Text(printable(table.caption)))
    hidden = sum(table.topic != "cost" for table in document.tables) - len(tables)
    if hidden and not full:
        parts += ["", Text(f"--full shows {counted(hidden, 'more table')}, with every interval and comparison.", "dim")]

    if document.notes:
        parts += ["", *_lines(remarks(document.notes))]
    if document.conclusions:
        parts += ["", *_lines(document.conclusions, "bold")]
    parts += _lines(document.findings)
    for step in document.next_steps:
        parts.append(Text(printable(step.why)))
        if step.command:
            parts.append(Text(printable(f"  {step.command}"), "cyan"))
    if document.lacking:
        parts.append(Text("It is incomplete: see the warnings at the top.", "yellow"))
    elif document.warnings and sum(len(table.rows) + 4 for table in shown) > _LINES_IN_SIGHT:
        parts.append(Text("Mind the warnings at the top.", "yellow"))
    return Group(*parts)


def _lines(texts: Iterable[str], style: str = "") -> list[Text]:
    return [Text(printable(text), style) for text in texts]


def to_grid(table: Table) -> RichTable:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for place, name in enumerate(table.header):
        is_text = place in table.words
        heading = Text(printable(name))
        grid.add_column(heading, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    for row in table.rows:
        styles = [_COLOURS[table.tone_of(place, cell)] for place, cell in enumerate(row)]
        grid.add_row(*(Text(printable(cell), style) for cell, style in zip(row, styles, strict=True)))
    return grid


def sample_text(sample: Sample) -> Text:
    def block(text: str) -> str:
        return printable_lines(text).replace("\n", "\n    ")

    return Text.assemble(
        (printable(sample.heading), "bold"),
        (f"  {', '.join(sample.flags)}" if sample.flags else "", "yellow"),
        (f"\n  > {block(sample.prompt)}", "cyan"),
        f"\n    {block(sample.response)}\n",
        (f"  {printable('; '.join(sample.verdict_texts))}\n" if sample.verdicts else "", "dim"),
    )
