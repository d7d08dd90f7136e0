"""Acting on the report's winner: what `export` copies out of a results folder, and what `clean` keeps."""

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
from sweeps.store import CandidateRecord, Step


class NoWinnerError(InputError):
    """The report names no winner."""


@dataclass(frozen=True)
class Decision:
    """A report's winner, for the commands that act on it."""

    candidate: CandidateRecord
    step: object
    conclusion: str
    analysis: Analysis
    passed: list[ScoredCheckpoint]
    """The checkpoints that pass every gate."""

    @property
    def in_the_running(self) -> set[str]:
        """The candidates that could be the best in any metric, pass the gates, or still lack runs."""
        names = {self.candidate.name, *(checkpoint.candidate.name for checkpoint in self.passed)}
        if self.analysis.choice:
            names.update(self.analysis.choice.contenders)
        for estimate in self.analysis.estimates:
            is_unfinished = estimate.absent and not estimate.diverged
            if (estimate.near_best or is_unfinished) and not estimate.of.slice:
                names.add(estimate.candidate)
        return names


def export(
    results: Results,
    name: str,
    destination: Path,
    seed: int | None = None,
    step: int | None = None,
    question: Question | None = None,
) -> str:
    """Copy a candidate's checkpoint, verified, to a new or empty folder. Returns a sentence on what was copied."""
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
    chosen_step = _step_to_export(candidate, step, decision)
    diverged = diverged_seeds(results).get(candidate.name, frozenset())
    finished = [index for index, key in enumerate(candidate.checkpoints) if key in results.done]
    if not finished:
        raise InputError(f"{candidate.name} has no finished checkpoint. `sweeps status` says why.")
    if seed is None:
        seed = _default_seed(results, candidate, chosen_step, finished, diverged, decision)
    if seed not in finished:
        raise InputError(f"{candidate.name} has no finished seed {seed}. It has: {short_list(finished, 20)}.")
    try:
        on_files = _copy_out(StoredCheckpoint(results, candidate, seed, chosen_step), destination)
    except OSError as error:
        raise InputError(f"cannot write to {destination}: {error}") from error

    seeds = counted(len(candidate.checkpoints), "seed")
    exported = candidate.name
    if candidate.seeds != [None]:
        exported += f", seed {seed} of {seeds},"
    if chosen_step is not None:
        exported += f" at step {chosen_step}"
    sentences = [f"Exported {exported} to {destination}."]
    if decision:
        sentences.append(decision.conclusion)
    if diverged:
        sentences.append(f"{len(diverged)} of its {seeds} diverged.")
    sentences += on_files
    ended = diverged.union(map(str, finished))
    if unfinished := len(candidate.checkpoints) - len(ended):
        sentences.append(f"{unfinished} of its seeds did not finish.")
    if candidate.on_tuned_base:
        sentences.append("It is an adapter of the tuned base: export base too.")
    return " ".join(sentences)


def _step_to_export(candidate: CandidateRecord, asked: int | None, decision: Decision | None) -> Step | None:
    """The step that was asked for, or else the winner's, or else the last."""
    if asked is not None and asked not in candidate.steps:
        steps = short_list(candidate.steps or ["last"], 20)
        raise InputError(f"{candidate.name} has no checkpoint at step {asked}. It has: {steps}.")
    if not candidate.steps:
        return None
    wanted = asked or (decision and decision.step)
    return next((step for step in candidate.steps if step == wanted), candidate.steps[-1])


def _default_seed(
    results: Results,
    candidate: CandidateRecord,
    step: Step | None,
    finished: list[int],
    diverged: frozenset[str],
    decision: Decision | None,
) -> int:
    """The first finished seed that did not diverge, passes the gates, and has not been deleted.

    The best seed would mostly be the luckiest one.
    """
    passed = decision.passed if decision else []
    passing_seeds = {entry.seed or 0 for entry in passed if entry.candidate == candidate and entry.step == step}

    def drawbacks(seed: int) -> tuple[bool, bool, bool]:
        is_freed = results.conditions[candidate.checkpoints[seed]].is_freed
        return str(seed) in diverged, seed not in passing_seeds, is_freed

    return min(finished, key=drawbacks)


def _copy_out(checkpoint: StoredCheckpoint, destination: Path) -> list[str]:
    """Copy its files, and what measures found about it. Returns sentences on those."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    nearby = destination if destination.exists() else destination.parent
    with tempfile.TemporaryDirectory(prefix=".sweeps-", dir=nearby) as scratch:
        copy = Path(scratch)
        checkpoint.copy_to(copy)
        sentences = _write_dictionary(copy) if Dictionary.is_in(copy) else []
        findings = findings_of(checkpoint.results, checkpoint.candidate.name, checkpoint.seed, checkpoint.step)
        for measure, finding in findings.items():
            file_name = re.sub(r"[^A-Za-z0-9_-]", "_", measure) + ".json"
            (copy / file_name).write_text(json.dumps(finding, indent=2))
            sentences.append(f"{measure}: {finding.get('summary', 'see its file.')}")
        destination.mkdir(exist_ok=True)  # only now, so that a damaged checkpoint leaves nothing there
        for entry in copy.iterdir():
            shutil.move(entry, destination)
    return sentences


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
    sentences = conclusions_of(analysis, panel.design) or [f"No candidate has a score for {panel.design.objective}."]
    if gated:
        sentences.insert(0, gate_conclusion(gated))
    conclusion = " ".join(sentences)
    winner = analysis.winner
    if not winner:
        raise NoWinnerError(f"there is no best candidate. {conclusion}")
    return Decision(_named(results, winner.candidate), winner.of.step, conclusion, analysis, passing(gated))


def _write_dictionary(folder: Path) -> list[str]:
    """Save an SAE's decoder directions as dictionary.npy. Returns a sentence if some are left out."""
    dictionary = Dictionary.read(folder)
    np.save(folder / "dictionary.npy", dictionary.leading_atoms)
    kept = len(dictionary.leading_atoms)
    atoms = len(dictionary.atoms)
    return [f"dictionary.npy has the first {kept:,} of its {atoms:,} atoms."] if kept < atoms else []
