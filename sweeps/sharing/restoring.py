"""Putting a kept project back on disk, beside the results of its repeat, and working within it."""

import contextlib
import glob
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from sweeps.config.cluster import Callbacks
from sweeps.config.overrides import Change, parse_override, spelled
from sweeps.config.sources import AS_RECORDED, Surroundings
from sweeps.core import InputError, counted
from sweeps.data.files.cache import cached_digest
from sweeps.data.files.locations import home, is_local
from sweeps.primitives.hashing import short_digest
from sweeps.store import Folder, Run
from sweeps.store.carried_over import CarriedOver, carried_over
from sweeps.store.project import OUTSIDE, KeptFiles, Project, ProjectFile
from sweeps.user_code import watching
from sweeps.user_code.code import loaded_file

PROJECT = "project"
_REPEATS = "repeats.txt"
"""The file that says which sweep a folder repeats."""
_PATH_KEYS = ("path", "file", "name", "adapter", "start_from", "dictionary", "task")
_WHY_NOT_KEPT = {
    "pinned": "is pinned by its hash and not kept",
    "secret": "was not kept, since it may hold a secret",
    "left out": "was left out of this bundle",
}


def check_destination(run: Run, project: Project | None, out: Folder) -> None:
    """Raise InputError unless `out` is empty, or an earlier start of the same repeat."""
    if not out.holds_results():
        return
    with contextlib.suppress(FileNotFoundError):
        if out.absolute != run.folder.absolute and out.read(_REPEATS).decode() == _identity(run, project):
            return
    raise InputError(f"{out.location} holds other results, which a repeat must not reuse. Name a new folder as out.")


def find_pinned(project: Project, overrides: Sequence[str]) -> dict[str, Path]:
    """Where this machine has each file that is not kept, by its place. Raises InputError if one is gone or changed.

    It is looked for where it was, and from the working folder. It is not needed if overrides replace its settings.
    """
    changed = [change.path for text in overrides for change in parse_override(text)]
    found = {}
    problems: dict[str, list[str]] = {}
    for place, file in project.files.items():
        if not file.absence:
            continue
        paths = [Path(location) for location in (_supplied_as(place), file.origin) if os.path.isfile(location)]  # noqa: PTH113
        matching = (path for path in paths if not file.sha256 or cached_digest(path) == file.sha256)
        if path := next(matching, None):
            found[place] = path.resolve()
        elif not (file.settings and all(_is_replaced(setting, changed) for setting in file.settings)):
            problems.setdefault(" ".join(file.settings) or place, []).append(_problem(place, file, paths))
    if problems:
        raise InputError(" Also, ".join(_first_of(sentences) for sentences in problems.values()))
    return found


def without_trackers(arguments: Sequence[str]) -> list[str]:
    """A run's overrides, changed so that nothing is sent to its author's trackers."""
    others = [text for text in arguments if not text.lstrip("+~").startswith(("callbacks.", "callbacks="))]
    return [*others, *(f"callbacks.{name}=null" for name in Callbacks.model_fields)]


def from_working_folder(overrides: Sequence[str]) -> list[str]:
    """The overrides with their relative paths made absolute, since the sweep will run in another folder."""
    anchored = []
    for text in overrides:
        axis = parse_override(text)
        values = [_anchored(change, change.value) for change in axis]
        if values == [change.value for change in axis]:
            anchored.append(text)
        else:
            anchored.append(f"{text.partition('=')[0]}={','.join(map(spelled, values))}")
    return anchored


@contextlib.contextmanager
def begun(run: Run, project: Project | None, out: Folder) -> Iterator[None]:
    """Give the new folder the random streams and the searched points of the original.

    It is deleted again if the block refuses its input before a run has begun there.
    """
    is_new = not out.holds_results()
    try:
        if is_new:
            out.create()
            out.write(_REPEATS, _identity(run, project))
            if streams := carried_over(run.folder).streams:
                CarriedOver(streams=streams).save(out)
            for path in run.folder.loose_files_below("searches"):
                out.write(path, run.folder.read(path))
        yield
    except InputError:
        if is_new and not out.names("runs"):
            for name in out.names(""):
                if not name.startswith("."):
                    out.delete(name)
            out.delete_if_empty()
        raise


def restore(project: Project, source: Folder, pinned: Mapping[str, Path], out: Folder) -> Path:
    """Write the project, and return its folder. A file that is not kept becomes a link to this machine's."""
    if is_local(out.location):
        folder = Folder(str(out.local_copy(PROJECT, Path())))
    else:
        folder = Folder(str(home() / "projects" / short_digest([out.absolute, project.to_json().decode()])))
    kept = KeptFiles(source)
    moved = {text: place for text, place in project.moved.items() if not _is_in_place(text, place, project)}
    try:
        for name, text in project.configs.items():
            _write_if_changed(folder, f"conf/{name}", text.encode())
        for place, file in project.files.items():
            if not file.absence:
                _write_if_changed(folder, place, kept.read(file.sha256, place))
        _write_if_changed(folder, AS_RECORDED, Surroundings(moved, project.variables).to_json())
        for place, target in pinned.items():
            _link(folder, place, target)
    except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"the project of {source.location} has a file and a folder of one name ({error}).") from None
    return Path(folder.absolute)


@contextlib.contextmanager
def working_in(folder: Path, places: Collection[str]) -> Iterator[None]:
    """The block runs in a restored project, with its modules in place of any of the same names."""
    names = {_module_name(place) for place in places if place.endswith(".py")}
    set_aside = _unload(names)
    import_path = list(sys.path)
    sys.path[:] = [entry for entry in sys.path if entry != str(folder)]
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        sys.path[:] = import_path
        _unload(names)
        sys.modules.update(set_aside)


def _identity(run: Run, project: Project | None) -> str:
    """Equal for two runs of one sweep."""
    if project is None:
        return short_digest(run.record.arguments)
    digests = {place: file.sha256 for place, file in project.files.items()}
    return short_digest([project.arguments, project.configs, digests])


def _supplied_as(place: str) -> str:
    """The path from the working folder at which a file that is not kept is looked for."""
    return place.split("/", 2)[-1] if place.startswith(f"{OUTSIDE}/") else place


def _is_replaced(setting: str, changed: Sequence[str]) -> bool:
    return any(f"{setting}.".startswith(f"{path}.") for path in changed)


def _problem(place: str, file: ProjectFile, present: Sequence[Path]) -> str:
    assert file.absence
    name = _supplied_as(place)
    owner = f" of {file.settings[0]}" if file.settings else ""
    if present:
        cause = f"{present[0]} has changed: its SHA-256 is {cached_digest(present[0])}, and was {file.sha256}"
    else:
        cause = f"{file.origin} is gone" if file.origin else "it is not here"
    override = f", or say where it is with {file.settings[0]}=PATH" if file.settings else ""
    fix = f"Put the original, or a link to it, at {name} in the working folder{override}."
    return f"the {file.role} file {name}{owner} {_WHY_NOT_KEPT[file.absence]}, and {cause}. {fix}"


def _first_of(problems: Sequence[str]) -> str:
    others = f" The same goes for {counted(len(problems) - 1, 'more file')} of it." if len(problems) > 1 else ""
    return problems[0] + others


def _anchored(change: Change, value: object) -> object:
    if isinstance(value, list):
        return [_anchored(change, member) for member in value]
    if not isinstance(value, str) or not value or value.startswith(("/", "~")):
        return value
    may_be_path = change.path.endswith(_PATH_KEYS) or "/" in value or "." in value.strip(".")
    location = value.partition("@")[0]
    exists = os.path.lexists(location) or (glob.has_magic(location) and glob.glob(location))  # noqa: PTH207
    return f"{Path.cwd()}/{value}" if may_be_path and exists else value


def _is_in_place(text: str, place: str, project: Project) -> bool:
    """Whether an absolute path still names the same file or model. It then stays, since it may be in a unit's key."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    if not path.is_absolute():
        return False
    files = {path: project.files[place]} if place in project.files else {}
    for name, file in project.files.items():
        if name.rpartition("/")[0] == place and file.role == "model":
            files[path / name.rpartition("/")[2]] = file
    return bool(files) and all(os.path.isfile(at) and cached_digest(at) == file.sha256 for at, file in files.items())  # noqa: PTH113


def _write_if_changed(folder: Folder, path: str, content: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        if folder.read(path) == content:
            return
    folder.write(path, content)


def _link(folder: Folder, place: str, target: Path) -> None:
    parent, _, name = place.rpartition("/")
    link = folder.local_copy(parent, Path()) / name  # which refuses a path through another link
    link.parent.mkdir(parents=True, exist_ok=True)
    if link.resolve() != target:
        link.unlink(missing_ok=True)
        link.symlink_to(target)


def _module_name(place: str) -> str:
    return place.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _unload(names: Collection[str]) -> dict[str, ModuleType]:
    """Take the user's modules of these names out of the process, and return them."""
    loaded = [name for name in names if (file := loaded_file(name)) and watching.is_users_file(file)]
    modules = {name: sys.modules.pop(name) for name in loaded}
    for name in names:
        package, _, own_name = name.rpartition(".")
        if name in modules and package in sys.modules:
            vars(sys.modules[package]).pop(own_name, None)
    return modules
