"""The report of a results folder, or of scores made elsewhere."""

import io
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from sweeps.core.errors import counted, some
from sweeps.report.document import Document
from sweeps.report.formats import to_json, to_markdown
from sweeps.report.published_files import read_published
from sweeps.report.results import Results
from sweeps.report.tables import analysis_tables, legend, replication_tables
from sweeps.stats import Analysis, Design, Panel, Question, ScoreTable, analyze_panel
from sweeps.stats.frames import parse_composites
from sweeps.stats.published import check_published


def report_of_results(results: Results, question: Question, published: str | None = None) -> Document:
    facts, gaps, notes = _facts(results), results.gaps(), results.record.notes + _unit_notes(results)
    if results.scores.empty:
        report = Document(results.record.experiment, Analysis([], [], [], [], []).to_dict(), [])
    else:
        report = report_of_panel(results.record.experiment, panel_of(results, question), published, must_pair=False)
    data = report.data | {"notes": report.data["notes"] + notes, "incomplete": bool(gaps), "gaps": gaps} | facts
    return replace(report, data=data, facts=facts, gaps=gaps, notes=report.notes + notes)


def report_of_panel(title: str, panel: Panel, published: str | None = None, *, must_pair: bool = True) -> Document:
    """`published` is the location of a published table to check."""
    analysis = analyze_panel(panel, must_pair=must_pair)
    tables, extra = list(analysis_tables(analysis)), {}
    if published:
        figures, unknown = read_published(published, analysis.estimates)
        replication = check_published(panel, analysis.estimates, figures)
        tables += replication_tables(replication)
        analysis = replace(analysis, warnings=analysis.warnings + unknown)
        extra["against"] = {name: [one.to_dict() for one in found] for name, found in vars(replication).items()}
    notes = legend(analysis) + analysis.notes
    return Document(title, analysis.to_dict() | extra, tables, warnings=analysis.warnings, notes=notes)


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
    baselines = {one.name: one.baseline for one in record.candidates if one.baseline}
    is_base = {one.name for one in record.candidates if not one.checkpoints}
    swept = [one for one in record.candidates if one.checkpoints] or record.candidates
    design = Design(
        candidates=[one.name for one in record.candidates],
        baselines=baselines,
        untrained=frozenset(is_base),
        given=frozenset(one.name for one in record.candidates if one.checkpoints and not one.trained),
        settings={one.name: {key: _level(value) for key, value in one.overrides.items()} for one in swept},
        composites=parse_composites(record.composites),
        metrics=list(metrics),
    )
    return Panel(table, design, question)


def _level(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _facts(results: Results) -> dict[str, str]:
    record = results.record

    def distinct(values: Iterable[str | None]) -> str:
        return ", ".join(dict.fromkeys(filter(None, values)))

    repeats = []
    for level in ("seed", "generation", "judge_pass"):
        if indices := {getattr(slot, level) for slot in record.slots} - {None}:
            repeats.append(counted(len(indices), level.replace("_", " ")))
    facts = {
        "model": distinct(candidate.model for candidate in record.candidates),
        "engine": distinct(candidate.engine for candidate in record.candidates),
        "judge": distinct(slot.judge for slot in record.slots),
        "repeats": " × ".join(repeats),
    }
    return {name: text for name, text in facts.items() if text}


def _unit_notes(results: Results) -> list[str]:
    owners: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for slot in results.record.slots:
        if manifest := results.manifests.get(slot.key):
            for note in manifest.notes:
                owners[note][slot.candidate] = None
    return [f"{some(candidates)}: {note}" for note, candidates in owners.items()]
