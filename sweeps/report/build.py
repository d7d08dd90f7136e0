"""The report of a results folder, or of scores made elsewhere."""

import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from sweeps.report.best import best_candidate, findings_of, objective_of
from sweeps.report.contexts import ContextViews
from sweeps.report.document import Document
from sweeps.report.facts import facts_of, missing_notes, missing_verdicts, unit_notes, usage_of
from sweeps.report.formats import to_json, to_markdown
from sweeps.report.health import health_of, health_table
from sweeps.report.overview import overview_tables
from sweeps.report.published_files import read_published
from sweeps.report.results import Results
from sweeps.report.selection import SelectionView
from sweeps.report.tables import agreement_table, analysis_tables, legend, noise_tables, replication_tables
from sweeps.stats import Analysis, Design, Panel, Question, ScoreTable, analyze_panel
from sweeps.stats.agreement import between_judges
from sweeps.stats.frames import parse_composites
from sweeps.stats.published import check_published

_MOST_ROWS = 60
"""A longer report opens with an overview, and a terminal then shows little else."""


def report_of_results(results: Results, question: Question, published: str | None = None) -> Document:
    record = results.record
    if results.scores.empty:
        panel, analysis = None, Analysis([], [], [], [], [])
        report = Document(record.experiment, analysis.to_dict(), [])
    else:
        panel = panel_of(results, question)
        analysis = analyze_panel(panel, must_pair=False)
        report = _report(record.experiment, panel, analysis, published, objective_of(record))
    judges, agreement = [judge.refreshed() for judge in record.judges], between_judges(results.scores)
    facts, gaps, notes = facts_of(results), results.gaps(), record.notes + unit_notes(results)
    warnings = report.warnings + list(dict.fromkeys(filter(None, (judge.warning() for judge in judges))))
    views, chosen = ContextViews.of(results, panel), SelectionView.of(record, panel)
    warnings, gaps = warnings + views.warnings + chosen.warnings, gaps + chosen.gaps
    notes += missing_notes(missing_verdicts(results))
    best = best_candidate(record, analysis.estimates)
    findings = findings_of(results, best.candidate.name, 0, best.estimate.of.step) if best else {}
    data = (
        facts
        | views.data
        | chosen.data
        | {
            "best": best and best.candidate.name,
            "findings": findings,
            "warnings": warnings,
            "notes": report.data["notes"] + notes,
            "incomplete": bool(gaps),
            "gaps": gaps,
            "health": health_of(results.replies, ["candidate", "suite"]),
            "judges": [asdict(judge) for judge in judges],
            "judge_agreement": [asdict(pair) for pair in agreement],
            "usage": usage_of(results),
        }
    )
    tables = [*report.tables]
    tables += [] if results.replies.empty else [health_table(results.replies)]
    tables += [agreement_table(agreement)] if agreement else []
    conclusions = [f"{name}: {found['summary']}" for name, found in findings.items() if "summary" in found]
    conclusions = ([str(best), *conclusions] if conclusions else []) + chosen.conclusions + views.conclusions
    tables += views.tables + chosen.tables
    return Document(report.title, report.data | data, tables, facts, gaps, warnings, report.notes + notes, conclusions)


def report_of_panel(title: str, panel: Panel, published: str | None = None, *, must_pair: bool = True) -> Document:
    """`published` is the location of a published table to check."""
    return _report(title, panel, analyze_panel(panel, must_pair=must_pair), published, None)


def _report(
    title: str, panel: Panel, analysis: Analysis, published: str | None, objective: tuple[str | None, str] | None
) -> Document:
    owned, noise, extra = list(analysis_tables(analysis)), list(noise_tables(analysis)), {}
    tables = [table for _, table in owned]
    is_scattered = any(of.context or of.step is not None for of, _ in owned)  # over many small tables
    if (is_scattered or sum(len(table.rows) for table in tables) > _MOST_ROWS) and len({of for of, _ in owned}) > 2:
        question = panel.question
        leading = [of for of, _ in owned if objective in (None, (of.suite, of.metric.name))]
        main = leading[0] if leading and (objective is None or len(set(leading)) == 1) else None
        asked = bool(question.by or question.compare)
        tables = [replace(one, is_detail=not asked and (of != main or "all pairs" in one.title)) for of, one in owned]
        tables = [*overview_tables(analysis.estimates, panel.design.candidates), *tables]
        noise = [replace(one, is_detail=is_scattered or len(one.rows) > _MOST_ROWS / 4) for one in noise]
    if published:
        figures, unknown = read_published(published, analysis.estimates)
        replication = check_published(panel, analysis.estimates, figures)
        tables += replication_tables(replication)
        analysis = replace(analysis, warnings=analysis.warnings + unknown)
        extra["against"] = {name: [one.to_dict() for one in found] for name, found in vars(replication).items()}
    notes = legend(analysis) + analysis.notes
    return Document(title, analysis.to_dict() | extra, tables + noise, warnings=analysis.warnings, notes=notes)


def save_report(results: Results) -> Document:
    """Build the report, and keep it and the table of scores with the run's record."""
    scores = io.BytesIO()
    results.scores.to_parquet(scores, index=False)
    results.run.write("scores.parquet", scores.getvalue())
    report = report_of_results(results, Question())
    results.run.write("report.json", to_json(report))
    results.run.write("report.md", to_markdown(report))
    return report


def panel_of(results: Results, question: Question) -> Panel:
    record = results.record
    metrics = {(entry.suite, entry.metric.name): entry.metric for entry in record.metrics}
    table = ScoreTable(results.scores, lambda suite, name, *_: metrics[str(suite), name], results.run.folder.location)
    swept = [one for one in record.candidates if one.origin != "base"] or record.candidates
    design = Design(
        candidates=[one.name for one in record.candidates],
        baselines={one.name: one.baseline for one in record.candidates if one.baseline},
        untrained=frozenset(one.name for one in record.candidates if one.origin == "base"),
        given=frozenset(one.name for one in record.candidates if one.origin == "given"),
        settings={one.name: dict(_levels(one.overrides)) for one in swept},
        composites=parse_composites(record.composites),
        metrics=list(metrics),
        contexts=list(dict.fromkeys(slot.context for slot in record.slots if slot.context)),
    )
    return Panel(table, design, question)


def _levels(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            yield from _levels(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)
