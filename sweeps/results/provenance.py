"""What a results folder's units were made with: versions of libraries, devices and hosted models."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from sweeps.primitives.records import model_names
from sweeps.results.reading import Results
from sweeps.stats.confounds import BACKEND, MODEL_VERSION, Fact, Facts, merged
from sweeps.stats.design import ScoresOwner
from sweeps.store import DamagedRunError, Manifest, Run
from sweeps.store.environment import MODEL_LIBRARIES, SERVED

OWN_PACKAGE = "steady-sweeps"

Provenance = dict[str, dict[str, int]]
"""For each fact, such as a library's version, how many units have each value."""


def provenance_of(results: Results) -> Provenance:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    run_versions = _RunVersions(results)
    for key, manifest in results.manifests.items():
        made_with = manifest.made_with or run_versions.of(results.done[key].name, manifest)
        for name, values in made_with.items():
            # A judge may well run on another device than a trainer, so devices are counted within a kind.
            label = f"device to {manifest.kind}" if name == "device" else name
            counts[label].update(values)
    return {label: dict(sorted(values.items())) for label, values in counts.items()}


def facts_behind_scores(results: Results, reported: Sequence[Results]) -> dict[ScoresOwner, Facts]:
    """The facts that vary within the `reported` folders, for the scores of this one that rest on them."""
    by_unit = {key: _recorded_facts(manifest) for key, manifest in results.manifests.items()}
    ignored = set(results.record.ignore_differences) - {MODEL_VERSION}
    of_others = [manifest for other in reported if other is not results for manifest in other.manifests.values()]
    in_report = merged([*by_unit.values(), *map(_recorded_facts, of_others)])
    varying = {fact for fact, values in in_report.items() if len(values) > 1 and fact.name not in ignored}
    if not varying:
        return {}
    by_owner: defaultdict[ScoresOwner, list[Facts]] = defaultdict(list)
    for slot in results.record.slots:
        if slot.purpose and slot.kind != "train":
            continue  # a probe, or replies that another candidate is judged against
        facts = {fact: values for fact, values in by_unit.get(slot.key, {}).items() if fact in varying}
        by_owner[ScoresOwner(slot.candidate, slot.suite, slot.context, slot.judge)].append(facts)
    return {owner: merged(facts) for owner, facts in by_owner.items()}


def _recorded_facts(manifest: Manifest) -> Facts:
    """Our own version is not among them, since a change of ours that alters a result also alters its key."""
    facts: dict[Fact, frozenset[str]] = {}
    for name, values in manifest.made_with.items():
        if name.startswith(SERVED):
            facts |= _served_facts(manifest, name.removeprefix(SERVED), values)
        elif name != OWN_PACKAGE:
            facts[Fact(name, manifest.kind)] = frozenset(values)
    return facts


def _served_facts(manifest: Manifest, model: str, served_by: list[str]) -> Facts:
    for setting, address in manifest.settings.items():
        if setting.endswith("engine.base_url"):  # a sweep may well compare two servers of one model
            model = f"{model} at {address}"
    backends = {text.partition(" ")[2] for text in served_by} - {""}
    return {
        Fact(MODEL_VERSION, manifest.kind, model): frozenset(model_names(served_by)),
        Fact(BACKEND, manifest.kind, model): frozenset(backends),
    }


class _RunVersions:
    """The versions of a unit that recorded none, which are those in the environment of the run that made it."""

    def __init__(self, results: Results) -> None:
        self._folder = results.run.folder
        self._newest_first: list[Run] | None = None
        self._versions: dict[str, Mapping[str, object]] = {}

    def of(self, attempt_name: str, manifest: Manifest) -> dict[str, list[str]]:
        versions = self._of_run_before(attempt_name)
        names = [OWN_PACKAGE]
        has_precision = manifest.settings.get("model.precision") not in (None, "auto")
        if has_precision or manifest.kind in ("train", "measure"):
            names += MODEL_LIBRARIES
        return {name: [str(versions[name])] for name in names if versions.get(name)}

    def _of_run_before(self, attempt_name: str) -> Mapping[str, object]:
        """The names of runs and of attempts both begin with their time."""
        if self._newest_first is None:
            self._newest_first = list(Run.every(self._folder))
        run = next((run for run in self._newest_first if run.name <= attempt_name), None)
        if run is None:
            return {}
        if run.name not in self._versions:
            try:
                self._versions[run.name] = run.environment.get("versions") or {}
            except DamagedRunError:
                self._versions[run.name] = {}
        return self._versions[run.name]
