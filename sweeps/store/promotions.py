"""A promotion record: what passed a sweep's gates, and all that is needed to run them on another checkpoint."""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sweeps.core import InputError
from sweeps.data.files.locations import read_bytes
from sweeps.store.folder import check_format
from sweeps.store.run_record import Step
from sweeps.store.runs import Items

FILE = "promotion.json"


@dataclass(frozen=True)
class Promoted:
    candidate: str
    seed: int | None
    step: Step | None
    sha256: str
    """The digest of `files` as compact JSON with sorted keys. For a model used as it is, its revision."""
    files: dict[str, str]
    """The SHA-256 of each file of the checkpoint itself."""
    config: dict[str, Any]


@dataclass(frozen=True)
class Promotion:
    format: int
    experiment: str
    promoted: list[Promoted]
    results: list[dict[str, Any]]
    """The result of every checkpoint at every gate."""
    gates: dict[str, dict[str, Any]]
    contexts: dict[str, Any] | None
    evaluation: dict[str, Any]
    """The settings of the first checkpoint that passed, or else of the first."""
    environment: dict[str, Any]
    items: Items

    def to_json(self) -> bytes:
        return _PROMOTION.dump_json(self, indent=2, exclude_defaults=True) + b"\n"

    @classmethod
    def read(cls, location: str) -> "Promotion":
        try:
            record = _PROMOTION.validate_json(read_bytes(location))
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "its JSON"
            raise InputError(f"{location} is not a promotion record ({where}: {problem['msg']}).") from None
        check_format(record.format, location)
        return record


_PROMOTION = TypeAdapter(Promotion)
