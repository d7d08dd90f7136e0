"""A document in each format. Users' text stays text in all of them."""

import json
from typing import Any

from sweeps.report.document import Document
from sweeps.report.formats.markup import to_latex, to_markdown
from sweeps.report.wording import WITHOUT_DIRECTION
from sweeps.results.safe_csv import csv_lines, csv_text

_ESTIMATE = ("candidate", "metric", "suite", "judge", "step", "context")
_FIGURES = ("mean", "se", "low", "high", "missing", "seeds", "items")
_LOST_RUNS = ("diverged", "absent")
_COMPARISON = {"against": "b", "diff": "diff", "diff_low": "low", "diff_high": "high", "p_adjusted": "p_adjusted"}


def render(document: Document, form: str) -> str:
    if form == "html":
        from sweeps.report.formats.page import to_html  # matplotlib is slow to import

        return to_html(document)
    return {"json": to_json, "md": to_markdown, "csv": to_csv, "tex": to_latex}[form](document)


def to_json(document: Document) -> str:
    return json.dumps(document.data, indent=2, allow_nan=False) + "\n"


def to_csv(document: Document) -> str:
    """A row for each estimate, with its comparison if it has just one. Without estimates, each table."""
    if "estimates" not in document.data:
        tables = (csv_lines([[table.title], table.header, *table.rows]) for table in document.tables)
        return "\r\n".join(tables)
    rows, has_labels = [], any("corrected" in entry for entry in document.data["estimates"])
    for part in (document.data, document.data["slices"]):
        compared: dict[str, list[dict[str, Any]]] = {}
        for entry in part["comparisons"]:
            key = repr([entry["a"], *(entry[name] for name in _ESTIMATE[1:]), entry["slice"]])
            compared.setdefault(key, []).append(entry)
        for entry in part["estimates"]:
            comparisons = compared.get(repr([*(entry[name] for name in _ESTIMATE), entry["slice"]]), [])
            beside = comparisons[0] if len(comparisons) == 1 else {}
            row = {name: entry[name] for name in _ESTIMATE}
            row["slice"] = entry["slice"] and "=".join(*entry["slice"].items())
            row |= {name: entry[name] for name in _FIGURES}
            row |= {name: beside.get(key) for name, key in (_COMPARISON | {"verdict": "verdict"}).items()}
            row |= {name: entry[name] for name in _LOST_RUNS}
            if entry["metric"] in document.data["undirected"]:
                row["verdict"] = WITHOUT_DIRECTION.get(row["verdict"], row["verdict"])
            corrected = entry.get("corrected") or dict.fromkeys(("mean", "low", "high", "labels") if has_labels else ())
            rows.append(row | {f"corrected_{name}": value for name, value in corrected.items()})
    return csv_text(rows)
