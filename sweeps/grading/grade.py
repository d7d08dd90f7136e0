"""A file of replies, scored by a suite."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import pandas as pd

from sweeps.config import find_own_modules
from sweeps.config.grading import Grading, load_judging
from sweeps.core import InputError, Item, Reply, Row, TableFile, Verdict
from sweeps.data.files import formats
from sweeps.data.tables.notices import collecting_summaries, warnings_of
from sweeps.grading.judging import choices_here, judge_here, judge_record
from sweeps.grading.responses import ENDING_COLUMNS, OWNERS, join, owner_of, replies_in, without_unknown_reasoning
from sweeps.jobs.grader import Grader
from sweeps.observer import Observer
from sweeps.planning.units.blocks import blocks_of, items_of
from sweeps.report import Document, report_of_panel
from sweeps.report.sections.health import missing_notes, unparsed_warning
from sweeps.stats import Panel, Question, ScoreTable, design_of
from sweeps.stats.scores.score_table import MoreColumns

_OPTIONAL_COLUMNS = ("id", "prompt", "wrapper", *ENDING_COLUMNS, "error", *OWNERS)


@dataclass
class _Responses:
    """A file's replies, each with its item and with its candidate, seed and generation."""

    items: list[Item]
    replies: list[Reply]
    owners: list[dict[str, str | None]]

    @property
    def candidates(self) -> list[str]:
        return [str(owner["candidate"]) for owner in self.owners]


def grade_file(arguments: Sequence[str], question: Question, observer: Observer) -> Document:
    """`sweeps grade`, from its overrides to its report."""
    find_own_modules(observer.warning)
    settings, suite_name = load_judging(Grading, arguments)
    return _grade(settings.resolve(choices_here()), suite_name, question, observer)


def _grade(settings: Grading, suite_name: str, question: Question, observer: Observer) -> Document:
    judge = settings.judge if settings.suite.needs_judge else None
    if judge and judge.compares:
        raise InputError(f"the {judge.name} judge needs the baseline's replies too, so it grades only in a sweep.")
    grader = Grader.of("the suite", settings.suite, judge)
    responses, warnings = _read_responses(settings, is_judged=judge is not None)
    judged = judge_here(grader, responses.items, responses.replies, settings, observer)
    scores, missing_reasons = _scores(grader, responses, judged.passes)
    scores = scores.assign(suite=suite_name, judge=judge.name if judge else None)

    metrics = {metric.name: metric for metric in grader.metrics}
    columns = _item_columns(responses.items, scores)
    table = ScoreTable(scores, lambda _, metric, *__: metrics[metric], settings.file.path, more_columns=columns)
    design = replace(design_of(table), metrics=[(suite_name, metric) for metric in metrics])
    report = report_of_panel(settings.responses, Panel(table, design, question), must_pair=False)

    warnings += unparsed_warning(suite_name, _unparsed_counts(grader, responses))
    lost_replies = Counter(reply.missing for reply in responses.replies if reply.missing)
    notes = grader.notes(suite_name) + missing_notes(lost_replies, "replies") + missing_notes(missing_reasons)
    if judge:
        record = judge_record(judge)
        if audit_warning := record.warning(reply.answer for reply in responses.replies):
            warnings.append(audit_warning)
        if audit_note := record.note():
            notes.append(audit_note)
    data = {"warnings": report.warnings + warnings, "notes": report.data["notes"] + notes, "usage": judged.usage}
    return replace(report, data=report.data | data, warnings=report.warnings + warnings, notes=report.notes + notes)


def _read_responses(settings: Grading, *, is_judged: bool) -> tuple[_Responses, list[str]]:
    """The replies to the suite's items, and warnings about the suite's file and about theirs."""
    suite = settings.suite
    wanted: list[Item] = []
    with collecting_summaries() as summaries:
        for block in blocks_of(items_of("the suite", suite), suite.limit):
            wanted += block.items
    rows = _with_batch_columns(settings.file).rows(["response"], _OPTIONAL_COLUMNS)
    joined, join_warnings = join(rows, suite.items(), wanted)
    responses = _one_reply_each(joined)
    replies, mark_warnings = without_unknown_reasoning(responses.replies, responses.candidates, is_judged=is_judged)
    return replace(responses, replies=replies), warnings_of(summaries) + mark_warnings + join_warnings


def _scores(grader: Grader, responses: _Responses, passes: list[list[Verdict]]) -> tuple[pd.DataFrame, Counter[str]]:
    """A row for each score, and how many are missing for each reason."""
    reasons = Counter(verdict.reason for verdict in chain(*passes) if verdict.reason)
    rows = []
    for number, verdicts in enumerate(passes):
        scores_by_reply = grader.scores(responses.items, responses.replies, verdicts, reasons)
        for owner, scores in zip(responses.owners, scores_by_reply, strict=True):
            rows += [score | owner | {"judge_pass": number} for score in scores]
    return pd.DataFrame(rows), +reasons  # the plus drops reasons whose count fell to 0


def _item_columns(items: Sequence[Item], scores: pd.DataFrame) -> MoreColumns:
    """The other columns of the suite's file, to slice by."""

    def column(name: str) -> pd.Series:
        level_of = {item.id: item.columns.get(name) for item in items}
        return scores["item"].map(lambda part: level_of.get(part) or level_of.get(part.rpartition("#")[0]))

    return {name: partial(column, name) for name in sorted({name for item in items for name in item.columns})}


def _unparsed_counts(grader: Grader, responses: _Responses) -> dict[str, tuple[int, int]]:
    """For each candidate: in how many replies the suite finds no answer, and how many it has."""
    flags_by_candidate = defaultdict(list)
    for candidate, item, reply in zip(responses.candidates, responses.items, responses.replies, strict=True):
        flags_by_candidate[candidate].append(grader.is_unparsed(item, reply))
    return {candidate: (sum(flags), len(flags)) for candidate, flags in flags_by_candidate.items()}


def _with_batch_columns(file: TableFile) -> TableFile:
    """In a hosted service's batch file, `custom_id` is the item's id. Anthropic's has the response under `result`."""
    if formats.format_of(file.path) not in formats.JSON:
        return file
    headers = file.model_copy(update={"columns": {}}).headers(())
    if "custom_id" not in headers:
        return file
    usual = {"id": "custom_id"}
    if "result" in headers and "response" not in headers:
        usual["response"] = "result"
    return file.model_copy(update={"columns": usual | file.columns})


def _one_reply_each(joined: Sequence[tuple[Item, Row]]) -> _Responses:
    """A row may hold several generations."""
    replies_by_row = [replies_in(row) for _, row in joined]
    has_several = any(len(replies) > 1 for replies in replies_by_row)
    responses = _Responses([], [], [])
    for (item, row), replies in zip(joined, replies_by_row, strict=True):
        for place, reply in enumerate(replies, 1):
            owner = owner_of(row)
            if has_several:
                owner["generation"] = f"{owner['generation'] or ''}#{place}"
            responses.items.append(item)
            responses.replies.append(reply)
            responses.owners.append(owner)
    return responses
