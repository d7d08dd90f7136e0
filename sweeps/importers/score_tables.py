"""A file of scores as a data frame, whose index holds the row numbers that an editor shows."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_json

from sweeps.core import InputError
from sweeps.data.files import formats
from sweeps.data.files.delimited import PlainRows
from sweeps.data.files.formats import SourceFile
from sweeps.data.files.sheets import Record, plain_name
from sweeps.data.tables.chat_turns import as_data
from sweeps.stats.scores.columns import REQUIRED, parse_number

_ROWS_AT_ONCE = 20_000
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
AMBIGUOUS_COMMA = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
"""A number whose comma could mark decimals or thousands."""
_USUAL_CODES = (-1, -9, -99, -100, -999, -9999)
"""Values that other tools write where they have no score."""


def read_scores(location: str) -> pd.DataFrame:
    """A table that has our own columns."""
    return with_one_number_a_row(read_table(location))


def read_table(location: str, headers: Collection[str] = ()) -> pd.DataFrame:
    """`headers` holds the columns that will be read, if they are not ours."""
    wanted = [*headers, *REQUIRED] if all("*" in name for name in headers) else headers
    suffix = formats.format_of(location)
    file = SourceFile.at(location, is_read_whole=True)
    if suffix in formats.DELIMITED:
        frame = _frame_of_texts(file.delimited_rows(wanted))
    elif suffix == ".parquet" and not any("." in name for name in wanted):
        frame = _frame_of_parquet(file.parquet_table())
    else:
        frame = _frame_of_records(file.records(wanted), location)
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
    labels = place
    if generation in table:
        labels = table[generation].map(str).astype(str) + "-" + place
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
    if all(AMBIGUOUS_COMMA.fullmatch(text) for text in commas) or any("." in text for text in texts):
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
    for batch_numbers, texts in _batches(rows):
        numbers.append(batch_numbers)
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
    """JSON can spell half of a character, which could then be neither stored nor shown."""
    if _can_be_written(rows):
        return
    for number, row in zip(numbers, rows, strict=True):
        if not _can_be_written(row):
            raise InputError(f"{location}, row {number}: it holds half of a Unicode surrogate pair.")


def _can_be_written(value: object) -> bool:
    try:
        to_json(value, fallback=str, bytes_mode="hex")
    except ValueError:
        return False
    return True


def _with_entries(rows: pd.Index) -> pd.Index:
    """Where one row of the file gave several, each is named by its place in it."""
    if rows.is_unique:
        return rows
    places = rows.to_series().groupby(level=0).cumcount() + 1
    return pd.Index([f"{row}, entry {place}" for row, place in zip(rows, places, strict=True)])


def without_codes(scores: pd.DataFrame, codes: Sequence[str]) -> pd.DataFrame:
    """The scores with these values as missing ones. `-1` also stands for `-1.0`."""
    header = next(name for name in scores.columns if plain_name(str(name)) == "value")
    column = scores[header].astype(object)
    numbers = [number for number in map(parse_number, codes) if number is not None]
    is_code = pd.to_numeric(column, errors="coerce").isin(numbers)
    is_code |= column.map(str).str.strip().str.lower().isin([code.strip().lower() for code in codes])
    return scores.assign(**{header: column.mask(is_code)})


def likely_codes(scores: pd.DataFrame) -> dict[str, float]:
    """The metrics whose one negative value is a usual code. Rewards that run from -1 to 1 are not among them."""
    all_values = pd.to_numeric(scores["value"], errors="coerce").astype(float)
    codes = {}
    for metric, values in all_values.groupby(scores["metric"].map(str).to_numpy()):
        negatives = values[values < 0].unique()
        if len(negatives) != 1 or negatives[0] not in _USUAL_CODES:
            continue
        if negatives[0] < -1 or values.max() > 1:
            codes[str(metric)] = float(negatives[0])
    return codes
