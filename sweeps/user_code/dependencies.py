"""All that a user's component depends on besides its settings: its code, and the files that its settings name."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sweeps.core import UNTRACKED, InputError, Settings, digest
from sweeps.data.files.cache import cached_digest
from sweeps.primitives.hashing import short_digest
from sweeps.primitives.settings import Component, target_of
from sweeps.user_code.code import Code, code_of, is_built_in

_MOST_FILES = 100_000
"""The most files in a folder that a setting names."""


@dataclass(frozen=True)
class PlugIn:
    """One of the user's components, with the present state of what it depends on."""

    cls: type
    code: Code
    paths: dict[str, Path]
    """The file or folder that each setting names."""
    contents: dict[str, str]
    """The digest of each of those."""

    @property
    def name(self) -> str:
        """Its class and its files, by which a folder's runs know it from one edit to the next."""
        return " ".join([target_of(self.cls), *map(_shown, self.paths.values())])

    @property
    def digest(self) -> str:
        return short_digest([self.code.digest, self.contents])

    @property
    def files(self) -> dict[str, str]:
        """The digest of each file, by its path from the working folder."""
        files = self.code.files | {path: self.contents[setting] for setting, path in self.paths.items()}
        return {_shown(path): value[:16] for path, value in files.items()}

    def edited_since_planned(self) -> list[str]:
        """On a worker: the files and modules that differ from the driver's. A node may lack some."""
        paths = {name: path for name, path in self.paths.items() if path.exists()}
        edited = [path.name for name, path in paths.items() if _digest_of(path) != self.contents[name]]
        with suppress(InputError, OSError):
            here = {} if self.cls.__module__ == "__main__" else code_of(self.cls).modules
            edited += [name for name, value in here.items() if value != self.code.modules.get(name, value)]
        return edited


def plug_ins_in(value: object) -> Iterator[PlugIn]:
    """The user's components in some settings, at any depth."""
    if isinstance(value, Component) and not is_built_in(type(value)):
        paths = dict(_named_paths(value, ""))
        yield PlugIn(type(value), code_of(type(value)), paths, {name: _digest_of(path) for name, path in paths.items()})
    for _, member in _members(value):
        yield from plug_ins_in(member)


def _named_paths(value: object, setting: str) -> Iterator[tuple[str, Path]]:
    """The existing files and folders that the user's own settings name. Built-in settings count by other means."""
    if isinstance(value, str | Path) and (path := _existing(value)):
        yield setting, path
    for name, member in _members(value):
        if not isinstance(member, Component) and (not isinstance(value, Settings) or _is_tracked(type(value), name)):
            yield from _named_paths(member, f"{setting}.{name}")


def _is_tracked(cls: type[Settings], setting: str) -> bool:
    built_in = next(base for base in cls.__mro__ if issubclass(base, Settings) and is_built_in(base))
    return setting not in built_in.model_fields and UNTRACKED not in cls.model_fields[setting].metadata


def _members(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Settings | Mapping):
        yield from ((str(name), member) for name, member in dict(value).items())
    elif isinstance(value, list | tuple | set | frozenset):
        members = value if isinstance(value, list | tuple) else sorted(value, key=str)
        yield from ((str(place), member) for place, member in enumerate(members))


def _existing(value: str | Path) -> Path | None:
    """The file or folder that a value names. A folder that holds the project or results, such as `/`, is none."""
    path = Path(os.path.abspath(os.path.expanduser(value))) if "\0" not in str(value) else Path.cwd()  # noqa: PTH100, PTH111
    if os.path.isdir(path):  # noqa: PTH112  (Path's own raises for a long text)
        holds_results = any(path.glob("format.json")) or any(path.glob("*/format.json"))
        return None if Path.cwd().is_relative_to(path) or holds_results else path
    return path if os.path.isfile(path) else None  # noqa: PTH113


def _digest_of(path: Path) -> str:
    if path.is_file():
        return cached_digest(path)
    files = []
    for root, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        folders[:] = [name for name in folders if not Path(root, name, "format.json").exists()]  # results are no input
        files += [Path(root, name) for name in names if not name.startswith(".")]
        if len(files) > _MOST_FILES:
            raise InputError(
                f"a plug-in's setting names {path}, which has more than {_MOST_FILES:,} files, the limit. "
                "Name a smaller folder, or mark the setting as Annotated[str, UNTRACKED]."
            )
    return digest({file.relative_to(path).as_posix(): cached_digest(file) for file in files if file.is_file()})


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
