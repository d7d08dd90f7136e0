"""A file of replies, scored by a suite."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from sweeps.config.grading import Grading
from sweeps.core import InputError, Item, Reply, Row, TableFile
from sweeps.data.files import formats
from sweeps.data.tables.notices import collecting_summaries, warnings_of
from sweeps.grading.judging import judge_here, judge_record
from sweeps.grading.responses import ENDING_COLUMNS, OWNERS, join, owner_of, replies_in, without_unknown_reasoning
from sweeps.jobs.grader import Grader
from sweeps.observer import Observer
from sweeps.planning.units.blocks import blocks_of, items_of
from sweeps.report import Document, report_of_panel
from sweeps.report.sections.health import missing_notes, unparsed_warning
from sweeps.stats import Panel, Question, ScoreTable, design_of

_OPTIONAL_COLUMNS = ("id", "prompt", "wrapper", *ENDING_COLUMNS, "error", *OWNERS)


def grade_replies(settings: Grading, name: str, question: Question, observer: Observer) -> Document:
    suite, file = settings.suite, settings.file
    judge = settings.judge if suite.needs_judge else None
    if judge and judge.compares:
        raise InputError(f"the {judge.name} judge needs the baseline's replies too, so it grades only in a sweep.")
    grader = Grader.of("the suite", suite, judge)
    with collecting_summaries() as tables:
        wanted = [item for block in blocks_of(items_of("the suite", suite), suite.limit) for item in block.items]
    rows = _with_batch_columns(file).rows(["response"], _OPTIONAL_COLUMNS)
    joined, warnings = join(rows, suite.items(), wanted)
    items, replies, owners = _one_reply_each(joined)
    candidates = [str(owner["candidate"]) for owner in owners]
    replies, about_marks = without_unknown_reasoning(replies, candidates, is_judged=judge is not None)
    judged = judge_here(grader, items, replies, settings, observer)

    whose = {"suite": name, "judge": judge and judge.name}
    reasons = Counter(verdict.reason for verdicts in judged.passes for verdict in verdicts if verdict.reason)
    scores = [
        score | whose | owner | {"judge_pass": number}
        for number, verdicts in enumerate(judged.passes)
        for owner, of_reply in zip(owners, grader.scores(items, replies, verdicts, reasons), strict=True)
        for score in of_reply
    ]
    metrics = {metric.name: metric for metric in grader.metrics}
    table = ScoreTable(pd.DataFrame(scores), lambda _, metric, *__: metrics[metric], file.path)
    design = replace(design_of(table), metrics=[(name, metric) for metric in metrics])
    report = report_of_panel(settings.responses, Panel(table, design, question), must_pair=False)

    unparsed = defaultdict(list)
    for candidate, item, reply in zip(candidates, items, replies, strict=True):
        unparsed[candidate].append(grader.is_unparsed(item, reply))
    warnings += unparsed_warning(name, {owner: (sum(flags), len(flags)) for owner, flags in unparsed.items()})
    warnings[:0] = warnings_of(tables) + about_marks
    lost = Counter(reply.missing for reply in replies if reply.missing)
    notes = grader.notes(name) + missing_notes(lost, "replies") + missing_notes(+reasons)
    if judge:
        record = judge_record(judge)
        warnings += filter(None, [record.warning(reply.answer for reply in replies)])
        notes += filter(None, [record.note()])
    data = {"warnings": report.warnings + warnings, "notes": report.data["notes"] + notes, "usage": judged.usage}
    return replace(report, data=report.data | data, warnings=report.warnings + warnings, notes=report.notes + notes)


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


def _one_reply_each(joined: Sequence[tuple[Item, Row]]) -> tuple[list[Item], list[Reply], list[dict[str, str | None]]]:
    """Each reply with its item, and its candidate, seed and generation. A row may hold several generations."""
    by_row = [replies_in(row) for _, row in joined]
    has_several = any(len(own) > 1 for own in by_row)
    items = []
    replies = []
    owners = []
    for (item, row), own in zip(joined, by_row, strict=True):
        for place, reply in enumerate(own, 1):
            owner = owner_of(row)
            if has_several:
                owner["generation"] = f"{owner['generation'] or ''}#{place}"
            items.append(item)
            replies.append(reply)
            owners.append(owner)
    return items, replies, owners
