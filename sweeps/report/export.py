"""Copying one checkpoint out of a results folder."""

import shutil
import tempfile
from pathlib import Path

from sweeps.core.errors import InputError, counted, some, suggest
from sweeps.report.build import panel_of
from sweeps.report.results import Results
from sweeps.stats import Question, analyze_panel
from sweeps.stats.comparisons import best_of
from sweeps.stats.panel import resolve_metric
from sweeps.store import CandidateRecord, fetch
from sweeps.store.layout import CHECKPOINT


def export(results: Results, name: str, destination: Path, seed: int | None = None) -> str:
    """Copy a candidate's checkpoint, verified, to a new or empty folder. Returns a sentence on what was copied.

    The default is the first finished seed. The seed with the best score would mostly be the luckiest one.
    """
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} already exists and is not an empty folder. Name a new one.")
    candidate, why = _best(results) if name == "best" else (_named(results, name), "")
    finished = {index: results.done[key] for index, key in enumerate(candidate.checkpoints) if key in results.done}
    if not finished:
        raise InputError(f"{candidate.name} has no finished checkpoint. `sweeps status` says why.")
    seed = min(finished) if seed is None else seed
    if seed not in finished:
        raise InputError(f"{candidate.name} has no finished seed {seed}. It has: {some(finished, 20)}.")
    with tempfile.TemporaryDirectory(prefix="sweeps-") as scratch:
        outputs = fetch(results.run.folder, finished[seed], Path(scratch))
        try:
            shutil.copytree(outputs / CHECKPOINT, destination, dirs_exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to {destination}: {error}") from error
    which = f", seed {seed} of {counted(len(candidate.checkpoints), 'seed')}," if candidate.origin == "trained" else ""
    why += " It is an adapter of the tuned base: export base too." * candidate.on_tuned_base
    return f"Exported {candidate.name}{which} to {destination}.{why}"


def _named(results: Results, name: str) -> CandidateRecord:
    candidates = {candidate.name: candidate for candidate in results.record.candidates}
    if name not in candidates:
        raise InputError(f"there is no candidate called {name}. {suggest(name, [*candidates, 'best'])}")
    if not candidates[name].checkpoints:
        raise InputError(f"{name} is the model {candidates[name].model} as it is, so there is nothing to export.")
    return candidates[name]


def _best(results: Results) -> tuple[CandidateRecord, str]:
    record = results.record
    metrics = [(None, name) for name in record.composites] + [(one.suite, one.metric.name) for one in record.metrics]
    objective = resolve_metric(record.objective, metrics, "objective") if record.objective else metrics[0]
    exportable = {candidate.name: candidate for candidate in record.candidates if candidate.origin != "base"}
    estimates = [] if results.scores.empty else analyze_panel(panel_of(results, Question()), must_pair=False).estimates
    scored = [
        one
        for one in estimates
        if (one.of.suite, one.of.metric.name) == objective and one.candidate in exportable and one.mean is not None
    ]
    if not scored:
        raise InputError(f"no candidate with a checkpoint has a score for {objective[1]}.")
    best = best_of(scored)
    rivals = [one.candidate for one in scored if one.near_best and one is not best]
    doubt = f", but cannot be told from {some(rivals)}" if rivals else ""
    return exportable[best.candidate], f" It has the best mean {best.of}{doubt}."
