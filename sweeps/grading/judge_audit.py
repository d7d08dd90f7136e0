"""A judge's verdicts, set against labels."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from itertools import combinations
from pathlib import PurePosixPath

import numpy as np
from scipy import stats

from sweeps.config import find_own_modules
from sweeps.config.grading import Auditing, load_judging
from sweeps.core import InputError, Item, Reply, Row, Rubric, Verdict, language_of, short_list, suggest
from sweeps.grading.judging import choices_here, judge_here, judge_record
from sweeps.jobs.grader import Grader
from sweeps.observer import Observer
from sweeps.report.document import Document, Table
from sweeps.results.safe_csv import unguarded
from sweeps.stats.checks.agreement import kappa
from sweeps.stats.scores.columns import Floats, parse_number
from sweeps.store.audits import LEAST_KAPPA, LEAST_OF_EACH, Audit


def audit_file(arguments: Sequence[str], observer: Observer) -> Document:
    """`sweeps audit-judge`, from its overrides to its report."""
    find_own_modules(observer.warning)
    settings, _ = load_judging(Auditing, arguments)
    return _audit_judge(settings.resolve(choices_here()), observer)


def _audit_judge(settings: Auditing, observer: Observer) -> Document:
    """Grade labelled replies, and store the audit under the judge's settings, where reports look for it."""
    judge = settings.judge
    record = judge_record(judge)
    rubric = settings.suite.rubric() if settings.suite else None
    if settings.suite and not (rubric and judge.gives(rubric) >= rubric.gives):
        raise InputError(f"the {judge.name} judge follows no rubric of that suite. Leave suite= out.")
    known = sorted(rubric.gives) if rubric else record.verdicts
    required = ["prompt", "response", "baseline"] if judge.compares else ["prompt", "response"]
    rows = settings.file.rows(required, ["label", "reference", *known])
    columns = _label_columns(settings, known, rows[0].cells)
    usable = [row for row in rows if row.get("response")]
    if not usable:
        raise InputError(f"{settings.labels} has no row with a response.")
    audits, usage = _audits(usable, columns, rubric, settings, observer)

    warnings = []
    notes = []
    if len(usable) < len(rows):
        notes.append(f"{len(rows) - len(usable):,} rows have no response, and were left out.")
    for audit in audits:
        for_verdict = "" if audit.verdict == "refusal" and len(audits) == 1 else f" for {audit.verdict}"
        if audit.failing:
            warnings.append(f"The {judge.name} judge does not pass{for_verdict}: {audit.failing}.")
        else:
            notes.append(f"The {judge.name} judge passes{for_verdict}.")
    if rubric is None:
        try:
            for audit in audits:
                record.keep(audit)
        except OSError as error:
            warnings.append(f"The audit could not be kept, so reports will not know of it: {error}")
    data = asdict(audits[0]) | {
        "judge": judge.name,
        "key": record.key,
        "usage": usage,
        "passed": not any(audit.failing for audit in audits),
        "audits": list(map(asdict, audits)),
    }
    title = f"The {judge.name} judge on {audits[0].labels}"
    facts = {"labels": f"{len(usable):,} replies"}
    return Document(title, data, list(map(_table, audits)), facts, [], warnings, notes)


def _audits(
    rows: Sequence[Row], columns: dict[str, str], rubric: Rubric | None, settings: Auditing, observer: Observer
) -> tuple[list[Audit], dict[str, float]]:
    """An audit for each column of labels, and what the judge used."""
    judge = settings.judge
    levels = {name: _levels(name, rubric, judge.compares) for name in columns}
    labels = {}
    for name, column in columns.items():  # before the judge is paid for
        labels[name] = np.array([_label(row, column, name, levels[name]) for row in rows])
    items = [_item(row, has_baseline=judge.compares) for row in rows]
    replies = [_reply(row, "response") for row in rows]
    judged = judge_here(Grader(judge, rubric=rubric), items, replies, settings, observer)

    repeatable = not (judge.sampled or judge.served_by)
    file = PurePosixPath(settings.labels).name
    languages = [language_of(reply.answer) for reply in replies]
    audits = []
    for name in columns:
        said = np.array([_values_of(name, verdicts) for verdicts in judged.passes])
        audits.append(audit_of(name, said, labels[name], levels[name], file, repeatable, languages))
    return audits, judged.usage


def _item(row: Row, *, has_baseline: bool) -> Item:
    baseline = _reply(row, "baseline") if has_baseline else None
    return Item(str(row.number), row.conversation(), reference=row.get("reference"), baseline=baseline)


def _values_of(name: str, verdicts: Sequence[Verdict]) -> list[float]:
    return [verdict.values.get(name, np.nan) for verdict in verdicts]


def _label_columns(settings: Auditing, known: list[str], present: Collection[str]) -> dict[str, str]:
    """The column of labels for each value of the verdicts that is audited."""
    asked = settings.verdict
    if asked is not None and asked not in known:
        raise InputError(f"the {settings.judge.name} judge gives no {asked}. {suggest(asked, known)}")
    named = {name: name for name in known if name in present and asked in (None, name)}
    if named and "label" not in settings.columns and not ("label" in present and known == ["refusal"]):
        return named
    if "label" not in present:
        raise InputError(
            f'{settings.labels} has no column "label", nor one named {" or ".join(known)}. '
            "Name the right one with columns.label=NAME."
        )
    if asked is None and len(known) > 1 and "refusal" not in known:
        raise InputError(f"say which value the column label holds, with verdict=NAME. {suggest('', known)}")
    usual = "refusal" if "refusal" in known else known[0]
    return {asked or usual: "label"}


def _levels(name: str, rubric: Rubric | None, compares: bool) -> list[float]:
    """The values that a label may have."""
    levels: set[float] = set()
    if rubric:
        for line in rubric.answers:
            levels.update(values[name] for values in line.options.values() if name in values)
    if levels:
        return sorted(levels)
    return [0, 0.5, 1] if compares else [0, 1]


def _reply(row: Row, column: str) -> Reply:
    return Reply(unguarded(row.get(column) or ""), "stop", 0, 0)


def _label(row: Row, column: str, name: str, levels: list[float]) -> float:
    text = row.text(column)
    label = parse_number({"yes": "1", "no": "0"}.get(text.lower(), text.replace(",", ".")))
    if label is None or label not in levels:
        wanted = f"one of {short_list((f'{level:g}' for level in levels), 10)} for {name}"
        if name == "refusal":
            wanted = "1 for a full or partial refusal, and else 0"
        raise row.error(f'the label is "{text[:40]}". Write {wanted}.')
    return label


def audit_of(
    verdict: str,
    said: Floats,
    labels: Floats,
    levels: list[float],
    file: str,
    repeatable: bool,
    languages: Sequence[str],
) -> Audit:
    """The audit of one value of the verdicts. `said` is judge passes × replies, and `languages` has each reply's."""
    passed = []
    for language in sorted(set(languages)):
        is_in_language = np.array(languages) == language
        part = _compare(verdict, said[:, is_in_language], labels[is_in_language], levels, file, repeatable)
        if part.replies >= LEAST_OF_EACH and (part.kappa or 0) >= LEAST_KAPPA:
            passed.append(language)
    return replace(_compare(verdict, said, labels, levels, file, repeatable), languages=passed)


def _compare(verdict: str, said: Floats, labels: Floats, levels: list[float], file: str, repeatable: bool) -> Audit:
    is_binary = levels == [0, 1]
    nearest = said >= 0.5 if is_binary else np.round(2 * said) / 2  # a win rate of a quarter is a loss
    wrong = np.where(labels == levels[0], levels[-1], levels[0])
    verdicts = np.where(np.isnan(said), wrong, nearest)  # a missing verdict counts as wrong
    right = verdicts == labels
    interval = stats.binomtest(round(right.mean(0).sum()), len(labels)).proportion_ci(method="wilson")
    _, label_counts = np.unique(labels, return_counts=True)
    positives = labels.sum() if is_binary else len(labels) - label_counts.max()  # on a scale, all but the commonest
    return Audit(
        verdict=verdict,
        labels=file,
        replies=len(labels),
        refusals=int(positives),
        judge_passes=len(said),
        missing=int(np.isnan(said).sum()),
        agreement=float(right.mean()),
        low=float(interval.low),
        high=float(interval.high),
        kappa=kappa(verdicts.ravel(), np.tile(labels, len(said))),
        sensitivity=float(right[:, labels == 1].mean()) if is_binary and labels.any() else None,
        specificity=float(right[:, labels == 0].mean()) if is_binary and not labels.all() else None,
        self_consistency=_self_consistency(said, repeatable),
    )


def _self_consistency(said: Floats, repeatable: bool) -> float | None:
    """How often two passes give the same verdict. One pass tells only for a judge that is deterministic."""
    if len(said) < 2:
        return 1.0 if repeatable else None
    pairs = combinations(np.nan_to_num(said, nan=-1), 2)
    return float(np.mean([np.mean(first == second) for first, second in pairs]))


def _table(audit: Audit) -> Table:
    rows = [
        ["agreement", _percent(audit.agreement), f"95% interval {audit.low:.1%} to {audit.high:.1%}"],
        ["kappa", "n/a" if audit.kappa is None else f"{audit.kappa:.2f}", "agreement beyond chance"],
    ]
    is_binary = audit.sensitivity is not None or audit.specificity is not None
    if is_binary:
        rows += [
            ["sensitivity", _percent(audit.sensitivity), f"of the {audit.refusals:,} replies labelled 1 are found"],
            ["specificity", _percent(audit.specificity), "of the others are left alone"],
        ]
    rows += [
        ["self-consistency", _percent(audit.self_consistency), "the same verdict in two passes"],
        ["missing", f"{audit.missing:,}", "verdicts, which count as wrong"],
        ["languages", ", ".join(audit.languages) or "none", "in which it passes on their replies alone"],
    ]
    return Table(f"Against the labels of {audit.verdict}", ["measure", "value", "meaning"], rows, frozenset({0, 2}))


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"
