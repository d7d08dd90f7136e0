"""Which stored attempts have read files that have changed since, and declaring that an edit changes no result."""

import socket
from collections.abc import Iterable, Sequence
from pathlib import Path

from sweeps.core import InputError, short_list
from sweeps.planning.units.builder import UserCode
from sweeps.planning.units.graph import Graph
from sweeps.store import Attempt, History, Listing, Reads
from sweeps.user_code.inputs import CHANGED, WRITTEN, PresentInputs, states_in
from sweeps.user_code.kept_edits import KeptEdits
from sweeps.user_code.plug_ins import ABSENT, PlugIn


class Edits:
    """Sets the attempts of a plan's units against the files as they are now."""

    def __init__(self, graph: Graph, listing: Listing, kept: KeptEdits) -> None:
        self._listing = listing
        self._present = PresentInputs(kept)
        self._host = socket.gethostname()
        self.outdated: dict[str, list[str]] = {}
        """By an attempt's name: the files that have changed since it read them."""
        self.changed_meanwhile: set[str] = set()
        """The same files for this run's own attempts. These count until it ends, or it might never end."""
        attempts = []
        for key in graph.units:
            if graph.plug_ins[key]:
                attempts += listing.attempts_of(key)
        listing.folder.map(listing.manifest, attempts)  # on an object store, side by side
        for attempt in attempts:
            self._present.note_written(_reads_of(listing, attempt) or {})
        for attempt in attempts:
            changed = self.changed(attempt, graph.plug_ins[attempt.key])
            if attempt.name in listing.made_meanwhile:
                self.changed_meanwhile.update(changed)
            elif changed:
                self.outdated[attempt.name] = changed

    def changed(self, attempt: Attempt, plug_ins: Sequence[PlugIn]) -> list[str]:
        """The files that these plug-ins read for an attempt, and that are no longer the same."""
        if not plug_ins:
            return []
        reads = _reads_of(self._listing, attempt)
        if reads is None:  # it is damaged, and named so if it is needed. A deleted run has nothing left to name.
            return [] if self._listing.files_of(attempt) else [attempt.manifest_name]
        manifest = self._listing.manifest(attempt)
        is_from_here = manifest is None or manifest.worker.rpartition(":")[0] == self._host
        changed = []
        for plug_in in plug_ins:
            changed += self._present.changed(plug_in, reads.get(plug_in.role, {}), is_from_here=is_from_here)
        return list(dict.fromkeys(changed))

    def reason(self, attempts: Sequence[Attempt]) -> str | None:
        """Why the latest of a unit's attempts does not count, if a file or a flaw is the cause."""
        for attempt in reversed(attempts):
            if files := self.outdated.get(attempt.name):
                return f"{short_list(files, 5)} changed"
            if attempt.flaw:
                return attempt.flaw
        return None


def keep_edits(plug_ins: Sequence[PlugIn], user_code: UserCode, history: History, files: Sequence[str]) -> list[str]:
    """Keep the results of each plug-in of which only these files were edited. Returns a sentence for each plug-in."""
    given = {Path(file).resolve(): file for file in files}
    observed = _last_observed(history)
    by_name = {plug_in.name: plug_in for plug_in in plug_ins}
    edits = {name: _edits_of(plug_in, user_code, history, observed) for name, plug_in in by_name.items()}
    edited = {Path(file).resolve(): file for changes in edits.values() for changed, _, _ in changes for file in changed}
    for path, file in given.items():
        if path not in edited:
            offer = f" These were: {short_list(edited.values(), 10)}." if edited else ""
            raise InputError(f"no edit of {file} would make a run compute anything again.{offer}")
    sentences = []
    for name, changes in edits.items():
        others = []
        for changed, digest, earlier in changes:
            not_given = [file for file in changed if Path(file).resolve() not in given]
            others += not_given
            if not not_given:
                user_code.kept.add(name, changed, digest, earlier)
        if others:
            sentences.append(f"The units of {name} will be computed again, since {short_list(others)} changed.")
        elif changes:
            sentences.append(f"The units of {name} are kept.")
    return sentences


def _edits_of(
    plug_in: PlugIn, user_code: UserCode, history: History, observed: Reads
) -> list[tuple[list[str], str, str]]:
    """Each edit of its code or of a file that it reads: the files, the present digest and the earlier one."""
    kept = user_code.kept
    now = user_code.record_of(plug_in)
    edits = []
    if earlier := history.before_edit(plug_in.name, now):
        if modules := now.edited_code(earlier):
            edits.append((modules, plug_in.digest, earlier.digest))
        for file, state in plug_in.named_states.items():
            if earlier.named.get(file, now.named[file]) != now.named[file]:
                edits.append(([file], state, earlier.named[file]))
    present = PresentInputs(kept)
    for entry, recorded in observed.get(plug_in.role, {}).items():
        kind, _, file = entry.partition(" ")
        then = states_in(recorded)[0]  # several count as one only by an earlier `keep`
        if kind == "setting" or entry in plug_in.paths or then in (WRITTEN, CHANGED):
            continue
        state = present.state(entry)
        if state != ABSENT and kept.state_of(file, state) != kept.state_of(file, then):
            edits.append(([file], state, kept.state_of(file, then)))
    return edits


def _last_observed(history: History) -> Reads:
    """What each plug-in had read in the last run that ended."""
    ended = (pair for pair in zip(history.runs(), history.records(), strict=True) if pair[0].has_ended)
    run, record = next(ended, (history.last_run, history.last_record))
    observed: Reads = {}
    if run and record:
        listing = Listing(run.folder)
        for attempt in _in_use(listing, (unit.key for unit in record.units if unit.code), set(record.outdated)):
            for target, entries in (_reads_of(listing, attempt) or {}).items():
                observed.setdefault(target, {}).update(entries)
    return observed


def _in_use(listing: Listing, keys: Iterable[str], outdated: set[str]) -> list[Attempt]:
    in_use = []
    for key in keys:
        current = [attempt for attempt in listing.attempts_of(key) if attempt.name not in outdated]
        in_use += current[:1]
    return in_use


def _reads_of(listing: Listing, attempt: Attempt) -> Reads | None:
    manifest = listing.manifest(attempt)
    return manifest.reads if manifest else attempt.carried_reads
