"""The file formats of a table, each parsed into numbered rows."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

from sweeps.core.errors import InputError, first_line, some
from sweeps.core.locations import PIN

Records = list[tuple[int, dict[str, Any]]]
"""Each row with the number that an editor or a spreadsheet shows for it."""

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
_MARKS = [(codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]
_ROWS_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Layout:
    """How a delimited file is laid out."""

    delimiter: str
    header_row: int
    header: list[str]


def plain_name(column: str) -> str:
    """A header without its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


def suffix_of(location: str) -> str:
    is_url = location.startswith(("http://", "https://"))
    return PurePosixPath(urlsplit(location).path if is_url else location.partition(PIN)[0]).suffix.lower()


def parse(content: bytes, location: str, wanted: Collection[str]) -> Records:
    """`wanted` holds the columns by which the header of a delimited file is recognised."""
    suffix = suffix_of(location)
    if suffix == ".parquet":
        return list(enumerate(parse_parquet(content, location).to_pylist(), 1))
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _parse_json(decode(content, location), location)
    if suffix in (".csv", ".tsv"):
        return _parse_delimited(decode(content, location), location, wanted)
    if suffix == ".xlsx":
        return _parse_workbook(content, location, wanted)
    raise InputError(f"{location}: the name must end in .jsonl, .json, .csv, .tsv, .xlsx or .parquet.")


def decode(content: bytes, location: str) -> str:
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{location}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{location} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_parquet(content: bytes, location: str) -> pa.Table:
    try:
        return pq.ParquetFile(pa.BufferReader(content)).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{location} is not a readable Parquet file: {first_line(error)}") from error


def _parse_json(text: str, location: str) -> Records:
    def load(piece: str, line: int) -> Any:
        try:
            return json.loads(piece)
        except json.JSONDecodeError as error:
            raise InputError(f"{location}, line {line + error.lineno - 1}: not valid JSON ({error.msg}).") from None

    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and (text.lstrip().startswith("[") or lines[0][1].strip() == "{"):
        whole = load(text, 1)
        records = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
    else:
        records = [(number, load(line, number)) for number, line in lines]
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f'{location}, row {number}: each row must be an object, such as {{"prompt": "..."}}.')
    return records


def find_layout(text: str, location: str, wanted: Collection[str]) -> Layout:
    """The first row and delimiter that give a wanted column. Failing that, the first row that is not empty."""
    layouts = []
    for delimiter in "\t,;|" if suffix_of(location) == ".tsv" else ",;\t|":
        rows = islice(csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter), _ROWS_ABOVE_HEADER)
        layouts += [Layout(delimiter, number, row) for number, row in enumerate(rows, 1) if "".join(row).strip()]
    return _checked(_likeliest(layouts, wanted), location)


def _found(layout: Layout, wanted: Collection[str]) -> int:
    return len(set(map(plain_name, wanted)).intersection(map(plain_name, layout.header)))


def _likeliest(layouts: list[Layout], wanted: Collection[str]) -> Layout:
    def rank(layout: Layout) -> tuple[int, int, int]:
        return -_found(layout, wanted), layout.header_row, -len(layout.header)

    return min(layouts, key=rank, default=Layout(",", 0, []))


def _checked(layout: Layout, location: str) -> Layout:
    named = [plain_name(name) for name in layout.header if name.strip()]
    if twice := [name for name in named if named.count(name) > 1]:
        raise InputError(f'{location}, row {layout.header_row}: the header has two columns named "{twice[0]}".')
    return layout


def _parse_workbook(content: bytes, location: str, wanted: Collection[str]) -> Records:
    """From the one sheet that has the wanted columns."""
    from sweeps.core.workbooks import read_sheets

    sheets, layouts = read_sheets(content, location), {}
    for title, rows in sheets.items():
        texts = (["" if cell is None else str(cell) for cell in row] for row in rows[:_ROWS_ABOVE_HEADER])
        options = [Layout("", number, row) for number, row in enumerate(texts, 1) if "".join(row).strip()]
        layouts[title] = _likeliest(options, wanted)
    most = max((_found(layout, wanted) for layout in layouts.values()), default=0)
    titles = [title for title, layout in layouts.items() if layout.header and _found(layout, wanted) == most]
    if most and len(titles) > 1:
        raise InputError(f"{location}: the sheets {some(titles)} could each be the table. Save one on its own.")
    if not titles:
        return []
    layout = _checked(layouts[titles[0]], location)
    return [
        (number, {name: cell for name, cell in zip_longest(layout.header, row) if name and name.strip()})
        for number, row in enumerate(sheets[titles[0]], 1)
        if number > layout.header_row and any(cell is not None for cell in row)
    ]


def _parse_delimited(text: str, location: str, wanted: Collection[str]) -> Records:
    layout = find_layout(text, location, wanted)
    width = len(layout.header)
    records = []
    for number, cells in _split(text, location, layout.delimiter):
        if number <= layout.header_row or not "".join(cells).strip():
            continue
        if "".join(cells[width:]).strip():
            raise InputError(
                f"{location}, row {number}: {len(cells)} cells under a header of {width}. "
                f"Put double quotes around a cell that holds {layout.delimiter!r}."
            )
        cells += [""] * (width - len(cells))
        records.append((number, {name: cell for name, cell in zip(layout.header, cells, strict=False) if name.strip()}))
    return records


def _split(text: str, location: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    number = 0
    try:
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
        for number, cells in enumerate(rows, 1):
            yield number, cells
    except csv.Error as error:
        raise InputError(
            f"{location}, row {number + 1}: the double quotes do not pair up ({error}). "
            "Quote the whole cell, and double each quote inside it."
        ) from None
