"""A table's file in any format and compression, as numbered rows."""

import hashlib
import io
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self, cast
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

from sweeps.data.files import delimited, sheets, size_limits, text_files
from sweeps.data.files.delimited import PlainRows
from sweeps.data.files.locations import PIN, download_from_hub, is_local, open_file, read_bytes
from sweeps.data.files.sheets import Record, plain_name
from sweeps.primitives.errors import InputError
from sweeps.primitives.text import first_line, short_list

DELIMITED = (".csv", ".tsv")
JSON = (".jsonl", ".ndjson", ".json")
_ARROW = (".parquet", ".arrow")
_SUFFIXES = (*JSON, *DELIMITED, *_ARROW, ".xlsx")
ENDINGS = ".jsonl, .json, .csv, .tsv, .xlsx, .parquet or .arrow, and then perhaps .gz, .zst, .bz2, .xz or .zip"
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
"""fsspec's name for the compression that each ending stands for."""
_PARQUET_BUFFER_BYTES = 1 << 20
_ROWS_AT_ONCE = 1000


def suffix_of(location: str) -> str:
    return _path_of(location).suffix.lower()


def format_of(location: str) -> str:
    """The ending that gives a file's format: `.csv` for `scores.csv.gz`."""
    return _decompressed_path(location).suffix.lower()


def stem_of(location: str) -> str:
    """A file's name without its endings: `scores` for `scores.csv.gz`."""
    return _decompressed_path(location).stem


def is_table(location: str) -> bool:
    return format_of(location) in _SUFFIXES


def _is_compressed(location: str) -> bool:
    return suffix_of(location) in _COMPRESSIONS


def _path_of(location: str) -> PurePosixPath:
    if location.startswith(("http://", "https://")):
        return PurePosixPath(urlsplit(location).path)
    return PurePosixPath(location.partition(PIN)[0])


def _decompressed_path(location: str) -> PurePosixPath:
    path = _path_of(location)
    return path.with_suffix("") if _is_compressed(location) else path


def read_text(location: str) -> str:
    """A config, a rubric or a template."""
    content = read_bytes(location, size_limits.MOST_TEXT_BYTES)
    return "".join(text_files.pieces_of(io.BytesIO(content), location))


def read_json(location: str) -> Any:
    """A JSON document that another tool wrote, perhaps compressed."""
    with SourceFile.at(location).opened() as file:
        text = size_limits.joined(text_files.pieces_of(file, location), location)
    try:
        return size_limits.load_json(text)
    except ValueError as error:
        raise InputError(f"{location} is cut off or damaged ({first_line(error)}).") from error


@dataclass(frozen=True)
class SourceFile:
    """One file of a table. Its methods take `wanted`, the columns by which a spreadsheet's header is found."""

    location: str
    """The file's name in messages. Its ending gives its format."""
    _open: Callable[[], BinaryIO]

    @classmethod
    def at(cls, location: str, *, is_read_whole: bool = False) -> Self:
        """A file that is read whole has a lower limit on its size."""
        most_bytes = size_limits.MOST_STREAMED_BYTES
        if is_read_whole or format_of(location) == ".json":
            most_bytes = size_limits.MOST_LOADED_BYTES
        if is_local(location):
            return cls(location, partial(open_file, Path(location).expanduser(), most_bytes))
        if location.startswith("hf://") and PIN not in location:
            return cls(location, partial(open_file, download_from_hub(location), most_bytes))
        return cls(location, partial(io.BytesIO, read_bytes(location)))

    def digest(self) -> str:
        with self._open() as file:
            return hashlib.file_digest(cast(io.BufferedIOBase, file), "sha256").hexdigest()

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """The file's content, decompressed."""
        with self._open() as file:
            if not _is_compressed(self.location):
                yield file
                return
            try:
                yield self._decompressed(file)
            except InputError:
                raise
            except Exception as error:  # each codec has errors of its own
                raise InputError(f"cannot decompress {self.location}: {first_line(error)}.") from error

    def records(self, wanted: Collection[str] = ()) -> Iterator[Record]:
        """The rows, a few at a time. A dotted name in `wanted` reaches into nested data."""
        paths = [plain_name(name) for name in wanted if "." in name]
        if not paths:
            yield from self._records_as_written(wanted)
            return
        for number, record in self._records_as_written(wanted):
            for row in _unnested(record, paths, self.location):
                yield number, row

    def delimited_rows(self, wanted: Collection[str]) -> Iterator[Record | PlainRows]:
        """The rows of a CSV or TSV file, of which most come in blocks."""
        tabs_first = format_of(self.location) == ".tsv"
        with self.opened() as file:
            blocks = text_files.whole_lines(text_files.pieces_of(file, self.location), self.location)
            yield from delimited.read_rows(blocks, self.location, wanted, tabs_first=tabs_first)

    def parquet_table(self) -> pa.Table:
        with self.opened() as file, _arrow_errors(self.location):
            return _parquet_file(file, self.location).read()

    def row_counts(self, wanted: Collection[str]) -> Iterator[int]:
        """Numbers that add up to the number of rows, far sooner than `records` would give them."""
        suffix = format_of(self.location)
        if suffix in DELIMITED:
            for rows in self.delimited_rows(wanted):
                yield rows.columns.num_rows if isinstance(rows, PlainRows) else 1
        elif suffix in JSON:
            with self.opened() as file:
                yield from text_files.json_row_counts(file, self.location)
        elif suffix in _ARROW:
            with self.opened() as file, _arrow_errors(self.location):
                yield from (batch.num_rows for batch in _arrow_batches(file, self.location))

    def _decompressed(self, file: BinaryIO) -> BinaryIO:
        from fsspec.compression import compr

        compression = _COMPRESSIONS[suffix_of(self.location)]
        if compression == "zip":
            names = zipfile.ZipFile(file).namelist()
            if len(names) > 1:
                raise InputError(f"{self.location} holds several files ({short_list(names)}). Unpack it into a folder.")
        compressed_bytes = file.seek(0, io.SEEK_END)
        file.seek(0)
        content = compr[compression](file, mode="rb")
        return io.BufferedReader(size_limits.LimitedExpansion(content, compressed_bytes, self.location))

    def _records_as_written(self, wanted: Collection[str]) -> Iterator[Record]:
        suffix = format_of(self.location)
        if suffix in DELIMITED:
            for rows in self.delimited_rows(wanted):
                if isinstance(rows, PlainRows):
                    yield from rows.records()
                else:
                    yield rows
            return
        with self.opened() as file:
            if suffix in JSON:
                yield from text_files.json_records(file, self.location)
            elif suffix in _ARROW:
                yield from enumerate(_arrow_rows(file, self.location), 1)
            elif suffix == ".xlsx":
                content = size_limits.read_whole(file, self.location, size_limits.MOST_WORKBOOK_BYTES)
                yield from sheets.workbook_records(content, self.location, wanted)
            else:
                raise InputError(f"{self.location}: the name must end in {ENDINGS}.")


@contextmanager
def _arrow_errors(location: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        kind = format_of(location)[1:].capitalize()
        raise InputError(f"{location} is not a readable {kind} file: {first_line(error)}") from error


def _parquet_file(file: BinaryIO, location: str) -> pq.ParquetFile:
    if _is_compressed(location):  # Parquet is read from its end, and a decompressed stream cannot go there
        file = pa.BufferReader(size_limits.read_whole(file, location))
    parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=_PARQUET_BUFFER_BYTES)
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        size_limits.check_row_length(group.total_byte_size / max(group.num_rows, 1), location)
    return parquet


def _arrow_batches(file: BinaryIO, location: str) -> Iterator[pa.RecordBatch]:
    if format_of(location) == ".parquet":
        yield from _parquet_file(file, location).iter_batches(_ROWS_AT_ONCE)
    else:
        yield from pa.ipc.open_stream(file)


def _arrow_rows(file: BinaryIO, location: str) -> Iterator[dict[str, Any]]:
    with _arrow_errors(location):
        for batch in _arrow_batches(file, location):
            types = dict(zip(batch.schema.names, batch.schema.types, strict=True))
            for row in batch.to_pylist():
                yield {name: _as_written(value, types[name]) for name, value in row.items()}


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """A cell as it was written. Arrow adds null keys to objects, and `datasets` keeps mixed values as JSON."""
    if isinstance(value, dict):
        return {key: _as_written(member, kind[key].type) for key, member in value.items() if member is not None}
    if isinstance(value, list) and pa.types.is_map(kind):
        return {key: _as_written(member, kind.item_type) for key, member in value}
    if isinstance(value, list) and pa.types.is_nested(kind):
        return [_as_written(member, kind.value_type) for member in value]
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return size_limits.load_json(value)
    return value


def _unnested(record: dict[str, Any], paths: list[str], location: str) -> Iterator[dict[str, Any]]:
    """The row with a column for each member of what the paths, such as `scores.acc` or `choices.0.text`, reach into.

    A path that goes through a list without giving a position makes a row of each member.
    """
    row: dict[str, Any] = {}
    lists_of_rows: list[str] = []
    pending = list(reversed(record.items()))
    while pending:
        name, cell = pending.pop()
        steps = _next_steps(name, cell, paths)
        if not steps:
            row[name] = cell
        elif isinstance(cell, dict) or all(step.isdecimal() for step in steps):
            members = cell.items() if isinstance(cell, dict) else enumerate(cell)
            pending += reversed([(f"{name}.{key}", member) for key, member in members])
        else:
            row[name] = cell
            lists_of_rows.append(name)
    if len(lists_of_rows) > 1:
        first, second = lists_of_rows[:2]
        raise InputError(f"{location}: the rows cannot be those of both {first} and {second}. Name columns of one.")
    if not lists_of_rows:
        yield row
        return
    [name] = lists_of_rows
    for member in row.pop(name):
        for inner in _unnested({name: member}, paths, location):
            yield row | inner


def _next_steps(name: str, cell: object, paths: list[str]) -> list[str]:
    """What each path through this column asks for next. `scores.*` goes through every object in `scores`."""
    if not isinstance(cell, dict | list):
        return []
    prefix = f"{plain_name(name)}."
    steps = [path.removeprefix(prefix).partition(".")[0] for path in paths if path.startswith(prefix)]
    if isinstance(cell, dict):
        steps += ["*" for path in paths if path.endswith(".*") and prefix.startswith(path.removesuffix("*"))]
    return steps
