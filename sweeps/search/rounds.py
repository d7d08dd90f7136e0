"""One round of a search: some candidates, with some number of repeats, on the dev items."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from sweeps.config import Candidate
from sweeps.core.contracts.suite import Split
from sweeps.results import Results, panel_of
from sweeps.stats import FAILED, Goal, Panel, Question, Size, Standing
from sweeps.store import Manifest, RunRecord, Selection, Suggestions


@dataclass(frozen=True)
class Round:
    """The candidates that a search wants evaluated next."""

    candidates: list[Candidate]
    name: str | None = None
    suggestions: Suggestions | None = None
    """The sampler's points that these candidates came from, to be saved before their units run."""
    selection: Selection | None = None
    """How the winner was chosen. Only the last round, which confirms the winner, has it."""


T = TypeVar("T")
Steps = Generator[Round, Results, T]
"""A part of a search: it yields rounds, is sent the results of each, and returns a T."""
Validate = Callable[[Sequence[Candidate]], RunRecord]
"""Plans candidates without running them, and raises InputError if they could not run."""


@dataclass
class Evaluator:
    """Evaluates candidates on the dev items, and keeps what all rounds so far have cost and lacked."""

    validate: Validate
    goal: Goal
    needs_baseline: bool
    baselines: dict[str, Candidate] = field(default_factory=dict)
    manifests: dict[str, Manifest] = field(default_factory=dict)
    lacking: dict[str, str] = field(default_factory=dict)
    """For each candidate that lacks a score, the reason."""

    def evaluate(
        self, name: str, candidates: Sequence[Candidate], suggestions: Suggestions | None = None
    ) -> Steps[tuple[Results, Panel | None]]:
        """Yield one round, and return its results and their scores."""
        if not self.needs_baseline:
            candidates = [replace(candidate, baseline=None) for candidate in candidates]
        everyone = in_split(self.with_baselines(candidates), "dev")
        results = yield Round(everyone, name, suggestions)
        self.manifests |= results.manifests
        for lack in results.lacking():
            for candidate in everyone:
                if lack.startswith(f"{candidate.name} lacks "):
                    self.lacking[candidate.name] = lack
        return results, None if results.scores.empty else panel_of(results, Question())

    def standings(self, panel: Panel | None, names: Sequence[str]) -> dict[str, Standing]:
        """How each candidate did. One with a failed seed fails, since its other seeds would make it look too good."""
        scored = {name: self.goal.standing(panel, name) for name in names if panel and name not in self.lacking}
        return dict.fromkeys(names, FAILED) | scored

    def with_baselines(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        wanted = {candidate.baseline for candidate in candidates} - {candidate.name for candidate in candidates}
        return [*(baseline for name, baseline in self.baselines.items() if name in wanted), *candidates]


def in_split(candidates: Sequence[Candidate], split: Split) -> list[Candidate]:
    """The candidates, evaluated only on the items of this split."""
    changed = []
    for candidate in candidates:
        suites = {name: suite.model_copy(update={"split": split}) for name, suite in candidate.setup.suites.items()}
        changed.append(replace(candidate, split=split, setup=candidate.setup.model_copy(update={"suites": suites})))
    return changed


def at_size(candidate: Candidate, size: Size) -> Candidate:
    """The candidate with this many seeds, generations and judge passes, and at most this many clusters of items."""
    setup = candidate.setup
    counts = {"seeds": size.seeds, "generations": size.generations, "judge_passes": size.judge_passes}
    limits = {name: min(suite.limit or size.clusters, size.clusters) for name, suite in setup.suites.items()}
    suites = {name: suite.model_copy(update={"limit": limits[name]}) for name, suite in setup.suites.items()}
    repeats = setup.repeats.model_copy(update=counts)
    return replace(candidate, setup=setup.model_copy(update={"repeats": repeats, "suites": suites}))
