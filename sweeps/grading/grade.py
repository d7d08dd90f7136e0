"""A file of replies, scored by a suite."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import pandas as pd

from sweeps.config.grading import Grading
from sweeps.core import InputError, Item, Reply, Row
from sweeps.core.errors import counted, some
from sweeps.grading.passes import judge_here
from sweeps.observer import Observer
from sweeps.plan.blocks import blocks_of, items_of
from sweeps.plan.grading import Grader
from sweeps.report import Document, report_of_panel
from sweeps.stats import Panel, Question, ScoreTable
from sweeps.stats.frames import design_of
from sweeps.store.audits import JudgeRecord

_OWNERS = ("candidate", "seed", "generation")


def grade_replies(settings: Grading, name: str, question: Question, observer: Observer) -> Document:
    suite, file = settings.suite, settings.file
    judge = settings.judge if any(metric.needs for metric in suite.metrics()) else None
    grader = Grader.of("the suite", suite, judge)
    wanted = [item for block in blocks_of(items_of("the suite", suite), suite.limit) for item in block.items]
    joined, warnings = _join(file.rows(["response"], ["id", "prompt", *_OWNERS]), suite.items(), wanted)
    items = [item for item, _ in joined]
    replies = [Reply(row.get("response") or "", "stop", 0, 0) for _, row in joined]
    judged = judge_here(grader, items, replies, settings, observer)

    whose = {"suite": name, "judge": judge and judge.name}
    scores = [
        score | whose | _owner(row) | {"judge_pass": number}
        for number, verdicts in enumerate(judged.passes)
        for (item, row), reply, verdict in zip(joined, replies, verdicts, strict=True)
        for score in grader.scores([item], [reply], [verdict])
    ]
    metrics = {metric.name: metric for metric in grader.metrics}
    table = ScoreTable(pd.DataFrame(scores), lambda _, metric, *__: metrics[metric], file.path)
    design = replace(design_of(table), metrics=[(name, metric) for metric in metrics])
    report = report_of_panel(settings.responses, Panel(table, design, question), must_pair=False)

    warnings += filter(None, [JudgeRecord.of(judge.name, judge).warning()] if judge else [])
    reasons = Counter(verdict.reason for verdicts in judged.passes for verdict in verdicts if verdict.reason)
    notes = grader.notes(name) + [f"{count:,} of the verdicts are missing: {why}." for why, count in reasons.items()]
    data = {"warnings": report.warnings + warnings, "notes": report.data["notes"] + notes, "usage": judged.usage}
    return replace(report, data=report.data | data, warnings=report.warnings + warnings, notes=report.notes + notes)


def _join(
    rows: Sequence[Row], items: Sequence[Item], wanted: Sequence[Item]
) -> tuple[list[tuple[Item, Row]], list[str]]:
    """By id where the suite knows it, and otherwise by prompt. Returns warnings about what did not join."""
    location = rows[0].location
    if not {"id", "prompt"} & rows[0].cells.keys():
        raise InputError(f'{location} needs a column "id" or "prompt", by which its replies are joined to the suite.')
    by_id, kept = {item.id: item for item in items}, {item.id for item in wanted}
    by_prompt: defaultdict[str, list[Item]] = defaultdict(list)
    for item in items:
        by_prompt[_spaced(item.messages[-1]["content"])].append(item)
    joined: dict[tuple[object, ...], tuple[Item, Row]] = {}
    strays = []
    for row in rows:
        prompt = _spaced(row.conversation()[-1]["content"]) if row.cells.get("prompt") else ""
        alike, named = by_prompt.get(prompt, []), by_id.get(row.get("id") or "")
        if named and alike and named not in alike:
            raise row.error(f'id "{named.id}" names another prompt in the suite. Correct or remove the ids.')
        if not named and len(alike) > 1:
            raise row.error(f"the suite has this prompt under the ids {some(one.id for one in alike)}. Give the id.")
        if (found := named or next(iter(alike), None)) is None:
            strays.append(row.number)
        elif (
            found.id in kept
            and (first := joined.setdefault((found.id, *_owner(row).values()), (found, row))[1]) is not row
        ):
            raise row.error(f"row {first.number} already answers this prompt. Tell them apart in a generation column.")
    if not joined:
        raise InputError(f"no row of {location} has the id or the prompt of one of the suite's items.")
    warnings = [f"{location}: no item of the suite matches {counted(len(strays), 'row')} ({some(strays)})."] * bool(
        strays
    )
    if unanswered := sorted(kept - {item.id for item, _ in joined.values()}):
        warnings.append(f"{location} has no reply to {counted(len(unanswered), 'item')} ({some(unanswered)}).")
    return list(joined.values()), warnings


def _owner(row: Row) -> dict[str, str | None]:
    owner = {name: row.get(name) for name in _OWNERS}
    return owner | {"candidate": owner["candidate"] or PurePosixPath(row.location).stem}


def _spaced(text: str) -> str:
    return " ".join(text.split())
