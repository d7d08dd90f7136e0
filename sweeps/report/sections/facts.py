"""What a run used, and what its units had to say."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from sweeps.core import InputError, counted, short_list
from sweeps.models.tokenized import tells_of_loss
from sweeps.primitives.reasoning import split_reply
from sweeps.primitives.records import CUT_OFF
from sweeps.report.document import Table
from sweeps.report.wording import duration
from sweeps.results import Results, busy_seconds, levels_of
from sweeps.results.frames import reply_tables
from sweeps.store import CHOOSING, DamagedRunError, RunRecord, in_flow_order
from sweeps.store.audits import JudgeRecord

_MOST_REASONS = 5
_MOST_SAMPLED_BLOCKS = 24
_MOSTLY = 0.8
_OF_ONE_FOLDER = ("out=", "retry_missing=", "retrain=")


def facts_of(results: Results) -> dict[str, str]:
    record = results.record

    def distinct(values: Iterable[str | None]) -> str:
        return ", ".join(dict.fromkeys(filter(None, values)))

    repeats = []
    for level in ("seed", "generation", "judge_pass"):
        if indices := {getattr(slot, level) for slot in record.slots if not slot.purpose} - {None}:
            repeats.append(counted(len(indices), level.replace("_", " ")))
    paid = [usage for usage in usage_of(results).values() if "cost" in usage]
    tokens = sum(usage["prompt_tokens"] + usage["new_tokens"] for usage in paid)
    has_tuned_base = any(candidate.origin == "base" and candidate.checkpoints for candidate in record.candidates)
    tuned = ", tuned first" if has_tuned_base else ""
    facts = {
        "model": distinct(candidate.model for candidate in record.candidates) + tuned,
        "engine": distinct(candidate.engine for candidate in record.candidates),
        "judge": distinct(slot.judge for slot in record.slots),
        "repeats": " × ".join(repeats),
        "cost": f"{sum(usage['cost'] for usage in paid):,.4g} for {tokens:,.0f} tokens" if paid else "",
    }
    return {name: text for name, text in facts.items() if text}


def levels_of_all(results: Results, swept: Mapping[str, Mapping[str, str]]) -> Mapping[str, Mapping[str, str]]:
    """The swept settings. Where a named candidate leaves one alone, the experiment's own value is filled in."""
    keys = dict.fromkeys(key for own in swept.values() for key in own)
    if all(len(own) == len(keys) for own in swept.values()):
        return swept
    try:
        configs = results.run.config.get("candidates", {})
    except DamagedRunError:
        return swept
    used = {name: levels_of(configs.get(name, {})) | dict(own) for name, own in swept.items()}
    return {name: {key: own[key] for key in keys if own.get(key, "null") != "null"} for name, own in used.items()}


def usage_of(results: Results) -> dict[str, dict[str, float]]:
    """Tokens and their cost, for generating and for judging."""
    totals: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(int))
    for manifest in results.manifests.values():
        for name, amount in manifest.usage.items():
            totals[manifest.kind][name] += amount
    return {kind: dict(usage) for kind, usage in totals.items()}


def cost_table(results: Results) -> Table:
    """The time, tokens and price of the units that the run uses, whenever they were computed."""
    manifests = results.manifests.values()
    kinds = in_flow_order(manifest.kind for manifest in manifests)
    units = {kind: [manifest for manifest in manifests if manifest.kind == kind] for kind in kinds}
    usage = [usage_of(results).get(kind, {}) for kind in units]
    columns = [
        ("kind", kinds),
        ("units", [f"{len(group):,}" for group in units.values()]),
        ("worker time", [duration(busy_seconds(group)) for group in units.values()]),
        ("prompt tokens", [f"{used['prompt_tokens']:,.0f}" if used else "" for used in usage]),
        ("new tokens", [f"{used['new_tokens']:,.0f}" if used else "" for used in usage]),
        ("price", [f"{used['cost']:,.4g}" if "cost" in used else "" for used in usage]),
    ]
    return Table.of("Cost", columns, {"kind"}).about("cost").as_detail()


def command_of(record: RunRecord) -> str:
    """The command that repeats the run in a new folder. Empty for the run of a promotion record."""
    arguments = [text for text in record.arguments if not text.lstrip("+").startswith(_OF_ONE_FOLDER)]
    has_experiment = any(text.lstrip("+").startswith("experiment=") for text in arguments)
    return shlex.join(["sweeps", "run", *arguments]) if has_experiment else ""


def short_path(location: str) -> str:
    """A folder as it would be typed from the working folder."""
    return location.removeprefix(f"{Path.cwd()}/")


def missing_values(results: Results) -> dict[str, Counter[str]]:
    """The number of missing replies, verdicts and scores, by reason."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for key in sorted({slot.key for slot in results.record.slots if slot.suite} & results.manifests.keys()):
        manifest = results.manifests[key]
        what = {"generate": "replies", "judge": "verdicts"}.get(manifest.kind, "scores")
        for reason, count in manifest.missing.items():
            counts["scores" if reason == CUT_OFF else what][reason] += count
    return {what: reasons for what, reasons in counts.items() if reasons}


def missing_notes(reasons: Counter[str], what: str = "verdicts") -> list[str]:
    commonest = reasons.most_common(_MOST_REASONS)
    notes = [f"{count:,} of the {what} are missing: {why}." for why, count in commonest]
    others = reasons.total() - sum(count for _, count in commonest)
    return [*notes, f"{others:,} more of the {what} are missing, for other reasons."] if others else notes


def audit_warnings(results: Results, judges: Iterable[JudgeRecord]) -> list[str]:
    """A warning for each judge that has passed no audit on replies like this run's."""
    warnings = (judge.warning(_sampled_answers(results, judge.name)) for judge in judges)
    return list(dict.fromkeys(filter(None, warnings)))


def audit_notes(judges: Iterable[JudgeRecord]) -> list[str]:
    return list(dict.fromkeys(filter(None, (judge.note() for judge in judges))))


def _sampled_answers(results: Results, judge: str) -> Iterator[str]:
    """The first block of answers of some candidates on the suites that a judge graded."""
    graded = sorted(
        {(slot.suite, slot.candidate) for slot in results.record.slots if slot.suite and slot.judge == judge}
    )
    for suite, candidate in graded[:: len(graded) // _MOST_SAMPLED_BLOCKS + 1]:
        with suppress(InputError):  # the run that computes a damaged block again says so
            for block in islice(reply_tables(results, [candidate], [suite], ["response"]), 1):
                yield from (split_reply(text)[1] for text in block["response"].to_pylist())


def unparsed_warnings(results: Results) -> list[str]:
    """A warning for each suite that finds an answer in next to none of some candidate's replies."""
    counts: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    for slot in results.record.slots:
        if slot.kind == "judge" and slot.suite and (manifest := results.manifests.get(slot.key)):
            counts[slot.suite][slot.candidate][0] += manifest.unparsed
            counts[slot.suite][slot.candidate][1] += slot.items or 0
    return [warning for suite, by_candidate in counts.items() for warning in unparsed_warning(suite, by_candidate)]


def unparsed_warning(suite: str, counts: Mapping[str, Sequence[int]]) -> list[str]:
    """`counts` holds each candidate's unparsed replies, and all its replies."""
    shares = {name: unparsed / replies for name, (unparsed, replies) in counts.items() if unparsed}
    if worst := [f"{share:.0%} of {name}'s replies" for name, share in shares.items() if share >= _MOSTLY]:
        return [
            f"{suite}: no answer could be parsed from {short_list(worst)}, which count as wrong. "
            "Read some with sweeps samples, and check the scoring and decoding.max_new_tokens."
        ]
    return []


def unit_notes(results: Results) -> list[str]:
    owners: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for slot in results.record.slots:
        if slot.purpose != CHOOSING and (manifest := results.manifests.get(slot.key)):
            for note in manifest.notes:
                owners[note][slot.purpose or slot.candidate] = None
    return [f"{short_list(names, 5)}: {note}" for note, names in owners.items()]


def data_warnings(results: Results) -> list[str]:
    """Those that the plan recorded, and those on rows that only a run could make, such as a recipe's."""
    of_runs = [note for manifest in results.manifests.values() for note in manifest.notes if tells_of_loss(note)]
    return list(dict.fromkeys(results.warnings + of_runs))
