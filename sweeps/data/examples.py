"""The data set of a fine-tune. A large one stays on disk, and is read a few rows at a time."""

import hashlib
import json
import re
from abc import abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sweeps.data.files.cache import RecordFile
from sweeps.primitives.errors import InputError
from sweeps.primitives.hashing import digest, keyed_fields
from sweeps.primitives.records import Example

T = TypeVar("T")
_FILE = "examples.parquet"
_COLUMNS = ("messages", "response", "group")
_TURN = pa.struct({"role": pa.string(), "content": pa.string(), "more": pa.string()})
_SCHEMA = pa.schema({"messages": pa.list_(_TURN), "response": pa.string(), "group": pa.string(), "more": pa.string()})
"""The stored columns. `more` holds any other fields as JSON, since tools have no fixed shape."""
_GROUP = re.compile(rb'"group":("(?:[^"\\]|\\.)*")')
_ROWS_AT_ONCE = 1000
_MOST_IN_MEMORY = 10_000


class LazyRows(Sequence[T]):
    """A sequence whose members are read when they are asked for."""

    @abstractmethod
    def row(self, place: int) -> T: ...

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        places = range(len(self))[index]
        return self.row(places) if isinstance(places, int) else [self.row(place) for place in places]


@dataclass(frozen=True)
class Examples:
    rows: Sequence[Example]
    is_outline: bool = False
    """Whether the rows only stand for those that a recipe will build."""
    unused_groups: frozenset[str] = frozenset()
    """The groups that a mix gives no rows. A trainer's settings may still name them."""

    @cached_property
    def digest(self) -> str:
        if isinstance(self.rows, _StoredRows) and self.rows.digest:
            return self.rows.digest
        hashed = hashlib.sha256(b"[")  # as `digest` would hash the whole list
        for place, text in enumerate(self._texts()):
            hashed.update(b"," + text if place else text)
        hashed.update(b"]")
        return hashed.hexdigest()

    @property
    def groups(self) -> list[str]:
        """The names of the groups, in an order that their rows alone decide."""
        if isinstance(self.rows, _StoredRows) and self.rows.groups is not None:
            return self.rows.groups
        return list(self._groups)

    @property
    def digest_without_names(self) -> str:
        """A digest that stays the same when groups are renamed or reordered."""
        return digest([group.digest for group in self._groups.values()])

    @cached_property
    def sorted_by_group(self) -> "Examples":
        """The examples with their groups in the order of `groups`."""
        places = np.concatenate([group.places for group in self._groups.values()] or [[]]).astype(np.int64)
        if (np.diff(places) > 0).all():
            return self
        return replace(self, rows=_rows_at(self, places))

    @cached_property
    def _groups(self) -> dict[str, "_Group"]:
        hashes: defaultdict[bytes, Any] = defaultdict(hashlib.sha256)
        places: defaultdict[bytes, array[int]] = defaultdict(lambda: array("q"))
        for place, text in enumerate(self._texts()):
            before, name, after = _GROUP.split(text, maxsplit=1)
            hashes[name].update(before + after)
            places[name].append(place)
        groups = {json.loads(name): _Group(hashed.hexdigest(), places[name]) for name, hashed in hashes.items()}
        return dict(sorted(groups.items(), key=lambda pair: pair[1].digest))

    def _texts(self) -> Iterator[bytes]:
        return self.rows.texts() if isinstance(self.rows, _RecordRows) else map(_keyed_json, self.rows)

    def write(self, folder: Path) -> None:
        schema = _SCHEMA.with_metadata({"digest": self.digest, "groups": json.dumps(self.groups)})
        with pq.ParquetWriter(folder / _FILE, schema) as writer:
            for rows in chunks_of(self.rows, _ROWS_AT_ONCE):
                writer.write_table(pa.Table.from_pylist([_to_columns(row) for row in rows], _SCHEMA))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The examples in a folder, in memory."""
        return cls(list(_StoredRows(folder)))

    @classmethod
    def stream(cls, folder: Path) -> Self:
        """The examples in a folder, left on disk, to be gone through in order."""
        return cls(_StoredRows(folder))

    @classmethod
    def require(cls, data: object, user: str) -> Self:
        """`data`, if it is a set of examples."""
        if not isinstance(data, cls):
            raise InputError(f"{user} needs chat examples, but its data source gives {type(data).__name__}.")
        return data


@dataclass(frozen=True)
class _Group:
    digest: str
    """The digest of its rows, without its name."""
    places: Sequence[int]


def write_renamed(source: Path, groups: Sequence[str], target: Path) -> None:
    """Write the examples in one folder to another, with these names for their `groups`."""
    stored = Examples.stream(source)
    names = dict(zip(stored.groups, groups, strict=True))
    RecordFile.write(target, (to_record(replace(row, group=names[row.group])) for row in stored.rows))
    examples_in(RecordFile(target), np.arange(len(stored.rows))).write(target)


def to_record(example: Example) -> bytes:
    """An example as an entry of a RecordFile: what is hashed of it, a tab, and where it was read."""
    return _keyed_json(example) + b"\t" + json.dumps(example.origin).encode()


def from_record(record: bytes) -> Example:
    keyed, _, origin = record.partition(b"\t")
    fields = json.loads(keyed)
    for name in fields.keys() & {"tools", "chat_template_kwargs"}:
        fields[name] = json.loads(fields[name])
    where = json.loads(origin)
    return Example(**fields, origin=tuple(where) if where else None)


def examples_in(records: RecordFile, numbers: NDArray[np.int64]) -> Examples:
    """The examples that have these numbers in a file of records."""
    rows = _RecordRows(records, numbers)
    return Examples(list(rows) if len(rows) <= _MOST_IN_MEMORY else rows)


def subset(examples: Examples, is_kept: NDArray[np.bool_]) -> Examples:
    if is_kept.all():
        return examples
    return Examples(_rows_at(examples, np.flatnonzero(is_kept)), unused_groups=examples.unused_groups)


def _rows_at(examples: Examples, places: NDArray[np.int64]) -> Sequence[Example]:
    if isinstance(examples.rows, _RecordRows):
        return examples_in(examples.rows.records, examples.rows.numbers[places]).rows
    rows = list(examples.rows)
    return [rows[place] for place in places]


def chunks_of(rows: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(rows)
    while chunk := list(islice(remaining, size)):
        yield chunk


class _RecordRows(LazyRows[Example]):
    def __init__(self, records: RecordFile, numbers: NDArray[np.int64]) -> None:
        self.records = records
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def row(self, place: int) -> Example:
        return from_record(self.records[self.numbers[place]])

    def texts(self) -> Iterator[bytes]:
        return (self.records[number].partition(b"\t")[0] for number in self.numbers)


class _StoredRows(LazyRows[Example]):
    def __init__(self, folder: Path) -> None:
        self._file = pq.ParquetFile(folder / _FILE, pre_buffer=False)
        metadata = self._file.schema_arrow.metadata or {}
        self.digest: str = metadata.get(b"digest", b"").decode()
        self.groups: list[str] | None = json.loads(metadata.get(b"groups", "null"))

    def __len__(self) -> int:
        return int(self._file.metadata.num_rows)

    def __iter__(self) -> Iterator[Example]:
        for batch in self._file.iter_batches(_ROWS_AT_ONCE):
            yield from map(_from_columns, batch.to_pylist())

    def row(self, place: int) -> Example:
        return next(islice(self, place, None))


def _keyed_json(example: Example) -> bytes:
    fields = keyed_fields(example, always=_COLUMNS)
    if example.tools:
        fields["tools"] = json.dumps(example.tools)  # a model sees their keys in the order given
    if example.chat_template_kwargs:
        fields["chat_template_kwargs"] = json.dumps(example.chat_template_kwargs)
    return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()


def _to_columns(example: Example) -> dict[str, Any]:
    def with_more(fields: dict[str, Any], columns: Sequence[str]) -> dict[str, Any]:
        more = {name: value for name, value in fields.items() if name not in columns}
        return {name: fields[name] for name in columns} | {"more": json.dumps(more) if more else None}

    messages = [with_more(dict(message), ("role", "content")) for message in example.messages]
    return with_more(keyed_fields(example, always=_COLUMNS) | {"messages": messages}, _COLUMNS)


def _from_columns(row: dict[str, Any]) -> Example:
    for fields in (row, *row["messages"]):
        if more := fields.pop("more", None):
            fields.update(json.loads(more))
    return Example(**row)
