"""Looking after a results folder: verifying every file, and deleting what its current config does not use."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from sweeps.core import InputError
from sweeps.store.attempts import Attempt, unit_path
from sweeps.store.carried_over import FILE, read_carried_over
from sweeps.store.compaction import repack_without
from sweeps.store.folder import PARTIAL, Folder
from sweeps.store.layout import FREED, MANIFESTS, MARKS, UNITS, is_checkpoint_file
from sweeps.store.ledger import Ledger, Listing, mark_damaged
from sweeps.store.live import FRESH_S, live_drivers
from sweeps.store.packs import PACKS
from sweeps.store.project import KEPT, KeptFiles
from sweeps.store.runs import DamagedRunError, Run
from sweeps.store.snapshots import UNFINISHED


@dataclass(frozen=True)
class Verified:
    attempts: int
    freed: int
    damage: list[str]


@dataclass(frozen=True)
class Unused:
    path: str
    size_bytes: int
    reason: str
    freed: Attempt | None = None
    """For a checkpoint's folder: the attempt that holds it, and that stays done without it."""


def verify_folder(folder: Folder) -> Verified:
    """Read every file of every attempt and run. A damaged attempt is marked, so that the next run replaces it."""
    runs = list(Run.every(folder))
    if not runs:
        raise InputError(f"{folder.location} holds no results.")
    damage = []
    for run in reversed(runs):
        for part in ("record", "config", "environment", "items", "project"):
            try:
                getattr(run, part)
            except DamagedRunError as error:
                damage.append(str(error))
    with suppress(DamagedRunError):
        if project := runs[0].project:
            damage += KeptFiles(folder).verify(project)
    listing = Listing(folder)
    damage += folder.damaged_packs()
    conditions = listing.conditions(listing.all_attempts(), reads_all=True)
    for attempt, condition in conditions.items():
        if condition.damage:
            mark_damaged(folder, attempt, condition.damage)
            damage.append(condition.damage)
    with suppress(DamagedRunError):
        damage += _lost_units(runs[0], listing)
    return Verified(len(conditions), sum(condition.is_freed for condition in conditions.values()), damage)


def find_unused(run: Run) -> list[Unused]:
    """What can be deleted. Finished attempts of units that are still to do are kept, since one may fit again."""
    run.record.require_ended()
    _require_carried_over(run)
    listing = Listing(run.folder)
    planned, used = _in_use(run, listing)
    planned_folders = {attempt.rpartition("/")[0] for attempt in used}
    finished = {attempt.path for attempt in listing.all_attempts()}
    sizes = Counter[tuple[str, str]]()
    for file, info in run.folder.files_below(UNITS, MANIFESTS).items():
        parts = [UNITS, *file.split("/")[1:]]
        unit = "/".join(parts[:3])
        attempt = "/".join(parts[:4])
        if len(parts) <= 4 or attempt in used:
            continue
        if unit not in planned_folders and unit.rpartition("-")[2] not in planned:
            sizes[unit, "not in the current config"] += info.size
        elif attempt in finished:
            sizes[attempt, "another attempt is used"] += info.size
        else:
            sizes[attempt, "it was replaced, or never finished"] += info.size
    for file, info in run.folder.loose_files_below(UNFINISHED).items():
        name = file.split("/")[1]
        if planned.get(name.partition("-")[0], True):
            sizes[f"{UNFINISHED}/{name}", "a snapshot that nothing will resume"] += info.size
    for file, info in run.folder.loose_files_below(PACKS).items():
        if file.endswith(PARTIAL) or file in run.folder.packs.damaged:
            sizes[file, "a pack that cannot be opened"] += info.size
    for name, size in _unused_kept_files(run).items():
        sizes[f"{KEPT}/{name}", "a kept file of an earlier config"] += size
    return [Unused(path, size, reason) for (path, reason), size in sorted(sizes.items())]


def find_spare_checkpoints(run: Run, in_the_running: Collection[str]) -> list[Unused]:
    """The checkpoints of all other candidates than these, where nothing that reads them is still to do."""
    record = run.record
    ledger = Ledger(Listing(run.folder), record.units, record.outdated)
    candidates = [candidate for candidate in record.candidates if candidate.name in in_the_running]
    kept = {key for candidate in candidates for key in candidate.checkpoints}
    on_tuned_base = {key for candidate in candidates if candidate.on_tuned_base for key in candidate.checkpoints}
    for unit in record.units:
        if unit.key not in ledger.done:
            kept.update(unit.inputs.values())
        elif unit.key in on_tuned_base:
            kept.add(unit.inputs.get("model", unit.key))
    spare = []
    for key, attempt in ledger.done.items():
        sizes = Counter[str]()
        for name, info in ledger.files_of(attempt).items():
            if attempt.is_training and key not in kept and is_checkpoint_file(name):
                sizes[f"{attempt.path}/{name.partition('/')[0]}"] += info.size
        for path, size in sorted(sizes.items()):
            spare.append(Unused(path, size, "its candidate cannot be the best", attempt))
    return spare


def remove(run: Run, unused: list[Unused]) -> None:
    """Delete these. An interruption leaves nothing that looks done or damaged, and a full disk is no obstacle."""
    folder = run.folder
    if drivers := live_drivers(folder):
        raise InputError(f"a run is at work in {folder.location} ({drivers[0]}). If it has died, wait {FRESH_S} s.")
    latest = Run.latest(folder)
    if not latest or latest.path != run.path:
        raise InputError(f"another run has begun in {folder.location} since the list was made. Nothing was removed.")
    paths = []
    for entry in unused:
        if entry.freed:
            with suppress(OSError):  # the mark matters only if the deletion is interrupted
                folder.write(f"{entry.freed.path}/{FREED}", "Its checkpoints were deleted by sweeps clean.\n")
        elif entry.path.startswith(UNITS):
            paths.append(MANIFESTS + entry.path.removeprefix(UNITS))
        paths.append(entry.path)
    # Loose files make the room for new packs. Marks go last, or a rejected attempt in a pack would count again.
    for path in paths:
        files = [file for file in folder.loose_files_below(path) if file.rpartition("/")[2] not in MARKS]
        for file in sorted(files, key=lambda file: "/manifest-" not in file):
            folder.delete_file(file)
    removed = set(paths)
    repack_without(folder, lambda file: any("/".join(file.split("/")[:depth]) in removed for depth in (3, 4)))
    for path in paths:
        folder.delete(path)


def _require_carried_over(latest: Run) -> None:
    """Without the migration's file, the units of a folder's earlier format would all look unused."""
    *_, first = Run.every(latest.folder)
    with suppress(DamagedRunError):
        if first.record.format < latest.record.format and read_carried_over(latest.folder) is None:
            raise InputError(f"{latest.folder.location}/{FILE} is missing or damaged. Run the sweep again to mend it.")


def _lost_units(run: Run, listing: Listing) -> list[str]:
    if not run.has_ended:
        return []
    ledger = Ledger(listing, run.record.units, run.record.outdated)
    settled = ledger.done.keys() | run.failures().keys()
    lost = [unit for unit in run.record.units if unit.key not in settled and ledger.is_ready(unit)]
    return [f"{unit_path(unit)} is missing, or has no manifest." for unit in lost]


def _in_use(latest: Run, listing: Listing) -> tuple[dict[str, bool], set[str]]:
    """Whether each planned unit is done, by its key, and the paths of the attempts that are or may be used."""
    is_done: dict[str, bool] = {}
    used: set[str] = set()
    for record in (run.record for run in _runs_in_use(latest)):
        done = Ledger(listing, record.units, record.outdated).done
        for unit in record.units:
            is_done[unit.key] = is_done.get(unit.key, True) and unit.key in done
            attempts = [done[unit.key]] if unit.key in done else listing.attempts_of(unit.key)
            used.update(attempt.path for attempt in attempts)
    return is_done, used


def _unused_kept_files(latest: Run) -> dict[str, int]:
    """The bytes of each, by its name. None is unused while it is not known which are needed."""
    try:
        projects = [run.project for run in _runs_in_use(latest)]
    except DamagedRunError:
        return {}
    used = {sha256 for project in projects if project for sha256 in project.kept}
    return {name: size for name, size in KeptFiles(latest.folder).sizes.items() if name.partition(".")[0] not in used}


def _runs_in_use(latest: Run) -> list[Run]:
    """The latest run, and the runs that were at work beside it, or beside one of those."""
    runs = [latest]
    first = latest.number
    for run in Run.every(latest.folder):
        if run.path != latest.path and run.last_seen >= first:
            runs.append(run)
            first = min(first, run.number)
    return runs
