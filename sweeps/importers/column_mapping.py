"""`--columns`: any table, long or wide, as a table of scores."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import pandas as pd

from sweeps.core import InputError, short_list, suggest
from sweeps.data.files import formats
from sweeps.data.files.sheets import plain_name
from sweeps.importers.score_tables import as_numbers, with_one_number_a_row
from sweeps.stats.scores.columns import Labels
from sweeps.stats.scores.score_table import COLUMNS

_OURS = (*dict.fromkeys(COLUMNS), "filter", "scorer")
_BETWEEN_PAIRS = re.compile(r",(?=\s*\w+\s*=)")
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
        for pair in chain.from_iterable(map(_BETWEEN_PAIRS.split, texts)):
            ours, equals, name = pair.partition("=")
            if not equals:
                raise InputError(f"cannot read --columns {pair}. Write OURS=THEIRS, as in item=prompt,value=correct.")
            if plain_name(ours) not in _OURS:
                raise InputError(f"--columns {pair}: the left side is one of our columns. {suggest(ours, _OURS)}")
            names = theirs[plain_name(ours)]  # with no name, the file's column of ours is not read
            if name.strip():
                names.append(name.strip())
        return cls(dict(theirs))

    @property
    def headers(self) -> list[str]:
        return list(chain(*self.theirs.values()))

    def apply(self, frame: pd.DataFrame, location: str, notes: list[str]) -> pd.DataFrame:
        """A file's scores under our names. Columns that the mapping does not name stay as they are."""
        if frame.empty:
            raise InputError(f"{location} has no rows.")
        frame = frame.set_axis([str(name).strip() for name in frame.columns], axis="columns")
        repeated = frame.columns[frame.columns.map(plain_name).duplicated()]
        if len(repeated):
            raise InputError(f'{location} has two columns named "{repeated[0]}".')
        mapped = self._find(frame, location)
        named = set(chain(*mapped.values()))
        table = frame[[name for name in frame if name not in named and plain_name(name) not in mapped]]
        table = table.rename(columns=plain_name)
        table = table.assign(**{ours: frame[names[0]] for ours, names in mapped.items() if len(names) == 1})
        if formats.format_of(location) in (*formats.DELIMITED, ".xlsx"):
            _refuse_summary_rows(table, location)
        for name in _CONDITIONS:
            if mapped and name not in mapped and _describes_items(table, name):
                table = table.rename(columns={name: f"own_{name}"})
                notes.append(
                    f"The column {name} goes with the items, so it is read as the factor own_{name}. "
                    f"If it does name the {name}, add {name}={name} to --columns."
                )
        return with_one_number_a_row(_as_long(table, frame, mapped, location, notes))

    def _find(self, frame: pd.DataFrame, location: str) -> dict[str, list[str]]:
        """The columns that each name stands for. A `*` takes none that is named in full, or that has a name of ours."""
        taken = {plain_name(name) for name in self.headers if "*" not in name} | set(_OURS)
        free = [column for column in frame.columns if plain_name(column) not in taken]
        mapped: dict[str, list[str]] = {ours: [] for ours in self.theirs}
        for ours, names in self.theirs.items():
            for name in names:
                if "*" in name:
                    pattern = re.compile(".*".join(map(re.escape, name.split("*"))), re.IGNORECASE)
                    matches = list(filter(pattern.fullmatch, free))
                else:
                    matches = [column for column in frame.columns if plain_name(column) == plain_name(name)]
                if not matches:
                    raise InputError(f'{location} has no column "{name}". {columns_in_words(frame)}')
                mapped[ours] += [column for column in matches if column not in mapped[ours]]
        return mapped


def columns_in_words(frame: pd.DataFrame) -> str:
    """A table's columns for a message, with the dotted names of what its first row holds in objects."""
    names = []
    for name, cell in frame.iloc[0].items():
        inner = cell[0] if isinstance(cell, list) and cell else cell
        names += [f"{name}.{key}" for key in inner] if isinstance(inner, dict) else [name]
    return f"Its columns are: {short_list(names, 20)}."


def _as_long(
    table: pd.DataFrame, frame: pd.DataFrame, mapped: dict[str, list[str]], location: str, notes: list[str]
) -> pd.DataFrame:
    """`table` with one score a row. `frame` has the file's own columns."""
    wide = [ours for ours, names in mapped.items() if len(names) > 1]
    if not wide:
        return table.assign(metric=table.get("metric", mapped["value"][0])) if mapped.get("value") else table
    if wide == ["value"] and "metric" not in table:
        return _stacked(table, frame[mapped["value"]], "metric")
    if wide == ["candidate"] and not mapped.get("value"):
        if not {"item", "seed"} & set(table):
            notes.append(f"{location} names no item and no seed, so each of its rows counts as an item.")
            table = table.assign(item=range(1, len(table) + 1))
        return _stacked(table.assign(metric=table.get("metric", "score")), frame[mapped["candidate"]], "candidate")
    raise InputError(
        f"--columns gives {wide[0]} several columns of {location}: {short_list(mapped[wide[0]])}. That needs either "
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
    by_metric = [group for _, group in cells.groupby(measured)] if measured else [cells]
    for metric_cells in by_metric:
        items = metric_cells["item"].nunique()
        items_by_level = metric_cells[name].value_counts()
        if name == "seed":  # the folds of a cross-validation are seeds, though each has items of its own
            is_of_items = items_by_level.mean() < _FEWEST_ITEMS_OF_A_SEED < items
        else:
            is_of_items = len(metric_cells) == items or items_by_level.max() < _NEARLY_ALL * items
        if len(items_by_level) > 1 and is_of_items:
            return True
    return False


def _refuse_summary_rows(table: pd.DataFrame, location: str) -> None:
    """A spreadsheet often ends in a total or a mean, which would pass for one more item or seed."""
    label_columns = [name for name in ("item", "seed") if name in table]
    if not label_columns:
        label_columns = list(table.columns.difference(_OURS))
    for name in label_columns:
        for row, label in table[name].tail(_MOST_SUMMARY_ROWS).items():
            if _SUMMARY.fullmatch(str(label).strip(" :.")) and (table[name] == label).sum() == 1:
                raise InputError(
                    f'{location}, row {row}: "{label}" looks like a summary of the rows above, and would count as a '
                    "score. Delete the row, or rename it if it is one."
                )


def _stacked(shared: pd.DataFrame, values: pd.DataFrame, heading: str) -> pd.DataFrame:
    """A wide table as a long one. The names of the value columns go under `heading`."""
    parts = []
    for name, column in values.items():
        part = shared.assign(**{heading: name}, value=as_numbers(column))
        parts.append(part.set_axis([f"{row} ({name})" for row in shared.index]))
    return pd.concat(parts)
