"""A document as Markdown."""

import re

from sweeps.primitives.text import printable
from sweeps.report.document import Document, Table

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")


def to_markdown(document: Document) -> str:
    facts = [f"{name}: {text}" for name, text in document.facts.items()]
    blocks = [f"# {_as_markdown(document.title)}"]
    if document.lacking:
        blocks += ["**This table is incomplete.**", _markdown_list(document.lacking)]
    blocks += map(_as_markdown, document.conclusions + document.findings)
    if document.warnings:
        blocks += ["**Warnings**", _markdown_list(document.warnings)]
    for step in document.next_steps:
        blocks.append(_as_markdown(step.why))
        if step.command:
            blocks.append(f"    {printable(step.command)}")
    blocks.append(_markdown_list(facts))
    for table in document.tables:
        blocks.append(f"## {_as_markdown(table.title)}")
        if table.rows:
            blocks.append(_markdown_table(table))
        blocks.append(_as_markdown(table.caption))
    blocks.append(_markdown_list(document.notes))
    if document.methods:
        blocks += ["## Methods", _as_markdown(document.methods)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_list(sentences: list[str]) -> str:
    return "\n".join(f"- {_as_markdown(sentence)}" for sentence in sentences)


def _markdown_table(table: Table) -> str:
    alignments = [":--" if place in table.words else "--:" for place in range(len(table.header))]
    lines = [list(map(_as_markdown, table.header)), alignments]
    for row in table.rows:
        lines.append([_as_markdown(cell) if place in table.words else cell for place, cell in enumerate(row)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _as_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))
