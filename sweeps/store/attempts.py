"""One computation of a unit: a folder of its own, with the manifest written last.

    units/KIND/NAME-KEY/ATTEMPT/manifest-OUTPUTS-INPUTS.json

The two digests in the manifest's name let a listing alone say what is done. A training run's manifest has a copy
under `manifests/`, so that its scores outlive the deletion of `units/train`.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sweeps.core import UnitError
from sweeps.primitives.hashing import digest_file, short_digest
from sweeps.store.folder import Folder, LinkError, unique_name
from sweeps.store.records import Unit

REJECTED, DAMAGED, FREED = "rejected.txt", "damaged.txt", "freed.txt"
"""The marks of an attempt that is never used again, that is to be replaced, and whose checkpoints were deleted."""
UNITS, MANIFESTS = "units", "manifests"
_MANIFEST_PATH = re.compile(
    r"(?P<path>units/\w+/[^/]*-(?P<key>[0-9a-f]{16})/[^/]+)/manifest-(?P<outputs>\w{16})-(?P<inputs>\w{16})\.json"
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
    """The versions of libraries, the device, and what a server called its model. Empty from release 0.1.0."""
    copied: int = 0
    """The number of its items that it took from other attempts."""
    edited: list[str] = field(default_factory=list)
    """The plug-ins' files that changed between the plan and its end. It may have been made from either state."""
    unparsed: int = 0
    """The number of replies in which the suite found no answer."""
    minds_cut_offs: bool = False
    """False from the releases that scored a cut-off reply as if it were whole."""


_MANIFEST = TypeAdapter(Manifest)


@dataclass(frozen=True)
class Attempt:
    """A finished attempt, as a listing shows it."""

    path: str
    key: str
    outputs: str
    inputs: str

    @staticmethod
    def at(manifest_path: str) -> "Attempt | None":
        match = _MANIFEST_PATH.fullmatch(manifest_path)
        return Attempt(**match.groupdict()) if match else None

    @property
    def name(self) -> str:
        """The name of its folder, which sorts by time."""
        return self.path.rpartition("/")[2]

    @property
    def manifest_name(self) -> str:
        return f"manifest-{self.outputs}-{self.inputs}.json"

    @property
    def is_training(self) -> bool:
        return self.path.startswith(f"{UNITS}/train/")

    @property
    def copy_path(self) -> str:
        """The folder that holds a training run's second manifest."""
        return MANIFESTS + self.path.removeprefix(UNITS)

    def manifest(self, folder: Folder) -> Manifest:
        try:
            try:
                content = folder.read(f"{self.path}/{self.manifest_name}")
            except FileNotFoundError:
                content = folder.read(f"{self.copy_path}/{self.manifest_name}")
            manifest = _MANIFEST.validate_json(content)
        except (*_UNREADABLE, ValidationError):
            raise self.damaged(self.manifest_name) from None
        if any({"..", ""}.intersection(name.split("/")) for name in manifest.files):
            raise self.damaged(self.manifest_name)
        if short_digest(manifest.files) != self.outputs:
            raise self.damaged(self.manifest_name)
        return manifest

    def read(self, folder: Folder, manifest: Manifest, name: str) -> bytes:
        """One output, verified."""
        try:
            content = folder.read(f"{self.path}/{name}")
        except _UNREADABLE:
            raise self.damaged(name) from None
        if hashlib.sha256(content).hexdigest() != manifest.files.get(name):
            raise self.damaged(name)
        return content

    def verify(self, folder: Folder, manifest: Manifest, name: str) -> None:
        """Raise DamagedError unless an output matches its checksum."""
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
    return f"units/{unit.kind}/{readable}-{unit.key}"


def inputs_digest(unit: Unit, inputs: Mapping[str, Attempt]) -> str:
    """What an attempt is made from, beyond its key: its inputs' outputs, and the user's code and files."""
    return _digest_of_inputs(unit, {role: attempt.outputs for role, attempt in inputs.items()})


def commit(folder: Folder, unit: Unit, outputs: Path, manifest: Manifest) -> Attempt:
    """Copy finished outputs into a new attempt."""
    path = f"{unit_path(unit)}/{unique_name()}"
    attempt = Attempt(path, unit.key, short_digest(manifest.files), _digest_of_inputs(unit, manifest.inputs))
    for name in manifest.files:
        folder.upload(outputs / name, f"{path}/{name}")
    _write_with_copy(folder, attempt, attempt.manifest_name, _MANIFEST.dump_json(manifest, indent=2))
    return attempt


def fetch(folder: Folder, attempt: Attempt, scratch: Path) -> Path:
    """The attempt's outputs in a local folder, verified. Do not write to it."""
    files: Mapping[str, str] = attempt.manifest(folder).files
    local = folder.local_copy(attempt.path, scratch).resolve()
    for name, checksum in files.items():
        file = local / name
        if file.resolve() != file or not file.is_file() or digest_file(file) != checksum:
            raise attempt.damaged(name)
    return local


def reject(folder: Folder, attempt: Attempt, reason: str) -> None:
    """Keep the attempt's files, but never use them again."""
    _write_with_copy(folder, attempt, REJECTED, reason + "\n")


def _digest_of_inputs(unit: Unit, outputs: Mapping[str, str]) -> str:
    return short_digest([outputs, unit.code] if unit.code else outputs)


def _write_with_copy(folder: Folder, attempt: Attempt, name: str, content: str | bytes) -> None:
    folder.write(f"{attempt.path}/{name}", content)
    if attempt.is_training:
        folder.write(f"{attempt.copy_path}/{name}", content)
