"""A results folder's report: the analysis, and what a reader must know about it."""

import io
from collections import defaultdict
from collections.abc import Iterable

from sweeps.core.errors import counted, some
from sweeps.report.document import Report
from sweeps.report.formats import to_json, to_markdown
from sweeps.report.results import Results
from sweeps.stats import analyze_scores


def build_report(results: Results) -> Report:
    record = results.record
    analysis = analyze_scores(
        results.scores,
        {(entry.suite, entry.metric.name): entry.metric for entry in record.metrics},
        {candidate.name: candidate.baseline for candidate in record.candidates if candidate.baseline},
    )
    return Report(
        title=record.experiment,
        analysis=analysis,
        facts=_facts(results),
        gaps=results.gaps(),
        notes=record.notes + _unit_notes(results),
        location=results.run.folder.location,
    )


def save_report(results: Results) -> Report:
    """Build the report, and keep it and the table of scores with the run's record."""
    report = build_report(results)
    scores = io.BytesIO()
    results.scores.to_parquet(scores, index=False)
    results.run.write("scores.parquet", scores.getvalue())
    results.run.write("report.json", to_json(report))
    results.run.write("report.md", to_markdown(report))
    return report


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
