"""Whether the scores can be trusted: what the replies were like, the judges' audits, and what is missing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from typing import Any

import pandas as pd

from sweeps.core import InputError, short_list
from sweeps.primitives.reasoning import split_reply
from sweeps.primitives.records import CUT_OFF
from sweeps.report.document import Section, Table
from sweeps.results import Results
from sweeps.results.frames import as_rows, reply_tables
from sweeps.stats.checks.agreement import Agreement, between_judges
from sweeps.store import Manifest

_MOST_REASONS = 5
_MOST_SAMPLED_BLOCKS = 24
_MOSTLY = 0.8
_FLAWS = {"cut": "cut off", "empty": "empty", "looping": "looping", "identical": "identical"}
"""The heading of each flaw that a reply can have."""
_OUTPUTS = {"generate": "replies", "judge": "verdicts"}


def replies_section(results: Results) -> Section:
    replies = given_replies(results)
    if replies.empty:
        return Section(data={"health": []})
    replies = replies.assign(identical=_equals_first_generation(replies))
    table = _health_table(_summary(replies, ["candidate"]))
    return Section([table], data={"health": _summary(replies, ["candidate", "suite"])})


def given_replies(results: Results) -> pd.DataFrame:
    """The length and health of the replies that are not missing."""
    replies = results.health
    return replies[replies["missing"].ne(True)] if "missing" in replies else replies


def judges_section(results: Results) -> Section:
    """How far the judges agree, with a warning for each that has passed no audit on replies like this run's."""
    judges = [judge.refreshed() for judge in results.record.judges]
    warnings = [judge.warning(_sampled_answers(results, judge.name)) for judge in judges]
    notes = [judge.note() for judge in judges]
    agreements = between_judges(results.scores)
    return Section(
        tables=[_agreement_table(agreements)] if agreements else [],
        warnings=list(dict.fromkeys(filter(None, warnings))),
        notes=list(dict.fromkeys(filter(None, notes))),
        data={
            "judges": [asdict(judge) for judge in judges],
            "judge_agreement": [asdict(agreement) for agreement in agreements],
        },
    )


def missing_section(results: Results) -> Section:
    """The replies, verdicts and scores that are missing, and the replies in which no answer was found."""
    warnings = []
    for suite, counts in _counts_of_judged(results, lambda manifest: manifest.unparsed).items():
        warnings += unparsed_warning(suite, counts)
    for suite, counts in _counts_of_judged(results, lambda manifest: manifest.missing.get(CUT_OFF, 0)).items():
        warnings += _cut_off_warning(suite, counts)
    missing = _missing_values(results)
    notes = []
    for what, reasons in missing.items():
        notes += missing_notes(reasons, what)
    if missing.keys() - {"scores"}:
        notes.append("retry_missing=true asks again for just what is missing.")
    data = {"missing": {what: dict(reasons) for what, reasons in missing.items()}}
    return Section(warnings=warnings, notes=notes, data=data)


def missing_notes(reasons: Counter[str], what: str = "verdicts") -> list[str]:
    commonest = reasons.most_common(_MOST_REASONS)
    notes = [f"{count:,} of the {what} are missing: {why}." for why, count in commonest]
    others = reasons.total() - sum(count for _, count in commonest)
    if others:
        notes.append(f"{others:,} more of the {what} are missing, for other reasons.")
    return notes


def unparsed_warning(suite: str, counts: Mapping[str, Sequence[int]]) -> list[str]:
    """A warning if next to none of a candidate's replies has an answer. `counts` holds its unparsed ones, and all."""
    worst = [f"{share:.0%} of {name}'s replies" for name, share in _shares(counts).items() if share >= _MOSTLY]
    if not worst:
        return []
    return [
        f"{suite}: no answer could be parsed from {short_list(worst)}, which count as wrong. "
        "Read some with sweeps samples, and check the scoring and decoding.max_new_tokens."
    ]


def _cut_off_warning(suite: str, counts: Mapping[str, Sequence[int]]) -> list[str]:
    """A warning if scores are missing because replies met the token limit."""
    shares = _shares(counts)
    if not shares:
        return []
    most_first = sorted(shares, key=shares.__getitem__, reverse=True)
    whose = short_list(f"{100 * shares[name]:.3g}% of {name}'s" for name in most_first)
    return [
        f"{suite}: {whose} replies were cut off where their end could change a score, so those scores are "
        f"missing. Raise decoding.max_new_tokens, or the suite's own suites.{suite}.decoding.max_new_tokens. "
        "Only the replies that were cut off are then asked for again."
    ]


def _counts_of_judged(results: Results, count: Callable[[Manifest], int]) -> Mapping[str, Mapping[str, list[int]]]:
    """By suite and candidate: how many of the judged replies `count` finds, and how many there are."""
    counts: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    for slot in results.record.slots:
        if slot.kind == "judge" and slot.suite and slot.key in results.manifests:
            totals = counts[slot.suite][slot.candidate]
            totals[0] += count(results.manifests[slot.key])
            totals[1] += slot.items or 0
    return counts


def _shares(counts: Mapping[str, Sequence[int]]) -> dict[str, float]:
    return {name: count / replies for name, (count, replies) in counts.items() if count}


def _missing_values(results: Results) -> dict[str, Counter[str]]:
    """The number of missing replies, verdicts and scores, by reason."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    of_suites = {slot.key for slot in results.record.slots if slot.suite}
    for key in sorted(of_suites & results.manifests.keys()):
        manifest = results.manifests[key]
        for reason, count in manifest.missing.items():
            what = "scores" if reason == CUT_OFF else _OUTPUTS.get(manifest.kind, "scores")
            counts[what][reason] += count
    return counts


def _equals_first_generation(replies: pd.DataFrame) -> pd.Series:
    """Whether each reply of a later generation equals the first one's. NaN in the first generation."""
    same_prompt = replies.groupby(["candidate", "suite", "seed", "step", "context", "item"], dropna=False, sort=False)
    is_equal = replies["digest"] == same_prompt["digest"].transform("first")
    return is_equal.where(same_prompt.cumcount() > 0).astype(float)


def _summary(replies: pd.DataFrame, by: list[str]) -> list[dict[str, Any]]:
    summary = replies.groupby(by, sort=False).agg(
        replies=("item", "size"),
        mean_tokens=("new_tokens", "mean"),
        longest_tokens=("new_tokens", "max"),
        **{flaw: (flaw, "mean") for flaw in _FLAWS},
    )
    return as_rows(summary.reset_index())


def _health_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    columns = [
        ("candidate", [row["candidate"] for row in rows]),
        ("mean tokens", [f"{row['mean_tokens']:,.0f}" for row in rows]),
        ("longest", [f"{row['longest_tokens']:,}" for row in rows]),
    ]
    for flaw, heading in _FLAWS.items():
        columns.append((heading, ["" if row[flaw] is None else f"{row[flaw]:.0%}" for row in rows]))
    has_generations = any(row["identical"] is not None for row in rows)
    caption = "Identical: the same reply in another generation." if has_generations else ""
    return Table.of("Replies", columns, {"candidate"}, caption).about("background")


def _agreement_table(pairs: Sequence[Agreement]) -> Table:
    columns = [
        ("metric", [f"{pair.metric} on {pair.suite}" for pair in pairs]),
        ("judges", [" and ".join(pair.judges) for pair in pairs]),
        ("replies", [f"{pair.replies:,}" for pair in pairs]),
        ("agreement", [f"{pair.agreement:.1%}" for pair in pairs]),
        ("kappa", ["n/a" if pair.kappa is None else f"{pair.kappa:.2f}" for pair in pairs]),
    ]
    return Table.of("How far the judges agree", columns, {"metric", "judges"}).about("background")


def _sampled_answers(results: Results, judge: str) -> Iterator[str]:
    """The first block of answers of some candidates on the suites that a judge graded."""
    graded = {(slot.suite, slot.candidate) for slot in results.record.slots if slot.suite and slot.judge == judge}
    stride = len(graded) // _MOST_SAMPLED_BLOCKS + 1
    for suite, candidate in sorted(graded)[::stride]:
        with suppress(InputError):  # the run that computes a damaged block again says so
            for block in islice(reply_tables(results, [candidate], [suite], ["response"]), 1):
                yield from (split_reply(text)[1] for text in block["response"].to_pylist())
