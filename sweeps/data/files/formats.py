"""The file formats of a table, each parsed into numbered rows, a few at a time."""

import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

from sweeps.data.files import delimited, json_rows, sheets, size_limits
from sweeps.data.files.delimited import PlainRows
from sweeps.data.files.locations import PIN, read_bytes
from sweeps.data.files.nested import unnested
from sweeps.data.files.sheets import Record
from sweeps.data.files.text_files import pieces_of, whole_lines
from sweeps.primitives.errors import InputError
from sweeps.primitives.text import first_line

DELIMITED = (".csv", ".tsv")
JSON = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (*JSON, *DELIMITED, ".parquet", ".arrow", ".xlsx")
ENDINGS = ".jsonl, .json, .csv, .tsv, .xlsx, .parquet or .arrow, and then perhaps .gz, .zst, .bz2, .xz or .zip"
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
_PIECE_BYTES = 1 << 20
_ROWS_AT_ONCE = 1000


def suffix_of(location: str) -> str:
    return _path_of(location).suffix.lower()


def compression_of(location: str) -> str | None:
    """A file's compression, by fsspec's name for it."""
    return _COMPRESSIONS.get(suffix_of(location))


def format_of(location: str) -> str:
    """The ending that gives a file's format: `.csv` for `scores.csv.gz`."""
    return _decompressed_path(location).suffix.lower()


def stem_of(location: str) -> str:
    """A file's name without its endings: `scores` for `scores.csv.gz`."""
    return _decompressed_path(location).stem


def is_table(location: str) -> bool:
    return format_of(location) in _SUFFIXES


def parse(content: bytes, location: str, wanted: Collection[str]) -> list[Record]:
    return list(records(io.BytesIO(content), location, wanted))


def records(file: BinaryIO, location: str, wanted: Collection[str]) -> Iterator[Record]:
    """The rows of a decompressed file.

    `wanted` holds the columns by which a spreadsheet's header is found. A dotted one reaches into nested data.
    """
    rows = _rows_as_written(file, location, wanted)
    paths = [name for name in wanted if "." in name]
    return unnested(rows, paths, location) if paths else rows


def delimited_rows(file: BinaryIO, location: str, wanted: Collection[str]) -> Iterator[Record | PlainRows]:
    blocks = whole_lines(pieces_of(file, location), location)
    return delimited.read_rows(blocks, location, wanted, tabs_first=format_of(location) == ".tsv")


def row_counts(file: BinaryIO, location: str, wanted: Collection[str]) -> Iterator[int]:
    """Numbers that add up to the rows of a decompressed file, far sooner than `records` would give them."""
    suffix = format_of(location)
    if suffix in JSON:
        yield from json_rows.row_counts(pieces_of(file, location), location)
    elif suffix in DELIMITED:
        for rows in delimited_rows(file, location, wanted):
            yield rows.columns.num_rows if isinstance(rows, PlainRows) else 1
    elif suffix in (".parquet", ".arrow"):
        with _arrow_errors(location):
            yield from (batch.num_rows for batch in _arrow_batches(file, location))


def read_text(location: str) -> str:
    """A config, a rubric or a template."""
    return "".join(pieces_of(io.BytesIO(read_bytes(location, size_limits.MOST_TEXT_BYTES)), location))


def read_parquet(file: BinaryIO, location: str) -> pa.Table:
    with _arrow_errors(location):
        return _parquet_file(file, location).read()


def read_whole(file: BinaryIO, location: str, most_bytes: int = size_limits.MOST_LOADED_BYTES) -> bytes:
    content = io.BytesIO()
    while piece := file.read(_PIECE_BYTES):
        if content.tell() + content.write(piece) > most_bytes:
            raise size_limits.too_large(location, most_bytes)
    return content.getvalue()


def _path_of(location: str) -> PurePosixPath:
    is_url = location.startswith(("http://", "https://"))
    return PurePosixPath(urlsplit(location).path if is_url else location.partition(PIN)[0])


def _decompressed_path(location: str) -> PurePosixPath:
    path = _path_of(location)
    return path.with_suffix("") if compression_of(location) else path


def _rows_as_written(file: BinaryIO, location: str, wanted: Collection[str]) -> Iterator[Record]:
    suffix = format_of(location)
    if suffix in (".parquet", ".arrow"):
        yield from enumerate(_arrow_rows(file, location), 1)
    elif suffix in JSON:
        yield from json_rows.read_rows(pieces_of(file, location), location)
    elif suffix in DELIMITED:
        for rows in delimited_rows(file, location, wanted):
            yield from rows.records() if isinstance(rows, PlainRows) else [rows]
    elif suffix == ".xlsx":
        yield from sheets.workbook_records(
            read_whole(file, location, size_limits.MOST_WORKBOOK_BYTES), location, wanted
        )
    else:
        raise InputError(f"{location}: the name must end in {ENDINGS}.")


@contextmanager
def _arrow_errors(location: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        kind = format_of(location)[1:].capitalize()
        raise InputError(f"{location} is not a readable {kind} file: {first_line(error)}") from error


def _parquet_file(file: BinaryIO, location: str) -> pq.ParquetFile:
    source = pa.BufferReader(read_whole(file, location)) if compression_of(location) else file
    parquet = pq.ParquetFile(source, pre_buffer=False, buffer_size=_PIECE_BYTES)
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        if group.total_byte_size > max(group.num_rows, 1) * size_limits.MOST_ROW_CHARS:
            raise size_limits.too_long(location)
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
    if isinstance(value, list):
        if pa.types.is_map(kind):
            return {key: _as_written(member, kind.item_type) for key, member in value}
        return [_as_written(member, kind.value_type) for member in value] if pa.types.is_nested(kind) else value
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return size_limits.load_json(value)
    return value
