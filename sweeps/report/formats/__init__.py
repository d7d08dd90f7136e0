"""A document in each format. Users' text stays text in all of them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sweeps.report.document import Document
from sweeps.report.formats.latex import to_latex
from sweeps.report.formats.markdown import to_markdown
from sweeps.report.wording import WITHOUT_DIRECTION
from sweeps.results.safe_csv import csv_lines, csv_text

_MEASURAND = ("metric", "suite", "judge", "step", "context")
_FIGURES = ("mean", "se", "low", "high", "missing", "seeds", "items")
_LOST_RUNS = ("diverged", "absent")
_COMPARISON = {
    "against": "b",
    "diff": "diff",
    "diff_low": "low",
    "diff_high": "high",
    "p_adjusted": "p_adjusted",
    "verdict": "verdict",
}
"""Each column's key in a comparison."""
_CORRECTED = ("mean", "low", "high", "labels")


def render(document: Document, form: str, *, full: bool = False) -> str:
    """With `full`, LaTeX has every table, as the other formats always do."""
    if form == "tex":
        return to_latex(document, full=full)
    if form == "html":
        from sweeps.report.formats.page import to_html  # matplotlib is slow to import

        return to_html(document)
    return {"json": to_json, "md": to_markdown, "csv": to_csv}[form](document)


def to_json(document: Document) -> str:
    return json.dumps(document.data, indent=2, allow_nan=False) + "\n"


def to_csv(document: Document) -> str:
    """A row for each estimate, with its comparison if it has just one. Without estimates, each table."""
    data = document.data
    if "estimates" not in data:
        return "\r\n".join(csv_lines([[table.title], table.header, *table.rows]) for table in document.tables)
    has_labels = any("corrected" in estimate for estimate in data["estimates"])
    rows = []
    for estimate, comparison in (*_with_comparisons(data), *_with_comparisons(data["slices"])):
        row = {name: estimate[name] for name in ("candidate", *_MEASURAND)}
        row["slice"] = estimate["slice"] and "=".join(*estimate["slice"].items())
        row |= {name: estimate[name] for name in _FIGURES}
        row |= {name: comparison.get(key) for name, key in _COMPARISON.items()}
        row |= {name: estimate[name] for name in _LOST_RUNS}
        if estimate["metric"] in data["undirected"]:
            row["verdict"] = WITHOUT_DIRECTION.get(row["verdict"], row["verdict"])
        if has_labels:
            row |= {f"corrected_{name}": estimate.get("corrected", {}).get(name) for name in _CORRECTED}
        rows.append(row)
    return csv_text(rows)


def _with_comparisons(data: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each estimate, with its comparison if it has just one."""

    def measurand(entry: dict[str, Any]) -> str:
        return repr([entry[name] for name in (*_MEASURAND, "slice")])

    compared = defaultdict(list)
    for comparison in data["comparisons"]:
        compared[comparison["a"], measurand(comparison)].append(comparison)
    for estimate in data["estimates"]:
        comparisons = compared[estimate["candidate"], measurand(estimate)]
        yield estimate, comparisons[0] if len(comparisons) == 1 else {}
