"""The report of a results folder, or of scores made elsewhere."""

import shlex
from dataclasses import asdict, replace
from typing import Any

from sweeps.importers.published import read_published
from sweeps.report.document import Document, Subject, Table
from sweeps.report.sections import facts
from sweeps.report.sections.ablation import Levels, ablation_tables, choice_tables
from sweeps.report.sections.facts import data_warnings
from sweeps.report.sections.gates import ContextViews
from sweeps.report.sections.health import cut_off_warnings, health_of, health_table
from sweeps.report.sections.metric_tables import (
    agreement_table,
    analysis_tables,
    legend,
    noise_tables,
    replication_tables,
)
from sweeps.report.sections.next_steps import Commands, next_steps, reading_step
from sweeps.report.sections.provenance import made_with, mix_notes, mix_warnings
from sweeps.report.sections.search_outcome import SelectionView
from sweeps.report.sections.what_mattered import mattered_tables, optimum_sentences, tuned_tables
from sweeps.results import Results, panel_of
from sweeps.results.checkpoints import findings_of
from sweeps.results.gates import gated_checkpoints, passing_steps
from sweeps.results.labelling import read_labels
from sweeps.results.provenance import provenance_of
from sweeps.stats import Analysis, Panel, Question, Reference, analyze_panel
from sweeps.stats.analysis.conclusions import conclusions_of
from sweeps.stats.checks.agreement import between_judges
from sweeps.stats.checks.published import check_published

_MOST_ROWS = 60
"""The rows beyond which a terminal shows little but the ablation table."""
_MOST_CANDIDATES = 14
"""With more, it shows only that table and what mattered."""


def report_of_results(
    results: Results, question: Question, published: str | None = None, labels: str | None = None
) -> Document:
    """`published` is the location of a published table to check, and `labels` that of a file of human labels."""
    record = results.record
    gated = gated_checkpoints(results)
    if results.scores.empty:
        panel, analysis = None, Analysis([], [], [], [], [])
        report = Document(record.experiment, analysis.to_dict(), [], is_large=len(record.candidates) > _MOST_CANDIDATES)
    else:
        panel = panel_of(results, question, read_labels(results, labels) if labels else None, passing_steps(gated))
        analysis = analyze_panel(panel, must_pair=False)
        commands, levels = _commands(results, question), facts.levels_of_all(results, panel.design.settings)
        report = _report(record.experiment, panel, analysis, published, commands, levels)
    judges, agreement = [judge.refreshed() for judge in record.judges], between_judges(results.scores)
    views = ContextViews.of(results, panel, gated)
    chosen = SelectionView.of(record, panel, analysis.choice)
    run_facts = facts.facts_of(results)
    warnings = report.warnings + facts.audit_warnings(results, judges)
    warnings, lacking = warnings + views.warnings + chosen.warnings, results.lacking() + chosen.lacking
    provenance, missing = provenance_of(results), facts.missing_values(results)
    health = health_of(results.health, ["candidate", "suite"])
    warnings += mix_warnings(provenance) + facts.unparsed_warnings(results) + cut_off_warnings(results)
    warnings += data_warnings(results)
    notes = results.notes + facts.unit_notes(results) + facts.audit_notes(judges) + mix_notes(provenance)
    notes += [note for what, reasons in missing.items() for note in facts.missing_notes(reasons, what)]
    notes += ["retry_missing=true asks again for just what is missing."] if missing.keys() - {"scores"} else []
    has_own_checkpoint = {candidate.name for candidate in record.candidates if candidate.origin != "base"}
    best = analysis.winner if analysis.winner and analysis.winner.candidate in has_own_checkpoint else None
    findings = findings_of(results, best.candidate, 0, best.of.step) if best else {}

    conclusions = [*views.conclusions, *chosen.conclusions, *report.conclusions]
    if record.confirms:
        notes.insert(
            0, f"{record.confirms} has new seeds here. The luck of items that it was picked on stays in its mean."
        )
    conclusions += [f"{name}: {found['summary']}" for name, found in findings.items() if "summary" in found]
    data = {
        "conclusions": conclusions,
        "next_steps": [asdict(step) for step in report.next_steps],
        "best": best and best.candidate,
        "findings": findings,
        "warnings": warnings,
        "notes": report.data["notes"] + notes,
        "incomplete": bool(lacking),
        "lacking": lacking,
        "health": health,
        "judges": [asdict(judge) for judge in judges],
        "judge_agreement": [asdict(pair) for pair in agreement],
        "usage": facts.usage_of(results),
        "missing": {what: dict(reasons) for what, reasons in missing.items()},
        "made_with": provenance,
    }
    tables = [*report.tables]
    tables += [health_table(results.health)] if data["health"] else []
    tables += [agreement_table(agreement)] if agreement else []
    location = facts.short_path(results.run.folder.location)
    subject = report.subject and replace(report.subject, results=results, gated=views.gated)
    return replace(
        report,
        data=report.data | run_facts | views.data | chosen.data | data,
        tables=[*tables, *views.tables, *chosen.tables, facts.cost_table(results)],
        facts=run_facts,
        lacking=lacking,
        warnings=warnings,
        notes=report.notes + notes,
        conclusions=conclusions,
        next_steps=report.next_steps + reading_step(analysis, {row["suite"] for row in health}, location),
        subject=subject,
        command=facts.command_of(record),
        made_with=made_with(results, provenance),
    )


def report_of_panel(
    title: str, panel: Panel, published: str | None = None, *, must_pair: bool = True, file: str | None = None
) -> Document:
    """The report of scores from any source. `file` names them, if `sweeps advise` can read that."""
    return report_of_analysis(title, panel, analyze_panel(panel, must_pair=must_pair), published, file)


def report_of_analysis(
    title: str, panel: Panel, analysis: Analysis, published: str | None = None, file: str | None = None
) -> Document:
    commands = Commands(advise=["sweeps", "advise", file] if file else ())
    return _report(title, panel, analysis, published, commands, panel.design.settings)


def _commands(results: Results, question: Question) -> Commands:
    record, location = results.record, facts.short_path(results.run.folder.location)
    advise = ["sweeps", "advise", location]
    if record.selection or record.round or not (run := shlex.split(facts.command_of(record))):
        return Commands(advise=advise)
    if location != f"results/{record.experiment}":
        run.append(f"out={location}")
    flags = ["--objective", question.objective] if question.objective else []
    flags += [word for constraint in question.constraints for word in ("--constraint", constraint)]
    confirm = () if record.confirms else ["sweeps", "confirm", location, *flags]
    return Commands(
        run, confirm, advise, export=["sweeps", "export", location, "best", "DEST", *flags] if flags else ()
    )


def _report(
    title: str,
    panel: Panel,
    analysis: Analysis,
    published: str | None,
    commands: Commands,
    levels: Levels,
) -> Document:
    objective = analysis.choice.of if analysis.choice else None
    is_named = panel.question.objective or panel.design.objective
    tables, noise = _tables(panel, analysis, objective.reference if objective and is_named else None)
    asked = panel.question.by or panel.question.compare
    is_large = len(panel.design.candidates) > _MOST_CANDIDATES and not (asked or published)
    extra: dict[str, Any] = {}
    if published:
        figures, unknown = read_published(published, analysis.estimates)
        replication = check_published(panel, analysis.estimates, figures)
        tables += replication_tables(replication)
        analysis = replace(analysis, warnings=analysis.warnings + unknown)
        extra["published"] = {name: [entry.to_dict() for entry in found] for name, found in vars(replication).items()}
    ablation = ablation_tables(analysis, panel.design, levels, objective)
    summaries = [*mattered_tables(analysis), *tuned_tables(analysis, panel.design)]
    tables = [*tables, *choice_tables(analysis), *noise]
    return Document(
        title,
        analysis.to_dict() | extra,
        [*ablation, *summaries, *tables],
        warnings=analysis.warnings,
        notes=[*analysis.notes, *legend(analysis)] if is_large else [*legend(analysis), *analysis.notes],
        conclusions=[*conclusions_of(analysis, panel.design), *optimum_sentences(analysis)],
        next_steps=next_steps(panel, analysis, commands),
        subject=Subject(analysis.estimates, panel.design, objective, analysis=analysis),
        is_large=is_large,
    )


def _tables(panel: Panel, analysis: Analysis, objective: Reference | None) -> tuple[list[Table], list[Table]]:
    """The tables of the estimates, and those of their noise."""
    owned, noise = list(analysis_tables(analysis)), list(noise_tables(analysis))
    tables = [table for _, table in owned]
    is_scattered = any(of.context or of.step is not None for of, _ in owned)  # over many small tables
    if (is_scattered or sum(len(table.rows) for table in tables) > _MOST_ROWS) and len({of for of, _ in owned}) > 2:
        leading = [of for of, _ in owned if objective in (None, of.reference)]
        main = leading[0] if leading and (objective is None or len(set(leading)) == 1) else None
        asked = bool(panel.question.by or panel.question.compare)
        is_detail = [of != main or table.topic == "pairs" for of, table in owned]
        tables = [table.as_detail() if is_detail[n] and not asked else table for n, table in enumerate(tables)]
        noise = [replace(table, is_detail=is_scattered or len(table.rows) > _MOST_ROWS / 4) for table in noise]
    if not (panel.question.by or panel.question.compare):  # the ablation table has their means
        tables = [table.as_detail() if len(table.rows) > _MOST_ROWS else table for table in tables]
    return tables, noise
