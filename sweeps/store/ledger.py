"""Which units are done, from a listing of the folder, and whether their files are whole."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from sweeps.data.files.cache import cached_folder
from sweeps.store.attempts import Attempt, DamagedError, Manifest, inputs_digest, unit_path
from sweeps.store.carried_over import carried_over
from sweeps.store.folder import Folder, LinkError
from sweeps.store.layout import DAMAGED, FREED, MANIFESTS, REJECTED, TRAINING_LOG, UNITS, is_checkpoint_file
from sweeps.store.packs import FileInfo
from sweeps.store.run_record import Unit

_CHECKED_ONCE_BYTES = 1 << 20
"""Above this size, a machine remembers that files whose times are suspect have matched their checksums."""


@dataclass(frozen=True)
class Condition:
    """The state of one attempt's files."""

    damage: str | None = None
    """A sentence that names the first file that is damaged or missing."""
    is_freed: bool = False
    """Whether a whole checkpoint folder was deleted. That is taken as meant, and is no damage."""


class Listing:
    """The finished attempts in a folder, with their files. Each manifest is read once."""

    def __init__(self, folder: Folder, earlier: "Listing | None" = None) -> None:
        """It takes over the manifests and the `made_meanwhile` of an `earlier` listing."""
        self.folder = folder
        self.made_meanwhile: set[str] = earlier.made_meanwhile if earlier else set()
        """The names of the attempts that this run's workers have made."""
        self._attempts: defaultdict[str, set[Attempt]] = defaultdict(set)
        self._files: defaultdict[str, dict[str, FileInfo]] = defaultdict(dict)
        self._manifests: dict[Attempt, Manifest | None] = earlier._manifests if earlier else {}
        files = folder.files_below(UNITS, MANIFESTS)
        self._add_files({path: info for path, info in files.items() if path.startswith(UNITS)})
        self._add_deleted_training([path for path in files if path.startswith(MANIFESTS)])
        self._add_carried_over()

    def add(self, attempt: Attempt) -> None:
        """Add an attempt that a worker has just made."""
        self._attempts[attempt.key].add(attempt)
        self.made_meanwhile.add(attempt.name)

    def look_again(self, unit: Unit) -> None:
        for attempt in attempts_among(self.folder.loose_files_below(unit_path(unit))):
            if attempt.path not in self._files:
                self.add(attempt)

    def attempts_of(self, key: str) -> list[Attempt]:
        """A unit's attempts that were not rejected, in the order in which they were made."""
        return sorted(self._attempts.get(key, ()), key=lambda attempt: attempt.name)

    def all_attempts(self) -> list[Attempt]:
        by_path = {attempt.path: attempt for key in sorted(self._attempts) for attempt in self.attempts_of(key)}
        return list(by_path.values())

    def files_of(self, attempt: Attempt) -> Mapping[str, FileInfo]:
        return self._files.get(attempt.path, {})

    def manifest(self, attempt: Attempt) -> Manifest | None:
        """None if it is damaged or gone."""
        if attempt not in self._manifests:
            try:
                self._manifests[attempt] = attempt.manifest(self.folder)
            except DamagedError:
                self._manifests[attempt] = None
        return self._manifests[attempt]

    def conditions(self, attempts: Sequence[Attempt], *, reads_all: bool = False) -> dict[Attempt, Condition]:
        """Without `reads_all`, only files whose size or time is suspect are read."""
        found = self.folder.map(lambda attempt: self._condition(attempt, reads_all), attempts, are_large=reads_all)
        return dict(zip(attempts, found, strict=True))

    def _condition(self, attempt: Attempt, reads_all: bool) -> Condition:
        files = self.files_of(attempt)
        is_emptied = attempt.is_training and files.keys() <= {attempt.manifest_name, TRAINING_LOG}
        if is_emptied or FREED in files:
            return Condition(is_freed=True)
        manifest = self.manifest(attempt)
        if manifest is None:
            return Condition(str(attempt.damaged(attempt.manifest_name)))
        freed = _deleted_checkpoints(manifest, files) if attempt.is_training else set()
        names = [name for name in manifest.files if name.partition("/")[0] not in freed]
        try:
            if reads_all or DAMAGED in files:
                self._verify(attempt, manifest, names)
            else:
                self._verify_suspects(attempt, manifest, names)
        except DamagedError as error:
            return Condition(str(error))
        return Condition(is_freed=bool(freed))

    def _verify_suspects(self, attempt: Attempt, manifest: Manifest, names: Sequence[str]) -> None:
        """A copy that did not keep the files' times makes all of them suspect, so large ones are read only once."""
        files = self.files_of(attempt)
        suspects = {name: files.get(name) for name in names if _is_suspect(name, manifest, files, attempt)}
        if sum(info.size for info in suspects.values() if info) < _CHECKED_ONCE_BYTES:
            self._verify(attempt, manifest, suspects)
        else:
            state = [self.folder.absolute, attempt.path, attempt.outputs, suspects]
            cached_folder("checked", state, lambda _: self._verify(attempt, manifest, suspects))

    def _verify(self, attempt: Attempt, manifest: Manifest, names: Iterable[str]) -> None:
        for name in names:
            attempt.verify(self.folder, manifest, name)

    def _add_files(self, files: Mapping[str, FileInfo]) -> None:
        for path, info in files.items():
            parts = path.split("/", 4)
            self._files["/".join(parts[:4])][parts[-1]] = info
        for attempt in attempts_among(files):
            self._attempts[attempt.key].add(attempt)

    def _add_deleted_training(self, copies: Iterable[str]) -> None:
        """Add the training runs of which only the manifest's copy is left."""
        for attempt in attempts_among({UNITS + path.removeprefix(MANIFESTS) for path in copies}):
            if self.files_of(attempt).keys() <= {TRAINING_LOG, FREED}:
                self._attempts[attempt.key].add(attempt)

    def _add_carried_over(self) -> None:
        """Add the attempts of an earlier format that are still there, and deleted training runs with no successor."""
        listed = {attempt.path for attempts in self._attempts.values() for attempt in attempts}
        carried = carried_over(self.folder).attempts
        for attempt in carried:
            if attempt.path in listed:
                self._attempts[attempt.key].discard(attempt)  # it equals the listed one if its key is the same
                self._attempts[attempt.key].add(attempt)
        for attempt in carried:
            if attempt.is_training and not (self.files_of(attempt) or self._attempts[attempt.key]):
                self._attempts[attempt.key].add(attempt)


class Ledger:
    """A unit is done when its inputs are, and one of its attempts used exactly their outputs and the present code.

    A training run whose checkpoints were deleted still counts as done, so that its scores stay in the table.
    """

    def __init__(self, listing: Listing, units: Iterable[Unit], outdated: Collection[str] = ()) -> None:
        """`units` must list each unit after its inputs. `outdated` names attempts whose files have changed since."""
        self.listing = listing
        self._outdated = set(outdated)
        self.done: dict[str, Attempt] = {}
        self.to_replace: dict[str, Attempt] = {}
        """The attempts of units that are to be computed again. Each stays in the table until its successor is there."""
        for unit in units:
            self.settle(unit)

    def look_again(self, unit: Unit) -> bool:
        """List the unit again, and return whether it is done: a worker may die between committing and reporting."""
        self.listing.look_again(unit)
        return self.settle(unit)

    def add(self, attempt: Attempt) -> None:
        self.listing.add(attempt)

    def redo(self, key: str) -> None:
        """Count a unit as still to do. What was made from it stays done, unless it now comes out differently."""
        self.to_replace[key] = self.done.pop(key)

    def files_of(self, attempt: Attempt) -> Mapping[str, FileInfo]:
        return self.listing.files_of(attempt)

    def is_ready(self, unit: Unit) -> bool:
        return all(key in self.done for key in unit.inputs.values())

    def inputs_of(self, unit: Unit) -> dict[str, Attempt]:
        return {role: self.done[key] for role, key in unit.inputs.items()}

    def from_present_inputs(self, unit: Unit) -> list[Attempt]:
        """A unit's attempts that used the present outputs of its inputs and the present code, the earliest first."""
        attempts = self.listing.attempts_of(unit.key)
        if not (attempts and self.is_ready(unit)):
            return []
        inputs = inputs_digest(unit, self.inputs_of(unit))
        return [attempt for attempt in attempts if attempt.inputs == inputs]

    def settle(self, unit: Unit) -> bool:
        """Mark the unit as done if an attempt fits. Of several, every reader takes the one committed first."""
        for attempt in self.from_present_inputs(unit):
            is_outdated = attempt.name in self._outdated and attempt.name not in self.listing.made_meanwhile
            if not (attempt.flaw or is_outdated or attempt == self.to_replace.get(unit.key)):
                self.done[unit.key] = attempt
                return True
        return False


def attempts_among(paths: Collection[str]) -> list[Attempt]:
    """The finished attempts in a listing, without the rejected ones."""
    attempts = (Attempt.at(path) for path in paths if path.endswith(".json"))
    return [attempt for attempt in attempts if attempt and f"{attempt.path}/{REJECTED}" not in paths]


def first_rival(folder: Folder, unit: Unit, attempt: Attempt, manifest: Manifest) -> Attempt | None:
    """An attempt that another run made before this one, from the same inputs. Every reader will take it instead."""
    others = attempts_among(folder.loose_files_below(unit_path(unit)))
    for other in sorted(others, key=lambda other: other.name):
        if other.inputs == attempt.inputs and other.name < attempt.name:
            with suppress(DamagedError):
                if other.manifest(folder).reads == manifest.reads:
                    return other
    return None


def mark_damaged(folder: Folder, attempt: Attempt, damage: str) -> None:
    """Have the next run read all of an attempt's files, since their sizes and times may show nothing."""
    with suppress(OSError, LinkError):  # whoever may only read the folder is still told of the damage
        folder.write(f"{attempt.path}/{DAMAGED}", damage + "\n")


def _deleted_checkpoints(manifest: Manifest, files: Mapping[str, FileInfo]) -> set[str]:
    written = {name.partition("/")[0] for name in manifest.files if is_checkpoint_file(name)}
    return written - {name.partition("/")[0] for name in files}


def _is_suspect(name: str, manifest: Manifest, files: Mapping[str, FileInfo], attempt: Attempt) -> bool:
    """Whether a file is absent, has another size, or was written after its manifest."""
    if name not in files or attempt.manifest_name not in files:
        return True
    size, modified_ns = files[name]
    return not size or size != manifest.sizes.get(name, size) or modified_ns > files[attempt.manifest_name].modified_ns
