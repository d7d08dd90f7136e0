"""What a run used and cost, what its units were made with, and what they had to say."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from sweeps.core import counted, short_list
from sweeps.models.tokenized import tells_of_loss
from sweeps.primitives.records import model_names
from sweeps.report.document import Section, Table
from sweeps.report.wording import duration
from sweeps.results import Results, busy_seconds, levels_of
from sweeps.results.checkpoints import findings_of
from sweeps.results.provenance import Provenance
from sweeps.stats import Winner
from sweeps.store import CHOOSING, DamagedRunError, Manifest, RunRecord, in_flow_order
from sweeps.store.environment import SERVED

_OF_ONE_FOLDER = ("out=", "retry_missing=", "retrain=")

_MOST_VALUES_LISTED = 6


def run_section(results: Results) -> Section:
    """The notes of the plan and of the units, and what is not done."""
    notes = []
    if confirmed := results.record.confirms:
        notes.append(f"{confirmed} has new seeds here. The luck of items that it was picked on stays in its mean.")
    notes += results.notes
    notes += _unit_notes(results)
    return Section(notes=notes, lacking=results.lacking())


def provenance_section(provenance: Provenance) -> Section:
    return Section(warnings=mix_warnings(provenance), notes=mix_notes(provenance), data={"made_with": provenance})


def data_section(results: Results) -> Section:
    """The plan's warnings on its data, and those on rows that only a run could make, such as a recipe's."""
    warnings = list(results.warnings)
    for manifest in results.manifests.values():
        warnings += filter(tells_of_loss, manifest.notes)
    return Section(warnings=list(dict.fromkeys(warnings)))


def cost_section(results: Results) -> Section:
    """The time, tokens and price of the units that the run uses, whenever they were computed."""
    by_kind: defaultdict[str, list[Manifest]] = defaultdict(list)
    for manifest in results.manifests.values():
        by_kind[manifest.kind].append(manifest)
    kinds = in_flow_order(by_kind)
    usage = _usage_of(results)
    amounts = [usage.get(kind, {}) for kind in kinds]
    columns = [
        ("kind", kinds),
        ("units", [f"{len(by_kind[kind]):,}" for kind in kinds]),
        ("worker time", [duration(busy_seconds(by_kind[kind])) for kind in kinds]),
        ("prompt tokens", [f"{used['prompt_tokens']:,.0f}" if used else "" for used in amounts]),
        ("new tokens", [f"{used['new_tokens']:,.0f}" if used else "" for used in amounts]),
        ("price", [f"{used['cost']:,.4g}" if "cost" in used else "" for used in amounts]),
    ]
    table = Table.of("Cost", columns, {"kind"}).about("cost").as_detail()
    facts = {}
    if paid := [used for used in usage.values() if "cost" in used]:
        tokens = sum(used["prompt_tokens"] + used["new_tokens"] for used in paid)
        facts["cost"] = f"{sum(used['cost'] for used in paid):,.4g} for {tokens:,.0f} tokens"
    return Section([table], facts=facts, data={"usage": usage, **facts})


def winner_section(results: Results, winner: Winner | None) -> Section:
    """The winner, if it has a checkpoint of its own, and what measures found about that beyond its scores."""
    with_checkpoint = {candidate.name for candidate in results.record.candidates if candidate.origin != "base"}
    if not winner or winner.candidate not in with_checkpoint:
        return Section(data={"best": None, "findings": {}})
    findings = findings_of(results, winner.candidate, 0, winner.of.step)
    summaries = [f"{measure}: {finding['summary']}" for measure, finding in findings.items() if "summary" in finding]
    return Section(conclusions=summaries, data={"best": winner.candidate, "findings": findings})


def levels_of_all(results: Results, swept: Mapping[str, Mapping[str, str]]) -> Mapping[str, Mapping[str, str]]:
    """The swept settings. Where a named candidate leaves one alone, the experiment's own value is filled in."""
    keys = dict.fromkeys(key for settings in swept.values() for key in settings)
    if all(len(settings) == len(keys) for settings in swept.values()):
        return swept
    try:
        configs = results.run.config.get("candidates", {})
    except DamagedRunError:
        return swept
    levels = {}
    for name, settings in swept.items():
        used = levels_of(configs.get(name, {})) | dict(settings)
        levels[name] = {key: used[key] for key in keys if used.get(key, "null") != "null"}
    return levels


def command_of(record: RunRecord) -> str:
    """The command that repeats the run in a new folder. Empty for the run of a promotion record."""
    arguments = [text for text in record.arguments if not text.lstrip("+").startswith(_OF_ONE_FOLDER)]
    has_experiment = any(text.lstrip("+").startswith("experiment=") for text in arguments)
    return shlex.join(["sweeps", "run", *arguments]) if has_experiment else ""


def repeating(record: RunRecord) -> str:
    """How to repeat a run from its folder alone, and the command that made it, which needs its project."""
    command = command_of(record)
    return command and f"sweeps run --from THIS_FOLDER out=NEW_FOLDER\n\n# Or, in its project:\n{command}"


def short_path(location: str) -> str:
    """A folder as it would be typed from the working folder."""
    path = location.removeprefix(f"{Path.cwd()}/")
    return f"./{path}" if path.startswith(("-", "'", '"')) else path


def _usage_of(results: Results) -> dict[str, dict[str, float]]:
    """Tokens and their cost, for generating and for judging."""
    totals: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(int))
    for manifest in results.manifests.values():
        for name, amount in manifest.usage.items():
            totals[manifest.kind][name] += amount
    return {kind: dict(usage) for kind, usage in totals.items()}


def _unit_notes(results: Results) -> list[str]:
    owners: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for slot in results.record.slots:
        manifest = results.manifests.get(slot.key)
        if manifest and slot.purpose != CHOOSING:
            for note in manifest.notes:
                owners[note][slot.purpose or slot.candidate] = None
    return [f"{short_list(names, 5)}: {note}" for note, names in owners.items()]


def mix_warnings(provenance: Provenance) -> list[str]:
    """A warning for each hosted model that has several names."""
    return [_mixture(fact, units) for fact, units in provenance.items() if _has_several_names(fact, units)]


def mix_notes(provenance: Provenance) -> list[str]:
    """A note for each other fact that varies. The analysis warns where one divides a comparison."""
    notes = []
    for fact, units in provenance.items():
        if len(units) > 1 and not _has_several_names(fact, units):
            notes.append(_mixture(fact, units))
    return notes


def made_with(results: Results, provenance: Provenance) -> str:
    try:
        commit = results.run.environment.get("git_commit")
    except DamagedRunError as error:
        sentences = [str(error)]
    else:
        sentences = [f"Every setting is in {results.run.path}/config.yaml."]
        if commit:
            sentences.append(f"Git commit {commit}.")
    facts = []
    for fact, units in provenance.items():
        label = f"{fact}:" if " " in fact else fact
        facts.append(f"{label} {' and '.join(units)}")
    if facts:
        sentences.append(f"The units were made with {', '.join(facts)}.")
    return " ".join(sentences)


def _has_several_names(fact: str, units: dict[str, int]) -> bool:
    return fact.startswith(SERVED) and len(model_names(units)) > 1


def _mixture(fact: str, units: dict[str, int]) -> str:
    """`units` is the number of units that have each value."""
    if fact.startswith(SERVED):
        subject = f"what the server gave as {fact.removeprefix(SERVED)}"
    elif fact.startswith("device"):
        subject = f"the {fact}"
    else:
        subject = f"versions of {fact}"
    values = [f"{value} ({counted(count, 'unit')})" for value, count in units.items()]
    return f"The table mixes {subject}: {', '.join(values[:_MOST_VALUES_LISTED])}."
