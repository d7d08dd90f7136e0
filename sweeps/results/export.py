"""Copying one checkpoint out of a results folder."""

import json
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sweeps.core import Dictionary, InputError, counted, short_list, suggest
from sweeps.results.checkpoints import StoredCheckpoint, findings_of
from sweeps.results.gates import ScoredCheckpoint, gate_conclusion, gated_checkpoints, passing, passing_steps
from sweeps.results.panels import diverged_seeds, objective_of, panel_of
from sweeps.results.reading import Results
from sweeps.stats import Analysis, Question, analyze_panel
from sweeps.stats.analysis.conclusions import conclusions_of
from sweeps.store import CandidateRecord


class NoWinnerError(InputError):
    """The report names no winner."""


@dataclass(frozen=True)
class Decision:
    """A report's winner, for the commands that act on it."""

    candidate: CandidateRecord
    step: object
    said: str
    """The report's conclusion."""
    analysis: Analysis
    passed: list[ScoredCheckpoint]
    """The checkpoints that pass every gate."""

    @property
    def in_the_running(self) -> set[str]:
        """The candidates that could be the best in any metric, pass the gates, or still lack runs."""
        estimates = (estimate for estimate in self.analysis.estimates if not estimate.of.slice)
        names = {one.candidate for one in estimates if one.near_best or (one.absent and not one.diverged)}
        names |= {checkpoint.candidate.name for checkpoint in self.passed}
        return names.union([self.candidate.name], self.analysis.choice.contenders if self.analysis.choice else ())


def export(
    results: Results,
    name: str,
    destination: Path,
    seed: int | None = None,
    step: int | None = None,
    question: Question | None = None,
) -> str:
    """Copy a candidate's checkpoint, verified, to a new or empty folder. Returns a sentence on what was copied.

    The default is the first finished seed that passes the gates and did not diverge.
    The best seed would mostly be the luckiest one.
    """
    results.record.require_ended()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} already exists and is not an empty folder. Name a new one.")
    if question and (question.objective or question.constraints) and name != "best":
        raise InputError("--objective and --constraint say which candidate is the best, so they go with best.")
    try:
        decision = decide(results, question or Question()) if name == "best" else None
    except NoWinnerError as error:
        raise InputError(f"{error} To export one all the same, give its name in place of best.") from None
    candidate = decision.candidate if decision else _named(results, name)
    best_step = decision and decision.step
    diverged = diverged_seeds(results).get(candidate.name, frozenset())
    why = f" {decision.said}" if decision else ""
    if diverged:
        why += f" {len(diverged)} of its {counted(len(candidate.checkpoints), 'seed')} diverged."
    if step is not None and step not in candidate.steps:
        raise InputError(
            f"{candidate.name} has no checkpoint at step {step}. It has: {short_list(candidate.steps or ['last'], 20)}."
        )
    last_step = candidate.steps[-1] if candidate.steps else None
    at = next((known for known in candidate.steps if known == (step or best_step)), last_step)
    finished = [index for index, key in enumerate(candidate.checkpoints) if key in results.done]
    if not finished:
        raise InputError(f"{candidate.name} has no finished checkpoint. `sweeps status` says why.")
    if seed is None:
        freed = {index for index in finished if results.conditions[candidate.checkpoints[index]].is_freed}
        passed = (
            {one.seed or 0 for one in decision.passed if (one.candidate, one.step) == (candidate, at)}
            if decision
            else ()
        )
        seed = min(finished, key=lambda index: (str(index) in diverged, index not in passed, index in freed))
    if seed not in finished:
        raise InputError(f"{candidate.name} has no finished seed {seed}. It has: {short_list(finished, 20)}.")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".sweeps-", dir=destination if destination.exists() else destination.parent
        ) as scratch:
            copy = Path(scratch)
            StoredCheckpoint(results, candidate, seed, at).copy_to(copy)
            why += _write_dictionary(copy) if Dictionary.is_in(copy) else ""
            for measure, found in findings_of(results, candidate.name, seed, at).items():
                file_name = re.sub(r"[^A-Za-z0-9_-]", "_", measure) + ".json"
                (copy / file_name).write_text(json.dumps(found, indent=2))
                why += f" {measure}: {found.get('summary', 'see its file.')}"
            destination.mkdir(exist_ok=True)  # only now, so that a damaged checkpoint leaves nothing there
            for entry in copy.iterdir():
                shutil.move(entry, destination)
    except OSError as error:
        raise InputError(f"cannot write to {destination}: {error}") from error
    which = f", seed {seed} of {counted(len(candidate.checkpoints), 'seed')}," if candidate.seeds != [None] else ""
    if unfinished := len(candidate.checkpoints) - len({*map(str, finished)} | diverged):
        why += f" {unfinished} of its seeds did not finish."
    which += f" at step {at}" if at is not None else ""
    why += " It is an adapter of the tuned base: export base too." if candidate.on_tuned_base else ""
    return f"Exported {candidate.name}{which} to {destination}.{why}"


def _named(results: Results, name: str) -> CandidateRecord:
    candidates = {candidate.name: candidate for candidate in results.record.candidates}
    if name not in candidates:
        raise InputError(f"there is no candidate called {name}. {suggest(name, [*candidates, 'best'])}")
    if any(not given.key for given in candidates[name].given):
        raise InputError(f"{name} is made of your own whole models, which stay where they are.")
    if not candidates[name].checkpoints:
        raise InputError(f"{name} is the model {candidates[name].model} as it is, so there is nothing to export.")
    return candidates[name]


def decide(results: Results, question: Question) -> Decision:
    """The decision of the report that asks this question. Raises InputError if its winner has no checkpoint."""
    if results.scores.empty:
        raise NoWinnerError(f"no candidate has a score for {objective_of(results.record)[1]}.")
    gated = gated_checkpoints(results)
    panel = panel_of(results, question, passing=passing_steps(gated))
    analysis = analyze_panel(panel, must_pair=False)
    said = " ".join(conclusions_of(analysis, panel.design)) or f"No candidate has a score for {panel.design.objective}."
    if gated:
        said = f"{gate_conclusion(gated)} {said}"
    if not analysis.winner:
        raise NoWinnerError(f"there is no best candidate. {said}")
    return Decision(_named(results, analysis.winner.candidate), analysis.winner.of.step, said, analysis, passing(gated))


def _write_dictionary(folder: Path) -> str:
    """Save an SAE's decoder directions as dictionary.npy. Returns a sentence if some are left out."""
    dictionary = Dictionary.read(folder)
    np.save(folder / "dictionary.npy", dictionary.leading_atoms)
    kept, atoms = len(dictionary.leading_atoms), len(dictionary.atoms)
    return f" dictionary.npy has the first {kept:,} of its {atoms:,} atoms." if kept < atoms else ""
