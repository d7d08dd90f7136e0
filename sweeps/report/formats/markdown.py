"""A document as Markdown."""

import re

from sweeps.report.document import Document
from sweeps.report.table import Table
from sweeps.report.wording import printable

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")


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
    blocks += ["**This table is incomplete.**", listed(document.lacking)] if document.lacking else []
    blocks += ["**Warnings**", listed(document.warnings)] if document.warnings else []
    blocks += map(escape, document.conclusions)
    for step in document.next_steps:
        blocks += [escape(step.why), step.command and f"    {printable(step.command)}"]
    for table in document.tables:
        blocks += [f"## {escape(table.title)}", grid(table) if table.rows else "", escape(table.caption)]
    return "\n\n".join(filter(None, [*blocks, listed(document.notes)])) + "\n"
