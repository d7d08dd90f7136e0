"""Digests for keys and checksums, and the random streams derived from them."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any


def digest(value: object) -> str:
    """The SHA-256 of a JSON-like value. The order of a mapping's keys does not matter."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def keyed_fields(record: Any, always: Collection[str] = ()) -> dict[str, Any]:
    """A dataclass as it is hashed: the fields in `always`, and the others only when set.

    So a field can be added to a record, with an empty default, and stored units keep their keys.
    """
    values = {field.name: getattr(record, field.name) for field in fields(record) if field.compare}
    return {name: value for name, value in values.items() if value or name in always}


def short_digest(value: object) -> str:
    """The first 64 bits of `digest`, for names."""
    return digest(value)[:16]


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_seed(*parts: str | int) -> int:
    """A 63-bit seed for the stream that `parts` name. Streams with different names are independent."""
    return int(short_digest(parts), 16) >> 1
