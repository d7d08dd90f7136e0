"""The migration from format 1, which 0.1.0 and 923743a wrote, to format 2.

Format 2 has other keys and random streams. For each unit of each earlier run, this works out the key that it has now,
and carries over its attempts and its stream if they were right. All that goes into one new file, and then
`format.json` is raised. Nothing else is touched, so the migration can be killed and repeated.
"""

import json
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from sweeps.core import Examples, InputError, Settings, derive_seed, first_line
from sweeps.migrations.plug_ins import EarlierPlugIns, is_built_in_target
from sweeps.migrations.reading import add_deleted_training
from sweeps.migrations.review import Review, flaw_of_scores, was_edited_meanwhile
from sweeps.primitives.hashing import short_digest
from sweeps.primitives.secrets import redacted, restored
from sweeps.store import (
    Attempt,
    CandidateRecord,
    DamagedError,
    DamagedRunError,
    Folder,
    Ledger,
    Listing,
    PlugInRecord,
    Point,
    Reads,
    Run,
    RunRecord,
    Suggestions,
    Unit,
    fetch,
)
from sweeps.store.attempts import digest_of_inputs
from sweeps.store.carried_over import CarriedOver, read_carried_over
from sweeps.store.folder import FORMAT
from sweeps.store.keys import KeyedSettings, Streams, key_of, without_group_names
from sweeps.store.layout import DATA, PAUSED, REFERENCE
from sweeps.store.runs import RUNS_LOOKED_AT

_EXAMPLES = f"{DATA}/examples.parquet"
_MOST_REPEATS = 100_000
_FRESH_SEEDS = 1_000_000
"""The first seed of a run that confirms a winner."""


@dataclass(frozen=True)
class Migration:
    folder: Folder
    carried: CarriedOver

    @classmethod
    def of(cls, folder: Folder, setups: Sequence[Settings]) -> Self | None:
        """The migration that a folder needs, if any. From now on, this process reads the folder as if it were saved.

        `setups` are the settings of the present sweep's candidates.
        """
        stated = folder.format()
        if stated is None:
            return None
        if stated == FORMAT and (saved := read_carried_over(folder)):
            saved.use_in(folder)
            return None
        CarriedOver().use_in(folder)
        runs = _runs_of_format_1(folder)
        if not runs:
            return None
        with tempfile.TemporaryDirectory() as scratch:
            carried = _Carrier(folder, runs, setups, Path(scratch)).carry_over()
        carried.use_in(folder)
        return cls(folder, carried)

    def save(self) -> None:
        try:
            self.carried.save(self.folder)
        except OSError as error:
            raise InputError(f"cannot write to {self.folder.location}: {first_line(error)}") from error
        self.folder.create()

    @property
    def note(self) -> str:
        note = f"{self.folder.location} has format 1. Its units are kept, and earlier releases can no longer open it."
        if any(record.plug_ins for record in self.carried.records.values()):
            note += " It has no record of the files that your own components found by themselves. "
            note += "If you have edited one of those since its last run, raise the component's version."
        return note


@dataclass(frozen=True)
class _EarlierRun:
    run: Run
    config: dict[str, Any]
    plan: dict[str, Any]
    """`plan.json` as it is, with the fields that records no longer have."""

    @property
    def is_first_release(self) -> bool:
        return "plug_ins" not in self.plan


def _runs_of_format_1(folder: Folder) -> list[_EarlierRun]:
    """The latest first. They are a folder's first runs, so in a folder that has none only one plan is read."""
    runs = []
    for run in reversed(list(Run.every(folder))):
        with suppress(DamagedRunError):
            if run.record.format == FORMAT:
                break
            config = {}
            with suppress(DamagedRunError):
                config = run.config
            runs.append(_EarlierRun(run, config, json.loads(folder.read(f"{run.path}/plan.json"))))
    return runs[::-1]


class _Carrier:
    """Collects what is carried over from all earlier runs. Where they disagree, the latest decides."""

    def __init__(self, folder: Folder, runs: Sequence[_EarlierRun], setups: Sequence[Settings], scratch: Path) -> None:
        self._runs = runs
        self._scratch = scratch
        self.listing = Listing(folder)
        self.review = Review(setups, [earlier.config for earlier in runs])
        self.attempts: dict[tuple[str, str], Attempt] = {}
        """By their present keys and their paths."""
        self.streams: dict[str, int] = {}
        self.left_behind: dict[str, str] = {}
        self.earlier_keys: dict[str, str] = {}
        """For each present key, the one earlier unit whose attempts it gets."""
        self._examples: dict[str, tuple[Path, Examples] | None] = {}

    def carry_over(self) -> CarriedOver:
        first_recorded: dict[str, PlugInRecord] = {}
        for earlier in self._runs:
            first_recorded |= earlier.run.record.plug_ins
        records: dict[str, RunRecord] = {}
        for earlier in self._runs:
            record = earlier.run.record
            add_deleted_training(self.listing, record)
            recorded = first_recorded if earlier.is_first_release else record.plug_ins
            translated = _Translation(self, earlier, EarlierPlugIns(record, earlier.config, recorded)).record()
            if len(records) < RUNS_LOOKED_AT:
                records[earlier.run.path] = replace(translated, choices=self._choices(earlier))
        left_behind = {key: fault for key, fault in self.left_behind.items() if key not in self.earlier_keys}
        return CarriedOver(list(self.attempts.values()), records, self.streams, self._points(), left_behind)

    def examples_of(self, key: str) -> tuple[Path, Examples] | None:
        """The examples that an earlier unit has stored, with their folder."""
        if key not in self._examples:
            self._examples[key] = None
            for attempt in self.listing.attempts_of(key):
                if _EXAMPLES in self.listing.files_of(attempt):
                    with suppress(DamagedError):
                        folder = fetch(self.listing.folder, attempt, self._scratch) / DATA
                        self._examples[key] = folder, Examples.stream(folder)
        return self._examples[key]

    def _choices(self, earlier: _EarlierRun) -> dict[str, str]:
        """A run's choices, with those that keep the judges as they were when they were the defaults."""
        choices = earlier.run.record.choices
        choices = {name: made for name, made in choices.items() if not name.startswith("revision of the model files")}
        judges: set[str] = set()
        for past in self._runs:
            targets = (keyed.get("judge._target_", "") for keyed in past.run.record.settings.values())
            judges.update(target.rpartition(".")[2] for target in targets)
        if "OfflineJudge" in judges and "EncoderJudge" not in judges:
            choices.setdefault("judge", "offline")
        if "RubricJudge" in judges and earlier.is_first_release:
            choices["judge.constrain"] = "off, as when this folder was begun"
        return choices

    def _points(self) -> list[Point]:
        folder = self.listing.folder
        written = {key: folder.names(f"searches/{key}") for key in folder.names("searches")}
        in_order = sorted((key for key in written if written[key]), key=lambda key: written[key][0])
        return [point for key in in_order for point in Suggestions(folder, key).points]


class _Translation:
    """One earlier run's plan in the present keys. It adds that run's attempts and streams to the carrier."""

    def __init__(self, carrier: _Carrier, earlier: _EarlierRun, plug_ins: EarlierPlugIns) -> None:
        self._carrier = carrier
        self._earlier = earlier
        self._record = earlier.run.record
        self._plug_ins = plug_ins
        self._ledger = Ledger(carrier.listing, self._record.units)
        self._earlier_units = {unit.key: unit for unit in self._record.units}
        self._earlier_digests = {short_digest(keyed): digest for digest, keyed in self._record.settings.items()}
        self._contexts = _respelled_contexts(earlier)
        self._streams = Streams({})
        self._generations: dict[str, tuple[str, int]] = {}
        """The name and the earlier seed of each generating unit's stream, by its earlier key."""
        self._keys: dict[str, str] = {}
        self._units: dict[str, Unit] = {}
        self._settings: dict[str, KeyedSettings] = {}

    def record(self) -> RunRecord:
        for unit in self._record.units:
            self._translate(unit)
        return replace(
            self._record,
            units=list(self._units.values()),
            settings=self._settings,
            slots=[replace(slot, key=self._keys[slot.key]) for slot in self._record.slots],
            candidates=list(map(self._candidate, self._record.candidates)),
            plug_ins=self._plug_ins.records,
            format=FORMAT,
        )

    def _translate(self, unit: Unit) -> None:
        earlier = restored(self._record.settings[unit.settings])
        repeat = _repeat_of(unit)
        data, examples = self._examples_read_by(unit)
        settings = self._with_present_context(self._carrier.review.settings(unit, earlier, data))
        inputs = {role: self._keys[key] for role, key in unit.inputs.items()}
        fed = settings
        is_read_as_given = examples is not None and not self._earlier_units[unit.inputs["data"]].inputs
        if examples and is_read_as_given and (unit.kind == "train" or "reference.of" in settings):
            fed = without_group_names(settings, examples.groups)
            if not unit.code and is_built_in_target(settings.get("trainer._target_", "trainers.lora.LoraTrainer")):
                settings = fed
                inputs["data"] = self._add_unnamed_data(self._earlier_units[unit.inputs["data"]], examples)
        elif not unit.inputs and (stored := self._carrier.examples_of(unit.key)):
            fed = dict.fromkeys(settings, stored[1].digest_without_names)

        fault = self._carrier.review.fault(unit, earlier, data, self._earlier.is_first_release)
        self._keys[unit.key] = key = self._add(unit, settings, inputs, repeat, fault)
        stream = self._streams.name(unit.kind, fed, inputs, repeat)
        self._streams.add(key, stream)
        for name, seed in self._earlier_seeds(unit, fed, inputs, repeat, stream).items():
            if not fault:
                self._carrier.streams.setdefault(name, seed)

    def _add(self, unit: Unit, settings: KeyedSettings, inputs: dict[str, str], repeat: int, fault: str | None) -> str:
        """Add an earlier unit under these settings and inputs, with its attempts unless it has a fault."""
        digest = short_digest(settings)
        key = key_of(unit.kind, digest, inputs, repeat)
        code, reads = self._plug_ins.of_unit(unit, settings)
        self._settings[digest] = redacted(settings)
        self._units[key] = present = Unit(unit.kind, key, unit.name, inputs, digest, code)
        attempts = self._carrier.listing.attempts_of(unit.key)
        if attempts and fault:
            self._carrier.left_behind[key] = fault
        elif attempts and self._carrier.earlier_keys.setdefault(key, unit.key) == unit.key:
            for attempt in attempts:
                is_new = (key, attempt.path) not in self._carrier.attempts
                if is_new and (carried := self._carried(attempt, unit, present, reads)):
                    self._carrier.attempts[key, attempt.path] = carried
        return key

    def _add_unnamed_data(self, unit: Unit, examples: Examples) -> str:
        """Add a data set once more, as built-in trainers now know it: without its groups' names."""
        settings = {"data": examples.digest_without_names}
        key = self._add(unit, settings, {}, 0, None)
        self._streams.add(key, self._streams.name(unit.kind, settings, {}, 0))
        return key

    def _carried(self, attempt: Attempt, unit: Unit, present: Unit, reads: Reads) -> Attempt | None:
        """None for an attempt that was made with other code than this run's."""
        listing = self._carrier.listing
        if manifest := listing.manifest(attempt):
            outputs = manifest.inputs
        elif self._ledger.is_ready(unit):
            outputs = {role: used.outputs for role, used in self._ledger.inputs_of(unit).items()}
        else:
            return None
        if attempt.inputs != digest_of_inputs(outputs, unit.code):
            return None
        if unit.code and was_edited_meanwhile(attempt, listing):
            return None
        flaw = ""
        if unit.kind == "judge":
            read = (parent for key in unit.inputs.values() for parent in listing.attempts_of(key))
            replies = [parent for parent in read if parent.outputs in outputs.values()]
            flaw = flaw_of_scores(self._record.settings[unit.settings], replies, listing)
        inputs = digest_of_inputs(outputs, present.code)
        return replace(attempt, key=present.key, inputs=inputs, carried_reads=reads, flaw=flaw)

    def _earlier_seeds(
        self, unit: Unit, fed: KeyedSettings, inputs: Mapping[str, str], repeat: int, own_stream: str
    ) -> dict[str, int]:
        """The seeds that a unit's streams had, by the names that these have now."""
        earlier = self._record.settings[unit.settings]
        if unit.kind == "train":
            first_inputs = {role: key for role, key in unit.inputs.items() if role not in (PAUSED, REFERENCE)}
            whole_run = key_of(unit.kind, self._earlier_digest(earlier, without="rung"), first_inputs, repeat)
            return {self._streams.of_training(fed, inputs, repeat): derive_seed(earlier["seed"], "train", whole_run)}
        if unit.kind == "generate":
            decoding = self._earlier_digest(earlier, without="items")
            seed = derive_seed(earlier["seed"], "generate", *unit.inputs.values(), decoding, repeat)
            self._generations[unit.key] = self._streams.of_generation(fed, inputs, repeat), seed
            return dict([self._generations[unit.key]])
        if unit.kind == "judge":
            replies = self._earlier_units[unit.inputs["replies"]]
            generation, generation_seed = self._generations[replies.key]
            judging = {name: value for name, value in earlier.items() if not name.startswith(("suite", "items"))}
            pass_seed = derive_seed(generation_seed, "judge", self._earlier_digest(judging), repeat)
            block_seed = derive_seed(self._record.settings[replies.settings]["seed"], "judge", unit.key)
            return {own_stream: block_seed, self._streams.of_judge_pass(fed, generation, repeat): pass_seed}
        return {}

    def _earlier_digest(self, settings: KeyedSettings, without: str = "") -> str:
        """The digest that the run gave a part of a unit's settings. It hashed them before it flattened them."""
        part = {name: value for name, value in settings.items() if name != without}
        return self._earlier_digests.get(short_digest(part), "")

    def _examples_read_by(self, unit: Unit) -> tuple[Path, Examples] | tuple[None, None]:
        stored = self._carrier.examples_of(unit.inputs["data"]) if "data" in unit.inputs else None
        return stored or (None, None)

    def _with_present_context(self, settings: KeyedSettings) -> KeyedSettings:
        keyed_by = settings.get("model.revision"), settings.get("model.context_tokens")
        if keyed_by not in self._contexts:
            return settings
        settings = {name: value for name, value in settings.items() if name != "model.context_tokens"}
        if self._contexts[keyed_by]:
            settings["model.context_tokens"] = self._contexts[keyed_by]
        return settings

    def _candidate(self, candidate: CandidateRecord) -> CandidateRecord:
        given = [replace(record, key=record.key and self._keys[record.key]) for record in candidate.given]
        return replace(candidate, checkpoints=[self._keys[key] for key in candidate.checkpoints], given=given)


def _respelled_contexts(earlier: _EarlierRun) -> dict[tuple[Any, Any], int | None]:
    """923743a went on keying units by a shorter context that had cut nothing. This gives the one that was asked for."""
    models = [setup.get("model") or {} for setup in earlier.config.get("candidates", {}).values()]
    asked = [(model.get("revision"), model.get("context_tokens")) for model in models]
    contexts = {}
    for revision, length in reversed(asked):
        keyed_by = revision, earlier.plan.get("earlier_contexts", {}).get(f"{revision} {length}")
        if keyed_by[1] and keyed_by not in asked:
            contexts[keyed_by] = length
    return contexts


def _repeat_of(unit: Unit) -> int:
    """A unit's seed, generation or judge pass, which only its key holds."""
    for count in range(_MOST_REPEATS):
        for repeat in (count, _FRESH_SEEDS + count):
            if key_of(unit.kind, unit.settings, unit.inputs, repeat) == unit.key:
                return repeat
    return 0
