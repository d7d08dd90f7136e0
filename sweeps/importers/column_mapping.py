"""`--columns`: any table, long or wide, as a table of scores."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pandas as pd

from sweeps.core import InputError, short_list, suggest
from sweeps.data.files import formats
from sweeps.data.files.sheets import plain_name
from sweeps.importers.score_tables import as_numbers, with_one_number_a_row
from sweeps.stats.scores.columns import Labels
from sweeps.stats.scores.score_table import COLUMNS

_OURS = (*dict.fromkeys(COLUMNS), "filter", "scorer")
_SUMMARY = re.compile(r"(grand )?total|sum|mean|average|avg|overall|median|sd|std|stdev", re.IGNORECASE)
_MOST_SUMMARY_ROWS = 4
_CONDITIONS = ("judge", "context", "step", "seed")
_NEARLY_ALL = 0.9
_FEWEST_ITEMS_OF_A_SEED = 2


@dataclass(frozen=True)
class ColumnMapping:
    """The table's columns for each of ours. Several for `value` are metrics, and several for `candidate` are scores."""

    theirs: dict[str, list[str]]

    @classmethod
    def parse(cls, texts: Sequence[str]) -> Self:
        theirs: dict[str, list[str]] = defaultdict(list)
        for pair in (pair for text in texts for pair in re.split(r",(?=\s*\w+\s*=)", text)):
            ours, equals, name = pair.partition("=")
            if not equals:
                raise InputError(f"cannot read --columns {pair}. Write OURS=THEIRS, as in item=prompt,value=correct.")
            if plain_name(ours) not in _OURS:
                raise InputError(f"--columns {pair}: the left side is one of our columns. {suggest(ours, _OURS)}")
            theirs[plain_name(ours)] += [name.strip()] if name.strip() else []
        return cls(dict(theirs))

    @property
    def headers(self) -> list[str]:
        return [name for names in self.theirs.values() for name in names]

    def apply(self, frame: pd.DataFrame, location: str, notes: list[str]) -> pd.DataFrame:
        """A file's scores under our names. Columns that the mapping does not name stay as they are."""
        if frame.empty:
            raise InputError(f"{location} has no rows.")
        frame = frame.set_axis([str(name).strip() for name in frame.columns], axis="columns")
        if twice := list(frame.columns[frame.columns.map(plain_name).duplicated()]):
            raise InputError(f'{location} has two columns named "{twice[0]}".')
        found = self._find(frame, location)
        named = {name for names in found.values() for name in names}
        table = frame[[name for name in frame if name not in named and plain_name(name) not in found]]
        table = table.rename(columns=plain_name)
        table = table.assign(**{ours: frame[names[0]] for ours, names in found.items() if len(names) == 1})
        if formats.format_of(location) in (*formats.DELIMITED, ".xlsx"):
            _refuse_summary_rows(table, location)
        for name in _CONDITIONS:
            if found and name not in found and _describes_items(table, name):
                table = table.rename(columns={name: f"own_{name}"})
                notes.append(
                    f"The column {name} goes with the items, so it is read as the factor own_{name}. "
                    f"If it does name the {name}, add {name}={name} to --columns."
                )
        return with_one_number_a_row(_as_long(table, frame, found, location, notes))

    def _find(self, frame: pd.DataFrame, location: str) -> dict[str, list[str]]:
        """The columns that each name stands for. A `*` takes none that is named in full, or that has a name of ours."""
        taken = {plain_name(name) for names in self.theirs.values() for name in names if "*" not in name} | set(_OURS)
        found: dict[str, list[str]] = {ours: [] for ours in self.theirs}
        for ours, names in self.theirs.items():
            for name in names:
                if "*" in name:
                    pattern = re.compile(".*".join(map(re.escape, name.split("*"))), re.IGNORECASE)
                    matches = [one for one in frame.columns if pattern.fullmatch(one) and plain_name(one) not in taken]
                else:
                    matches = [one for one in frame.columns if plain_name(one) == plain_name(name)]
                if not matches:
                    raise InputError(f'{location} has no column "{name}". {columns_in_words(frame)}')
                found[ours] += [one for one in matches if one not in found[ours]]
        return found


def columns_in_words(frame: pd.DataFrame) -> str:
    """A table's columns for a message, with the dotted names of what its first row holds in objects."""
    names = []
    for name, cell in frame.iloc[0].items():
        inner = cell[0] if isinstance(cell, list) and cell else cell
        names += [f"{name}.{key}" for key in inner] if isinstance(inner, dict) else [name]
    return f"Its columns are: {short_list(names, 20)}."


def _as_long(
    table: pd.DataFrame, frame: pd.DataFrame, found: dict[str, list[str]], location: str, notes: list[str]
) -> pd.DataFrame:
    """`table` with one score a row. `frame` has the file's own columns."""
    wide = [ours for ours, names in found.items() if len(names) > 1]
    if not wide:
        return table.assign(metric=table.get("metric", found["value"][0])) if found.get("value") else table
    if wide == ["value"] and "metric" not in table:
        return _stacked(table, frame[found["value"]], "metric")
    if wide == ["candidate"] and not found.get("value"):
        if not {"item", "seed"} & set(table):
            notes.append(f"{location} names no item and no seed, so each of its rows counts as an item.")
            table = table.assign(item=range(1, len(table) + 1))
        return _stacked(table.assign(metric=table.get("metric", "score")), frame[found["candidate"]], "candidate")
    raise InputError(
        f"--columns gives {wide[0]} several columns of {location}: {short_list(found[wide[0]])}. That needs either "
        "a value column for each metric and no metric column, or a column for each candidate and no value column."
    )


def _describes_items(table: pd.DataFrame, name: str) -> bool:
    """Whether a column that has one of our names means something else, such as a question's passage under `context`.

    A judge, a context, a step or a seed of ours meets the same items as the others do.
    """
    if name not in table or "item" not in table:
        return False
    codes = pd.DataFrame(
        {ours: Labels.of(table[ours]).codes for ours in (name, "item", "suite", "metric") if ours in table}
    )
    measured = [ours for ours in ("suite", "metric") if ours in table]
    cells = codes.drop_duplicates()
    by_metric = [own for _, own in cells.groupby(measured)] if measured else [cells]
    for own in by_metric:
        items = own["item"].nunique()
        items_by_level = own[name].value_counts()
        if name == "seed":  # the folds of a cross-validation are seeds, though each has items of its own
            is_of_items = items_by_level.mean() < _FEWEST_ITEMS_OF_A_SEED < items
        else:
            is_of_items = len(own) == items or items_by_level.max() < _NEARLY_ALL * items
        if len(items_by_level) > 1 and is_of_items:
            return True
    return False


def _refuse_summary_rows(table: pd.DataFrame, location: str) -> None:
    """A spreadsheet often ends in a total or a mean, which would pass for one more item or seed."""
    for name in [name for name in ("item", "seed") if name in table] or table.columns.difference(_OURS):
        for row, label in table[name].tail(_MOST_SUMMARY_ROWS).items():
            if _SUMMARY.fullmatch(str(label).strip(" :.")) and (table[name] == label).sum() == 1:
                raise InputError(
                    f'{location}, row {row}: "{label}" looks like a summary of the rows above, and would count as a '
                    "score. Delete the row, or rename it if it is one."
                )


def _stacked(shared: pd.DataFrame, values: pd.DataFrame, heading: str) -> pd.DataFrame:
    """A wide table as a long one. The names of the value columns go under `heading`."""
    parts = [
        shared.assign(**{heading: name}, value=as_numbers(column)).set_axis([f"{row} ({name})" for row in shared.index])
        for name, column in values.items()
    ]
    return pd.concat(parts)
