"""The report's winner, for the commands that act on it: what `export` copies, and what `clean` keeps."""

from dataclasses import dataclass

from sweeps.core import InputError
from sweeps.primitives.names import candidate_named
from sweeps.results.gates import ScoredCheckpoint, gate_conclusion, gated_checkpoints, passing, passing_steps
from sweeps.results.panels import objective_of, panel_of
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


def candidate_with_checkpoint(results: Results, name: str) -> CandidateRecord:
    candidates = {candidate.name: candidate for candidate in results.record.candidates}
    name = candidate_named(name, candidates, also=["best"])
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
    candidate = candidate_with_checkpoint(results, winner.candidate)
    return Decision(candidate, winner.of.step, conclusion, analysis, passing(gated))
