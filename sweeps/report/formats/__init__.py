"""A document in each format. Users' text stays text in all of them."""

import json

from sweeps.report.document import Document
from sweeps.report.formats.markdown import to_markdown
from sweeps.report.formats.markup import to_latex
from sweeps.report.formats.spreadsheets import to_csv


def render(document: Document, form: str) -> str:
    if form == "html":
        from sweeps.report.formats.page import to_html  # matplotlib is slow to import

        return to_html(document)
    return {"json": to_json, "md": to_markdown, "csv": to_csv, "tex": to_latex}[form](document)


def to_json(document: Document) -> str:
    return json.dumps(document.data, indent=2, allow_nan=False) + "\n"
