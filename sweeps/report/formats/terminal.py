"""A document in a terminal."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from sweeps.core import counted
from sweeps.primitives.text import printable
from sweeps.report.document import Document, Table
from sweeps.results.samples import Sample

_WIDTH = 120
_LINES_IN_SIGHT = 20
_TOP_ROWS = 10
_MOST_REMARKS = 4


def to_terminal(document: Document, *, full: bool = False) -> RenderableType:
    is_brief = document.is_large and not full
    warnings, lacking, notes = (
        _first(remarks) if is_brief else remarks for remarks in (document.warnings, document.lacking, document.notes)
    )
    tables = [table for table in document.tables if full or not table.is_detail]
    if is_brief:
        tables = [table.top(_TOP_ROWS) for table in tables if table.topic in ("summary", "gate")]
    parts: list[RenderableType] = [Text(printable(document.title), "bold")]
    parts += [Text(printable(f"{name:8} {text}"), "dim") for name, text in document.facts.items()]
    if document.warnings:
        parts += ["", *(Text(f"warning: {printable(warning)}", "yellow") for warning in warnings)]
    if document.lacking:
        parts += ["", Text("This table is incomplete.", "bold red")]
        parts += [Text(printable(lack), "red") for lack in lacking]
    shown = [part for table in tables for part in table.within(_WIDTH)]
    for table in shown:
        parts += ["", Text(printable(table.title), "bold"), *([to_grid(table)] if table.rows else [])]
        parts += [Text(printable(table.caption))] if table.caption else []
    hidden = sum(table.topic != "cost" for table in document.tables) - len(tables)
    if hidden and not full:
        parts += ["", Text(f"--full shows {counted(hidden, 'more table')}, with every interval and comparison.", "dim")]
    if document.notes:
        parts += ["", *(Text(printable(note)) for note in notes)]
    if document.conclusions:
        parts += ["", *(Text(printable(sentence), "bold") for sentence in document.conclusions)]
    for step in document.next_steps:
        parts += [Text(printable(step.why)), *([Text(printable(f"  {step.command}"), "cyan")] if step.command else [])]
    if document.lacking or (document.warnings and sum(len(table.rows) + 4 for table in shown) > _LINES_IN_SIGHT):
        parts += [Text(f"{'It is incomplete: see' if document.lacking else 'Mind'} the warnings at the top.", "yellow")]
    return Group(*parts)


def _first(remarks: list[str]) -> list[str]:
    if len(remarks) <= _MOST_REMARKS + 1:
        return remarks
    return [*remarks[:_MOST_REMARKS], f"--full shows {len(remarks) - _MOST_REMARKS:,} more."]


def to_grid(table: Table) -> RichTable:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for place, name in enumerate(table.header):
        is_text = place in table.words
        heading = Text(printable(name))
        grid.add_column(heading, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold")
    colours = {"good": "green", "bad": "red", "": ""}
    for row in table.rows:
        styles = [colours[table.tone_of(place, cell)] for place, cell in enumerate(row)]
        grid.add_row(*(Text(printable(cell), style) for cell, style in zip(row, styles, strict=True)))
    return grid


def sample_text(sample: Sample) -> Text:
    def block(text: str) -> str:
        return "\n    ".join(map(printable, text.strip().split("\n")))

    return Text.assemble(
        (printable(sample.heading), "bold"),
        (f"  {', '.join(sample.flags)}" if sample.flags else "", "yellow"),
        (f"\n  > {block(sample.prompt)}", "cyan"),
        f"\n    {block(sample.response)}\n",
        (f"  {printable('; '.join(sample.verdict_texts))}\n" if sample.verdicts else "", "dim"),
    )
