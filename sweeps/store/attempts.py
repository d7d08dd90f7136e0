"""One computation of a unit: a folder of its own, with the manifest written last.

    units/KIND/NAME-KEY/ATTEMPT/manifest-OUTPUTS-INPUTS.json

The two digests in the manifest's name let a listing alone say what is done. A training run's manifest has a copy
under `manifests/`, so that its scores outlive the deletion of `units/train`.
"""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter, ValidationError

from sweeps.core import UnitError
from sweeps.primitives.hashing import digest_file, short_digest
from sweeps.store.folder import Folder, LinkError, unique_name
from sweeps.store.layout import MANIFESTS, PACKED_KINDS, REJECTED, UNITS
from sweeps.store.run_record import Unit

Reads = dict[str, dict[str, str]]
"""For each of the user's components in a unit: the state of each file that it read. See `user_code/inputs.py`."""

_MANIFEST_PATH = re.compile(
    r"(?P<path>units/\w+/[^/]*-(?P<key>[0-9a-f]{16})/[^/]+)/"
    r"(?P<manifest_name>manifest-(?P<outputs>\w{16})-(?P<inputs>\w{16})\.json)"
)
_UNREADABLE = (FileNotFoundError, IsADirectoryError, NotADirectoryError, LinkError)


class DamagedError(UnitError):
    """A stored file is missing, or is not what its manifest says."""


@dataclass(frozen=True)
class Manifest:
    kind: str
    key: str
    name: str
    settings: dict[str, Any]
    inputs: dict[str, str]
    """The digest of the outputs of each input that was used, by role."""
    files: dict[str, str]
    """The SHA-256 of each output."""
    notes: list[str]
    worker: str
    """`HOST:PID`."""
    started_at: float
    finished_at: float
    usage: dict[str, float] = field(default_factory=dict)
    """The `prompt_tokens` and `new_tokens` that it asked of an engine, and their `cost` if they have a price."""
    missing: dict[str, int] = field(default_factory=dict)
    """The number of missing replies, verdicts or scores, by reason."""
    gpus: str = ""
    """The GPUs of its node that the worker held."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The bytes of each output."""
    made_with: dict[str, list[str]] = field(default_factory=dict)
    """The versions of libraries, the device, and what a server called its model."""
    copied: int = 0
    """The number of its items that it took from other attempts."""
    unparsed: int = 0
    """The number of replies in which the suite found no answer."""
    reads: Reads = field(default_factory=dict)


_MANIFEST = TypeAdapter(Manifest)


@dataclass(frozen=True)
class Attempt:
    """A finished attempt, as a listing shows it."""

    path: str
    key: str
    outputs: str
    inputs: str
    manifest_name: str
    carried_reads: Reads | None = field(default=None, compare=False)
    """For an attempt that was carried over from an earlier format: the `reads` that its manifest lacks."""
    flaw: str = field(default="", compare=False)
    """For such an attempt: why its scores do not count. Its verdicts can still be copied."""

    @staticmethod
    def at(manifest_path: str) -> "Attempt | None":
        match = _MANIFEST_PATH.fullmatch(manifest_path)
        if match is None:
            return None
        return Attempt(match["path"], match["key"], match["outputs"], match["inputs"], match["manifest_name"])

    @property
    def name(self) -> str:
        """The name of its folder, which sorts by time."""
        return self.path.rpartition("/")[2]

    @property
    def kind(self) -> str:
        return self.path.split("/")[1]

    @property
    def is_training(self) -> bool:
        return self.kind == "train"

    @property
    def copy_path(self) -> str:
        """The folder that holds a training run's second manifest."""
        return MANIFESTS + self.path.removeprefix(UNITS)

    def manifest_json(self, folder: Folder) -> bytes:
        for place in (self.path, self.copy_path):
            with suppress(*_UNREADABLE):
                return folder.read(f"{place}/{self.manifest_name}")
        raise self.damaged(self.manifest_name)

    def manifest(self, folder: Folder) -> Manifest:
        try:
            manifest = _MANIFEST.validate_json(self.manifest_json(folder))
        except ValidationError:
            raise self.damaged(self.manifest_name) from None
        leads_outside = any({"..", ""}.intersection(name.split("/")) for name in manifest.files)
        if leads_outside or short_digest(manifest.files) != self.outputs:
            raise self.damaged(self.manifest_name)
        return replace(manifest, reads=self.carried_reads) if self.carried_reads else manifest

    def read(self, folder: Folder, manifest: Manifest, name: str) -> bytes:
        """One output, verified."""
        try:
            content = folder.read(f"{self.path}/{name}")
        except _UNREADABLE:
            raise self.damaged(name) from None
        if hashlib.sha256(content).hexdigest() != manifest.files.get(name):
            raise self.damaged(name)
        return content

    def table(self, folder: Folder, manifest: Manifest, name: str) -> pa.Table:
        """One Parquet output, verified."""
        content = self.read(folder, manifest, name)
        return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)

    def verify(self, folder: Folder, manifest: Manifest, name: str) -> None:
        """Raise DamagedError unless an output matches its checksum."""
        if self.kind in PACKED_KINDS:
            self.read(folder, manifest, name)
            return
        try:
            if folder.digest(f"{self.path}/{name}") != manifest.files[name]:
                raise self.damaged(name)
        except _UNREADABLE:
            raise self.damaged(name) from None

    def damaged(self, name: str) -> DamagedError:
        return DamagedError(f"{self.path}/{name} is missing or does not match its checksum.")


def digest_outputs(outputs: Path) -> dict[str, str]:
    files = sorted(path for path in outputs.rglob("*") if path.is_file())
    return {path.relative_to(outputs).as_posix(): digest_file(path) for path in files}


def unit_path(unit: Unit) -> str:
    readable = re.sub(r"[^A-Za-z0-9=,.-]+", "_", unit.name).strip("_.-")[:80]
    return f"{UNITS}/{unit.kind}/{readable}-{unit.key}"


def inputs_digest(unit: Unit, inputs: Mapping[str, Attempt]) -> str:
    """What an attempt is made from, beyond its key: its inputs' outputs, and the user's code."""
    return digest_of_inputs({role: attempt.outputs for role, attempt in inputs.items()}, unit.code)


def digest_of_inputs(outputs: Mapping[str, str], code: str) -> str:
    return short_digest([outputs, code] if code else outputs)


def commit(folder: Folder, unit: Unit, outputs: Path, manifest: Manifest) -> Attempt:
    """Copy finished outputs into a new attempt."""
    attempt = new_attempt(unit, manifest)
    for name in manifest.files:
        folder.upload(outputs / name, f"{attempt.path}/{name}")
    commit_manifest(folder, attempt, manifest)
    return attempt


def new_attempt(unit: Unit, manifest: Manifest) -> Attempt:
    path = f"{unit_path(unit)}/{unique_name()}"
    made = short_digest(manifest.files)
    made_from = digest_of_inputs(manifest.inputs, unit.code)
    return Attempt(path, unit.key, made, made_from, f"manifest-{made}-{made_from}.json")


def commit_manifest(folder: Folder, attempt: Attempt, manifest: Manifest) -> None:
    """Call it once the outputs are there, since it says that the attempt is finished."""
    _write_with_copy(folder, attempt, attempt.manifest_name, _MANIFEST.dump_json(manifest, indent=2))


def fetch(folder: Folder, attempt: Attempt, scratch: Path) -> Path:
    """The attempt's outputs in a local folder, verified. Do not write to it."""
    manifest = attempt.manifest(folder)
    if attempt.kind in PACKED_KINDS:  # always a copy, since it may be packed while it is in use
        for name in manifest.files:
            file = scratch / attempt.path / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(attempt.read(folder, manifest, name))
        return scratch / attempt.path
    local = folder.local_copy(attempt.path, scratch).resolve()
    for name, checksum in manifest.files.items():
        file = local / name
        if file.resolve() != file or not file.is_file() or digest_file(file) != checksum:
            raise attempt.damaged(name)
    return local


def reject(folder: Folder, attempt: Attempt, reason: str) -> None:
    """Keep the attempt's files, but never use them again."""
    _write_with_copy(folder, attempt, REJECTED, reason + "\n")


def _write_with_copy(folder: Folder, attempt: Attempt, name: str, content: str | bytes) -> None:
    folder.write(f"{attempt.path}/{name}", content)
    if attempt.is_training:
        folder.write(f"{attempt.copy_path}/{name}", content)
