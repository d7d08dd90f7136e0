"""CSV in which no cell is taken for a formula."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sweeps.report.document import Document
from sweeps.report.wording import WITHOUT_DIRECTION, printable

_ESTIMATE = ("candidate", "metric", "suite", "judge", "step", "context")
_FIGURES = ("mean", "se", "low", "high", "missing", "seeds", "items")
_LOST_RUNS = ("diverged", "absent")
_COMPARISON = {"against": "b", "diff": "diff", "diff_low": "low", "diff_high": "high", "p_adjusted": "p_adjusted"}
_FORMULA_STARTS = ("=", "+", "-", "@")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def to_csv(document: Document) -> str:
    """A row for each estimate, with its comparison if it has just one. Without estimates, each table."""
    if "estimates" not in document.data:
        tables = (_lines([[table.title], table.header, *table.rows]) for table in document.tables)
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


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    return _lines([list(rows[0]), *(row.values() for row in rows)] if rows else [])


def unguarded(cell: str) -> str:
    """The text that a cell of ours was made from."""
    return cell[1:] if cell.startswith("'") and _could_run(cell[1:]) else cell


def _lines(rows: Iterable[Iterable[Any]]) -> str:
    """Rows as CSV text. A cell that a spreadsheet would run as a formula gets an apostrophe before it.

    Control characters that could act on a terminal are spelled out.
    """
    content = io.StringIO()
    csv.writer(content).writerows((f"'{cell}" if _could_run(cell) else cell for cell in row) for row in rows)
    return _CONTROL.sub(lambda match: printable(match[0]), content.getvalue())


def _could_run(cell: Any) -> bool:
    return isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r")))
