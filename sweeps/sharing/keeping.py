"""Keeping a run's config, code and data in its results folder, and pinning by hash what is too large to keep."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sweeps.config import Candidate, Setup, Sweep
from sweeps.config.sources import Sources
from sweeps.core import InputError, first_line
from sweeps.data.files.cache import cached_digest
from sweeps.primitives.hashing import short_digest
from sweeps.primitives.secrets import holds_secret, is_secret_file_name, redacted
from sweeps.primitives.settings import target_of
from sweeps.results import Results
from sweeps.sharing.named_files import Mention, mentions_in
from sweeps.store import DamagedRunError, Run
from sweeps.store.project import FILE, OUTSIDE, KeptFiles, Project, ProjectFile, Role, is_place
from sweeps.user_code import watching
from sweeps.user_code.code import code_of
from sweeps.user_code.inputs import WRITTEN
from sweeps.user_code.kept_edits import KEPT_EDITS
from sweeps.user_code.plug_ins import users_components_in

MOST_KEPT_BYTES = 100 << 20
"""What one setting names is kept up to this size, and up to `MOST_KEPT_FILES`. More is pinned."""
MOST_KEPT_FILES = 1000
_OF_ONE_RUN = ("out=", "retry_missing=", "retrain=", "callbacks.", "callbacks=")


class ProjectKeeper:
    """Collects the files of one run. Each is kept as it was when it was first seen."""

    def __init__(self, sweep: Sweep, sources: Sources, run: Run) -> None:
        self._run = run
        self._kept = KeptFiles(run.folder)
        self._roots = [Path.cwd()]
        """The folders from which a file can be found by a relative path: the project's, and those of modules."""
        self._written = b""
        self._project = Project(
            root=str(Path.cwd()),
            arguments=[text for text in sweep.arguments if not text.lstrip("+").startswith(_OF_ONE_RUN)],
            configs={name: text for name, text in sources.stored_texts.items() if is_place(name)},
            files={},
            moved=dict(sources.surroundings.moved),
            variables=sources.stored_variables,
        )
        for cls in dict.fromkeys(map(type, users_components_in(sources.setups))):
            self._add_class(cls)
        for mention in dict.fromkeys(mentions_in(_setups_of(sweep.candidates))):
            try:
                self._add_mention(mention)
            except (OSError, InputError) as error:  # the run itself may well do without the file
                self._project.lacking.append(f"what {mention.setting} names is not kept: {first_line(error)}")
        self._add_files(filter(Path.is_file, [Path(KEPT_EDITS).absolute()]), "data")

    @staticmethod
    def is_complete(run: Run) -> bool:
        """Whether a run keeps its project, and none of that is known to be lost."""
        try:
            project = run.project
        except DamagedRunError:
            return False
        return project is not None and all(map(KeptFiles(run.folder).has, project.kept))

    def add_reads(self, results: Results) -> None:
        """Add what the user's components were seen to read for these units."""
        roles: dict[str, Role] = {}
        written = set()
        for manifest in results.manifests.values():
            for entries in manifest.reads.values():
                for entry, state in entries.items():
                    kind, _, name = entry.partition(" ")
                    if state == WRITTEN:
                        written.add(name)
                    elif name.startswith(watching.INSTALLED):
                        continue
                    elif kind == "code":
                        roles[name] = "code"
                    elif kind == "file":
                        roles.setdefault(name, "training data" if manifest.kind in ("prepare", "train") else "data")
        for role in dict.fromkeys(roles.values()):
            files = [Path(name).absolute() for name in sorted(roles.keys() - written) if roles[name] == role]
            self._add_files(filter(Path.is_file, files), role)
        for name in written:  # such as a log that a setting names: a repeat writes its own
            for place in self._places_of(Path(name).absolute()):
                self._project.files.pop(place, None)

    def save(self) -> None:
        content = self._project.to_json()
        if content != self._written:
            self._run.write(FILE, content)
            self._written = content

    def _add_class(self, cls: type) -> None:
        code = code_of(cls)
        if code.is_live:
            self._project.lacking.append(
                f"{target_of(cls)} was defined in a script or a notebook, so its code is not kept. Define it as it "
                "was, and call sweeps.repeat from there."
            )
        modules = {name: Path(file) for name, file in code.files.items() if not file.startswith(watching.INSTALLED)}
        for name, file in modules.items():
            root = file.parents[name.count(".") + (file.name == "__init__.py")]
            if root not in self._roots:
                self._roots.append(root)
        self._add_files(modules.values(), "code")

    def _add_mention(self, mention: Mention) -> None:
        files = mention.files()
        if not files:
            return
        path = mention.path
        anchor = None if path.is_relative_to(Path.cwd()) else _without_pattern(path)
        self._add_files_named(mention, files, anchor)
        place = _outside_place(path, anchor) if anchor else path.relative_to(Path.cwd()).as_posix()
        if os.path.normpath(mention.location) != place and is_place(place):
            self._project.moved[redacted(mention.text)] = place + mention.text.removeprefix(mention.location)

    def _add_files_named(self, mention: Mention, files: Sequence[Path], anchor: Path | None) -> None:
        """`anchor` is the file or folder outside the project that the setting names, or that its pattern is in."""
        fits = _fit(files)
        for file in files:
            is_near_anchor = anchor and file.is_relative_to(anchor.parent)
            places = [_outside_place(file, anchor)] if anchor and is_near_anchor else self._places_of(file)
            self._add_file(file, places, mention.role_of(file), fits=fits, setting=mention.setting)

    def _add_files(self, files: Iterable[Path], role: Role) -> None:
        """Files that code finds by itself. One outside the project is pinned, since a copy would not be found."""
        listed = list(files)
        fits = _fit(listed)
        for file in listed:
            is_within = any(map(file.is_relative_to, self._roots))
            self._add_file(file, self._places_of(file), role, fits=fits and is_within)

    def _add_file(self, file: Path, places: Sequence[str], role: Role, *, fits: bool, setting: str = "") -> None:
        files = self._project.files
        for place in filter(is_place, places):
            record = files.get(place) or self._record_of(file, role, fits=fits)
            if setting and setting not in record.settings:
                record = replace(record, settings=[*record.settings, setting])
            if role == "training data" and record.role == "data":
                record = replace(record, role=role)
            files[place] = record

    def _record_of(self, file: Path, role: Role, *, fits: bool) -> ProjectFile:
        origin = str(file.resolve())
        if role != "model" and is_secret_file_name(file.name):
            return ProjectFile(role, "", origin, absence="secret")
        if role == "model" or not fits:
            return ProjectFile(role, cached_digest(file), origin, absence="pinned")
        loaded = watching.modules.get(origin)
        content = loaded.source if loaded and loaded.source is not None else file.read_bytes()
        if holds_secret(content):
            return ProjectFile(role, "", origin, absence="secret")
        return ProjectFile(role, self._kept.add(content), origin)

    def _places_of(self, file: Path) -> list[str]:
        """A module's folder becomes the project's own, so that it can be imported there."""
        roots = [root for root in self._roots if file.is_relative_to(root)]
        if Path.cwd() in roots:
            roots = [root for root in roots if root.is_relative_to(Path.cwd())]
        places = [file.relative_to(root).as_posix() for root in roots]
        return places or [_outside_place(file, file)]


def _setups_of(candidates: Sequence[Candidate]) -> list[Setup]:
    """Their settings, and those of the stages that they start from."""
    earlier = [candidate.earlier for candidate in candidates if candidate.earlier]
    return [candidate.setup for candidate in candidates] + (_setups_of(earlier) if earlier else [])


def _fit(files: Sequence[Path]) -> bool:
    with suppress(OSError):
        return len(files) <= MOST_KEPT_FILES and sum(file.stat().st_size for file in files) <= MOST_KEPT_BYTES
    return False


def _without_pattern(path: Path) -> Path:
    """The longest start of a path that exists."""
    return next(start for start in (path, *path.parents) if os.path.lexists(start))


def _outside_place(path: Path, anchor: Path) -> str:
    """What lies side by side outside the project does so in the restored one too."""
    return f"{OUTSIDE}/{short_digest(str(anchor.parent))[:8]}/{path.relative_to(anchor.parent).as_posix()}"
