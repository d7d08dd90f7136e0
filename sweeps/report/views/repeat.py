"""How a repeat ends: its table against the original's, cell by cell."""

import json
from collections import Counter
from collections.abc import Sequence

from sweeps.core import counted, short_list
from sweeps.report.document import Section, Table
from sweeps.results import Results, panel_of
from sweeps.stats import Question
from sweeps.stats.checks.repeats import RepeatedCell, check_repeat
from sweeps.store import RunRecord

_CAPTION = (
    "The interval is that of the difference, adjusted for the number of cells: an honest repeat has a cell that is not "
    "reproduced in at most about 1 of 20 tables."
)
_IN_WORDS = {
    "identical": "identical",
    "within noise": "within noise",
    "not reproduced": "not reproduced",
    "cannot tell": "different, with too few seeds or items to tell whether by noise",
    "missing": "without a value in the repeat",
}


def repeat_section(original: Results, repeat: Results) -> Section:
    """Its one conclusion is the verdict on the whole table."""
    cells = []
    if not original.scores.empty:
        repeated = None if repeat.scores.empty else panel_of(repeat, Question())
        cells = check_repeat(panel_of(original, Question()), repeated)
    verdicts = Counter(cell.verdict for cell in cells)
    reproduced: bool | None = None
    if verdicts["not reproduced"]:
        reproduced = False
    elif cells and not (verdicts["cannot tell"] or verdicts["missing"]):
        reproduced = True
    location = original.run.folder.location
    other_keys = other_keys_warning(original.record, repeat.record)
    data = {
        "of": location,
        "reproduced": reproduced,
        "same_keys": other_keys is None,
        "cells": [cell.to_dict() for cell in cells],
    }
    return Section(
        tables=[_table(location, cells)] if cells else [],
        notes=[other_keys] if other_keys else [],
        conclusions=[_conclusion(location, cells, reproduced)],
        data={"repeat": data},
    )


def other_keys_warning(original: RunRecord, repeat: RunRecord) -> str | None:
    """What differs, if some of the original's units are not among the repeat's."""
    keys = {unit.key for unit in repeat.units}
    others = sum(unit.key not in keys for unit in original.units)
    if not others:
        return None
    counts = f"{others:,} of the original's {counted(len(original.units), 'unit')} have other keys here"
    if original.format < repeat.format:
        return f"{counts}, and other random streams, since an earlier release made them."
    differing = sorted({name for name, _ in _keyed_values(original) ^ _keyed_values(repeat)})
    return f"{counts}: there is a difference in {short_list(differing, 6) or 'the repeats'}."


def _keyed_values(record: RunRecord) -> set[tuple[str, str]]:
    return {(name, json.dumps(value)) for settings in record.settings.values() for name, value in settings.items()}


def _conclusion(location: str, cells: Sequence[RepeatedCell], reproduced: bool | None) -> str:
    if not cells:
        return f"{location} has no scores to compare with."
    verdicts = Counter[str](cell.verdict for cell in cells)
    if verdicts.keys() == {"identical"}:
        return f"The table of {location} is reproduced: every score is identical, in {counted(len(cells), 'cell')}."
    outcome = {
        True: "is reproduced within its noise",
        False: "is not reproduced",
        None: "is not shown to be reproduced",
    }
    counts = "; ".join(f"{verdicts[verdict]:,} {words}" for verdict, words in _IN_WORDS.items() if verdicts[verdict])
    return f"The table of {location} {outcome[reproduced]}. Of {counted(len(cells), 'cell')}: {counts}."


def _table(location: str, cells: Sequence[RepeatedCell]) -> Table:
    measurands = list(dict.fromkeys(cell.of for cell in cells))
    titles = {of: of.title(measurands) for of in measurands}
    differences = []
    intervals = []
    for cell in cells:
        is_tested = cell.verdict != "identical" and cell.diff is not None
        differences.append(cell.of.metric.show(cell.diff, signed=True) if is_tested else "")
        intervals.append("" if cell.low is None else cell.of.metric.show_interval(cell.low, cell.high, signed=True))
    columns = [
        ("candidate", [cell.candidate for cell in cells]),
        ("metric", [titles[cell.of] for cell in cells]),
        ("original", [cell.of.metric.show(cell.original) for cell in cells]),
        ("repeat", [cell.of.metric.show(cell.repeat) for cell in cells]),
        ("difference", differences),
        ("interval", intervals),
        ("verdict", [str(cell.verdict) for cell in cells]),
    ]
    caption = _CAPTION if any(intervals) else ""
    return Table.of(f"Against {location}", columns, {"candidate", "metric", "verdict"}, caption)
