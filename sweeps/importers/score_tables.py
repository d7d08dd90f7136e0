"""A file of scores as a data frame, whose index holds the row numbers that an editor shows."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_json

from sweeps.core import InputError
from sweeps.data.files import formats, size_limits
from sweeps.data.files.delimited import PlainRows
from sweeps.data.files.locations import is_local, open_file
from sweeps.data.files.sheets import Record, plain_name
from sweeps.data.tables.chat_turns import as_data
from sweeps.data.tables.sources import SourceFile
from sweeps.stats.scores.columns import REQUIRED

_ROWS_AT_ONCE = 20_000
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
OR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def read_scores(location: str) -> pd.DataFrame:
    """A table that has our own columns."""
    return with_one_number_a_row(read_table(location))


def read_table(location: str, headers: Collection[str] = ()) -> pd.DataFrame:
    """`headers` holds the columns that will be read, if they are not ours."""
    wanted = [*headers, *REQUIRED] if all("*" in name for name in headers) else headers
    suffix = formats.format_of(location)
    if is_local(location):  # it is held in memory, so its limit is lower than that of other tables
        open_file(Path(location).expanduser(), size_limits.MOST_LOADED_BYTES).close()
    with SourceFile.at(location).opened() as file:
        if suffix in formats.DELIMITED:
            frame = _frame_of_texts(formats.delimited_rows(file, location, wanted))
        elif suffix == ".parquet" and not any("." in name for name in wanted):
            frame = _frame_of_parquet(formats.read_parquet(file, location))
        else:
            frame = _frame_of_records(formats.records(file, location, wanted), location)
    return frame if len(frame) else pd.DataFrame(columns=REQUIRED)


def with_one_number_a_row(table: pd.DataFrame) -> pd.DataFrame:
    """The table with its values as numbers, where they are. Each member of a list of values is a generation."""
    headers = {plain_name(str(name)): name for name in table.columns}
    if "value" not in headers or not table.columns.is_unique:
        return table
    value = headers["value"]
    table = table.assign(**{value: as_numbers(table[value])})
    if pd.api.types.is_numeric_dtype(table[value]):
        return table
    cells = table[value].astype(object).map(_list_or_cell)
    if not any(isinstance(cell, list) for cell in cells):
        return table
    table = table.assign(**{value: cells}).explode(value)
    place = (table.groupby(level=0).cumcount() + 1).astype(str)
    generation = headers.get("generation", "generation")
    labels = table[generation].map(str).astype(str) + "-" + place if generation in table else place
    return table.assign(**{generation: labels}).set_axis(_with_entries(table.index))


def as_numbers(column: pd.Series) -> pd.Series:
    """The column as floats if it is plainly that. Decimal commas become points, unless they could mark thousands."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    with suppress(pa.ArrowException, OverflowError):
        cells = pa.array(column, from_pandas=True)
        if not pa.types.is_nested(cells.type):
            return pd.Series(cells.cast(pa.float64()).to_numpy(zero_copy_only=False), column.index)
    texts = [text.strip() for text in column.astype("string").dropna().unique()]
    commas = [text for text in texts if _DECIMAL_COMMA.fullmatch(text)]
    if all(OR_THOUSANDS.fullmatch(text) for text in commas) or any("." in text for text in texts):
        return column
    points = {text: text.replace(",", ".") for text in commas}
    return column.astype(object).map(lambda cell: points.get(cell.strip(), cell) if isinstance(cell, str) else cell)


def _list_or_cell(cell: Any) -> Any:
    """Parquet gives a list as an array, and a spreadsheet as text."""
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(InputError):
            return as_data(cell, "value")
    return cell


def _frame_of_texts(rows: Iterable[Record | PlainRows]) -> pd.DataFrame:
    numbers = []
    tables = []
    for own_numbers, texts in _batches(rows):
        numbers.append(own_numbers)
        tables.append(pa.table({name: _compact(name, texts[name]) for name in texts.column_names}))
    if not tables:
        return pd.DataFrame()
    table = pa.concat_tables(tables, promote_options="default")  # joined files may order their columns differently
    columns = {name: table[name].to_pandas() for name in table.column_names}  # one at a time takes less memory
    return pd.DataFrame(columns, copy=False).set_axis(numbers[0].append(numbers[1:]))


def _batches(rows: Iterable[Any]) -> Iterator[tuple[pd.Index, pa.Table]]:
    """Some rows at a time: their numbers, and their columns."""
    for is_plain, run in groupby(rows, lambda row: isinstance(row, PlainRows)):
        if is_plain:
            for plain in run:
                yield pd.RangeIndex(plain.columns.num_rows) + plain.first_number, plain.columns
        else:
            while batch := dict(islice(run, _ROWS_AT_ONCE)):
                yield pd.Index(list(batch)), pa.Table.from_pylist(list(batch.values()))


def _compact(name: str, texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Labels recur, so each is kept once. An empty value is null."""
    if plain_name(name) != "value":
        return texts.dictionary_encode()
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _frame_of_parquet(table: pa.Table) -> pd.DataFrame:
    table = table.select([name for name in table.column_names if not name.startswith("__index_level_")])
    frame = table.to_pandas(ignore_metadata=True)
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _frame_of_records(records: Iterator[Record], location: str) -> pd.DataFrame:
    parts = []
    for numbers, rows in _numbers_and_rows(records):
        if formats.format_of(location) == ".xlsx":
            rows = [_with_fractions(row) for row in rows]
        _refuse_half_characters(numbers, rows, location)
        parts.append(pd.DataFrame(rows, np.array(numbers), dtype=object))
    if not parts:
        return pd.DataFrame()
    frame = pd.concat(parts)
    return frame.set_axis(_with_entries(frame.index))


def _numbers_and_rows(records: Iterator[Record]) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
    """Some rows at a time, in two lists. A list of pairs would keep the garbage collector busy."""
    while True:
        numbers = []
        rows = []
        for number, row in islice(records, _ROWS_AT_ONCE):
            numbers.append(number)
            rows.append(row)
        if not rows:
            return
        yield numbers, rows


def _with_fractions(record: dict[str, Any]) -> dict[str, Any]:
    """A workbook's cell that is shown as 94% holds 0.94."""
    return {name: float(cell) if isinstance(cell, float) else cell for name, cell in record.items()}


def _refuse_half_characters(numbers: list[int], rows: list[dict[str, Any]], location: str) -> None:
    try:
        to_json(rows, fallback=str)
    except ValueError:
        for number, row in zip(numbers, rows, strict=True):
            if _SURROGATE.search(json.dumps(row, ensure_ascii=False, default=str)):
                raise InputError(f"{location}, row {number}: it holds half of a Unicode surrogate pair.") from None


def _with_entries(rows: pd.Index) -> pd.Index:
    """Where one row of the file gave several, each is named by its place in it."""
    if rows.is_unique:
        return rows
    places = rows.to_series().groupby(level=0).cumcount() + 1
    return pd.Index([f"{row}, entry {place}" for row, place in zip(rows, places, strict=True)])
