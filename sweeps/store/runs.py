"""The folders under `runs/`: one for each `sweeps run`, with its plan, config, failures and report."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from sweeps.core import InputError, Item, first_line
from sweeps.store.carried_over import carried_over
from sweeps.store.folder import FORMAT, Folder, LinkError, unique_name
from sweeps.store.project import FILE as PROJECT_FILE
from sweeps.store.project import Project
from sweeps.store.run_record import Failure, PlugInRecord, RunRecord, checked, with_checksum

Items = dict[str, list[Item]]
ITEMS = TypeAdapter(Items)
RUNS_LOOKED_AT = 20
"""How many of the latest runs are searched for replies and verdicts to copy, and for the file that was edited."""
_RECORD = TypeAdapter(RunRecord)
_FAILURE = TypeAdapter(Failure)
_MAPPING = TypeAdapter(dict[str, Any])
_LAST_SEEN = "last_seen.txt"
T = TypeVar("T")


class DamagedRunError(InputError):
    """A file of a run's record cannot be read."""


@dataclass(frozen=True)
class Run:
    """One folder under `runs/`. The latest one says what the current config is."""

    folder: Folder
    path: str

    @classmethod
    def begin(
        cls,
        folder: Folder,
        record: RunRecord,
        config: dict[str, Any],
        environment: dict[str, Any],
        items: Items | None = None,
    ) -> Self:
        """Create the next folder under `runs/`. `items` are those of the suites that gates read."""
        folder.create()
        # Numbered, because the clocks of two machines may disagree on which run came last.
        number = 1 + max((int(name[:5]) for name in cls._names(folder)), default=0)
        run = cls(folder, f"runs/{number:05}-{unique_name()}")
        try:
            run.write("environment.yaml", yaml.safe_dump(environment, sort_keys=False))
        except OSError as error:
            raise InputError(f"cannot write to {folder.location}: {first_line(error)}") from error
        return run.revised(record, config, items)

    def revised(self, record: RunRecord, config: dict[str, Any], items: Items | None = None) -> Self:
        """Write the run's plan, in place of any earlier one: a search has a new plan for each round."""
        for name, content in _files_of_plan(record, config, items).items():
            self.write(name, content)
        return replace(self)

    def is_repeated_by(
        self, record: RunRecord, config: dict[str, Any], environment: dict[str, Any], items: Items | None
    ) -> bool:
        """Whether it ended well, and a new run would only write the same files again."""
        if not self.has_ended or self.failures():
            return False
        try:
            if self.environment["versions"] != environment["versions"]:
                return False
        except (DamagedRunError, KeyError):
            return False
        return all(self.holds(name, content) for name, content in _files_of_plan(record, config, items).items())

    def holds(self, name: str, content: bytes) -> bool:
        try:
            return self._parsed(name, bytes) == content
        except DamagedRunError:
            return False

    @classmethod
    def every(cls, folder: Folder) -> Iterator[Self]:
        """The runs that began, the latest first."""
        if folder.holds_results():
            for name in reversed(cls._names(folder)):
                if {"plan.json", "report.json", _LAST_SEEN}.intersection(folder.names(f"runs/{name}")):
                    yield cls(folder, f"runs/{name}")

    @classmethod
    def latest(cls, folder: Folder) -> Self | None:
        return next(cls.every(folder), None)

    @property
    def number(self) -> int:
        return int(self.path.removeprefix("runs/")[:5])

    @property
    def name(self) -> str:
        """Its name without the number. It sorts by time among the names of attempts."""
        return self.path.partition("-")[2]

    @property
    def is_latest(self) -> bool:
        """Whether it is the run that the commands show. Only that one may write the folder's page."""
        latest = self.latest(self.folder)
        return latest is not None and latest.path == self.path

    @property
    def has_ended(self) -> bool:
        return "report.json" in self.folder.names(self.path)

    @cached_property
    def record(self) -> RunRecord:
        return self._parsed("plan.json", lambda content: _RECORD.validate_json(checked(content)))

    @property
    def config(self) -> dict[str, Any]:
        return self._parsed("config.yaml", _yaml_mapping)

    @property
    def environment(self) -> dict[str, Any]:
        return self._parsed("environment.yaml", _yaml_mapping)

    @property
    def items(self) -> Items:
        return self._parsed("items.json", ITEMS.validate_json) if "items.json" in self.folder.names(self.path) else {}

    @property
    def project(self) -> Project | None:
        """None for a run of an earlier release, or of a promotion record."""
        return self._parsed(PROJECT_FILE, Project.from_json) if PROJECT_FILE in self.folder.names(self.path) else None

    def note_later_runs(self) -> None:
        """Record the latest run that has begun while this one is at work, so that `clean` keeps the units of both."""
        self.write(_LAST_SEEN, f"{self._names(self.folder)[-1][:5]}\n")

    @property
    def last_seen(self) -> int:
        """The number of the latest run that began before this one ended."""
        try:
            return self._parsed(_LAST_SEEN, int)
        except DamagedRunError:
            return self.number

    def _parsed(self, name: str, parse: Callable[[bytes], T]) -> T:
        try:
            return parse(self.folder.read(f"{self.path}/{name}"))
        except (FileNotFoundError, LinkError, ValueError, RecursionError, yaml.YAMLError):
            raise DamagedRunError(
                f"{self.folder.location}/{self.path}/{name} is missing or damaged. "
                "Running the sweep again writes a new one, and keeps the finished units."
            ) from None

    def write(self, name: str, content: str | bytes) -> None:
        self.folder.write(f"{self.path}/{name}", content)

    def add_failure(self, failure: Failure) -> None:
        self.write(f"failures/{failure.key}.json", _FAILURE.dump_json(failure, indent=2))

    def failures(self) -> dict[str, Failure]:
        paths = [path for path in self.folder.loose_files_below(f"{self.path}/failures") if path.endswith(".json")]
        failures = {}
        for path in paths:
            with suppress(ValidationError):  # its unit then shows as not computed
                failure = _FAILURE.validate_json(self.folder.read(path))
                failures[failure.key] = failure
        return failures

    @staticmethod
    def _names(folder: Folder) -> list[str]:
        return [name for name in folder.names("runs") if name[:5].isdecimal()]


class History:
    """The runs that had begun when it was made. Each record is read when it is first needed."""

    def __init__(self, folder: Folder | None = None, warn: Callable[[str], None] = lambda _: None) -> None:
        """Without a folder, it is empty. `warn` is told of each plan that is damaged."""
        self._runs = list(islice(Run.every(folder), RUNS_LOOKED_AT)) if folder else []
        self._warn = warn
        self.last_run = next(self.runs(), None)
        self.last_record = next(self.records(), None)

    def runs(self) -> Iterator[Run]:
        """The runs whose plans can be read, the latest first."""
        return (run for run, _ in self._readable())

    def records(self) -> Iterator[RunRecord]:
        """Their plans, with the keys that their units have in the present format."""
        return (record for _, record in self._readable())

    def compared_at(self, now: RunRecord) -> list[int]:
        """The numbers of seeds with which runs that ended have reported on some of this plan's checkpoints."""
        checkpoints = _seeds_checkpoints(now)
        if not checkpoints or now.round or now.selection:
            return []
        for run, record in self._readable():
            if run.has_ended and checkpoints & _seeds_checkpoints(record):
                return sorted({*record.compared_at, record.seeds})
        return []

    def before_edit(self, name: str, now: PlugInRecord) -> PlugInRecord | None:
        """A plug-in as it was before its last edit. None if a run has ended since."""
        for run, record in self._readable():
            if earlier := record.plug_ins.get(name):
                if (earlier.digest, earlier.named) != (now.digest, now.named):
                    return earlier
                if run.has_ended:
                    break
        return None

    def _readable(self) -> Iterator[tuple[Run, RunRecord]]:
        for run in list(self._runs):
            try:
                record = carried_over(run.folder).records.get(run.path) or run.record
            except DamagedRunError as error:
                self._runs.remove(run)
                self._warn(str(error))
                continue
            if record.format == FORMAT:
                yield run, record


def _files_of_plan(record: RunRecord, config: dict[str, Any], items: Items | None) -> dict[str, bytes]:
    """`plan.json` comes last, since it says that the run has begun."""
    files = {"config.yaml": yaml.dump(config, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True).encode()}
    if items:
        files["items.json"] = ITEMS.dump_json(items, exclude_defaults=True)
    files["plan.json"] = with_checksum(_RECORD.dump_json(record, exclude_defaults=True))
    return files


def _yaml_mapping(content: bytes) -> dict[str, Any]:
    return _MAPPING.validate_python(yaml.safe_load(content))


def _seeds_checkpoints(record: RunRecord) -> set[str]:
    return {key for candidate in record.candidates if candidate.origin != "base" for key in candidate.checkpoints}
