"""What a run keeps of the project that it was started in, so that it can be repeated without that.

    runs/NNNNN-TIME/project.json
    kept/SHA256

A file is stored once for each content, whichever runs and paths have it.
"""

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from pydantic import TypeAdapter

from sweeps.core import InputError
from sweeps.store.folder import Folder, LinkError
from sweeps.store.run_record import checked, with_checksum

FILE = "project.json"
KEPT = "kept"
OUTSIDE = "outside"
"""The folder of a restored project for the files that lay outside the original one."""
_DAMAGED = ".damaged"
_SHA256 = re.compile("[0-9a-f]{64}")

Role = Literal["code", "data", "training data", "model"]
Absence = Literal["pinned", "secret", "left out"]


@dataclass(frozen=True)
class ProjectFile:
    role: Role
    sha256: str
    """Empty for a file that may hold a secret."""
    origin: str = ""
    """Where the run found it. A bundle does not say."""
    settings: list[str] = field(default_factory=list)
    """The config keys that name it."""
    absence: Absence | None = None
    """Why the folder does not keep it."""


@dataclass(frozen=True)
class Project:
    root: str
    """The run's working folder."""
    arguments: list[str]
    """The overrides that repeat the run, but for `out`."""
    configs: dict[str, str]
    """The text of each YAML file that was composed, by its path below `conf/`."""
    files: dict[str, ProjectFile]
    """By its place: a path within the project."""
    moved: dict[str, str] = field(default_factory=dict)
    """For each path in the settings that does not lead from the project's folder: the place that stands for it."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """The environment variables that the config reads, but for secrets. None for one that was not set."""
    lacking: list[str] = field(default_factory=list)
    """A sentence for each thing that could be neither kept nor pinned."""

    @staticmethod
    def from_json(content: bytes) -> "Project":
        """Raises ValueError if it is damaged, or has a path that would lead out of the project."""
        project = _PROJECT.validate_json(checked(content))
        places = [*project.configs, *project.files, *project.moved.values()]
        digests = [file.sha256 for file in project.files.values() if file.absence != "secret"]
        has_plain_names = all(re.fullmatch(r"\w+", name) for name in project.variables)
        if not (all(map(is_place, places)) and all(map(_SHA256.fullmatch, digests)) and has_plain_names):
            raise ValueError
        return project

    def to_json(self) -> bytes:
        return with_checksum(_PROJECT.dump_json(self, exclude_defaults=True))

    @property
    def kept(self) -> set[str]:
        """The SHA-256 of each file that the folder should hold."""
        return {file.sha256 for file in self.files.values() if not file.absence}


_PROJECT = TypeAdapter(Project)


def is_place(path: str) -> bool:
    """Whether a path stays within the folder that it starts from, and can be shown as it is."""
    return path.isprintable() and {"", ".", ".."}.isdisjoint(path.split("/"))


class KeptFiles:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.sizes = {path.partition("/")[2]: info.size for path, info in folder.loose_files_below(KEPT).items()}
        """The bytes of each file under `kept/`, by its name."""

    def has(self, sha256: str) -> bool:
        return sha256 in self.sizes and sha256 + _DAMAGED not in self.sizes

    def add(self, content: bytes) -> str:
        """Store a file, and return its SHA-256."""
        sha256 = hashlib.sha256(content).hexdigest()
        if not self.has(sha256):
            self._folder.write(f"{KEPT}/{sha256}", content)
            self.sizes[sha256] = len(content)
        if self.sizes.pop(sha256 + _DAMAGED, None) is not None:
            self._folder.delete_file(f"{KEPT}/{sha256}{_DAMAGED}")
        return sha256

    def read(self, sha256: str, place: str) -> bytes:
        """The content, verified. `place` is for the error."""
        with suppress(FileNotFoundError, IsADirectoryError, LinkError):
            content = self._folder.read(f"{KEPT}/{sha256}")
            if hashlib.sha256(content).hexdigest() == sha256:
                return content
        raise InputError(
            f"{self._folder.location}/{KEPT}/{sha256}, the kept copy of {place}, is missing or does not match its "
            "checksum."
        )

    def verify(self, project: Project) -> Iterable[str]:
        """A sentence for each of a project's files that is damaged. It is marked, so that the next run replaces it."""
        places = {file.sha256: place for place, file in project.files.items() if not file.absence}
        for sha256, place in places.items():
            try:
                self.read(sha256, place)
            except InputError as error:
                with suppress(OSError, LinkError):  # whoever may only read the folder is still told
                    self._folder.write(f"{KEPT}/{sha256}{_DAMAGED}", "")
                yield str(error)
