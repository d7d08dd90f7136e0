"""The entries of an analysis: estimates and differences."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, TypeVar

from sweeps.core import Metric

SOURCES = ("seed", "cluster", "item", "seed_x_cluster", "seed_x_item", "generation", "judge")
"""Where noise comes from."""

Verdict = Literal["better", "worse", "cannot tell", "no worse", "equivalent"]
"""The last two need a margin."""
HeldBack = Literal["missing values", "collapses", "lost runs", "made differently"]


@dataclass(frozen=True)
class Measurand:
    """What an estimate is of (the estimand): a metric under one suite, judge, step, context and slice.

    Scores of different measurands are never pooled.
    """

    metric: Metric
    suite: str | None = None
    judge: str | None = None
    step: int | str | None = None
    context: str | None = None
    slice: tuple[str, str] | None = None
    """A factor and one of its levels."""
    has_namesake: bool = field(default=False, compare=False)
    """Whether another suite gives a metric of this name, so that a reader must be told the suite."""

    def __hash__(self) -> int:
        """Measurands are the keys of most lookups, and the hash of a whole Metric is slow."""
        return hash((self.metric.name, self.suite, self.judge, self.step, self.context, self.slice))

    @property
    def reference(self) -> tuple[str | None, str]:
        """The suite and the metric's name, by which a config refers to it."""
        return self.suite, self.metric.name

    @property
    def full_name(self) -> str:
        """The metric as `suite.name`, or as `name` if it has no suite."""
        return f"{self.suite}.{self.metric.name}" if self.suite else self.metric.name

    def is_named(self, name: str) -> bool:
        return name in (self.metric.name, f"{self.suite}.{self.metric.name}")

    def at_step(self, step: int | str | None) -> "Measurand":
        return self if step == self.step else replace(self, step=step)

    @property
    def whole(self) -> "Measurand":
        """The measurand that it is a slice of, or else itself."""
        return replace(self, slice=None) if self.slice else self

    @property
    def progress(self) -> float:
        """A sort key for steps. A step with a name, such as `last`, comes after every number."""
        return math.inf if isinstance(self.step, str) else self.step or 0

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "has_namesake"}
        return fields | {"metric": self.metric.name, "slice": self.slice and dict([self.slice])}

    def title(self, others: Iterable["Measurand"]) -> str:
        """The measurand's name, with its judge if nothing else distinguishes it from one of the others."""
        has_namesake = any(str(other) == str(self) and other != self for other in others)
        return f"{self}, by the {self.judge} judge" if has_namesake else str(self)

    def __str__(self) -> str:
        parts = [f"{self.metric.name} in the suite {self.suite}" if self.has_namesake else self.metric.name]
        if self.step is not None:
            parts.append(f"step {self.step}")
        if self.context is not None:
            parts.append(f"context {self.context}")
        if self.slice:
            parts.append("=".join(self.slice))
        return ", ".join(parts)


@dataclass(frozen=True)
class Entry:
    of: Measurand

    def to_dict(self) -> dict[str, Any]:
        fields = {}
        for name, value in vars(self).items():
            if name == "of" or (name == "corrected" and value is None):
                continue
            fields[name] = asdict(value) if isinstance(value, _NESTED) else value
        return fields | self.of.to_dict()


AnyEntry = TypeVar("AnyEntry", bound=Entry)


def by_measurand(entries: Iterable[AnyEntry]) -> defaultdict[Measurand, list[AnyEntry]]:
    grouped = defaultdict(list)
    for entry in entries:
        grouped[entry.of].append(entry)
    return grouped


@dataclass(frozen=True)
class CorrectedMean:
    """A mean as people would have judged it."""

    mean: float
    low: float | None
    high: float | None
    labels: int


@dataclass(frozen=True)
class CorrectedDifference:
    diff: float
    low: float | None
    high: float | None
    p_adjusted: float | None
    verdict: Verdict


@dataclass(frozen=True)
class NeededRepeats:
    """What would give an 80% chance to decide a test, if the gap is as it was measured."""

    seeds: int | None
    """The number of seeds. None if the present ones will do, or more would not help."""
    items_times: int = 1
    """How many times the present items."""


@dataclass(frozen=True)
class Estimate(Entry):
    candidate: str
    mean: float | None = None
    se: float | None = None
    low: float | None = None
    high: float | None = None
    missing: int = 0
    missing_range: list[float] | None = None
    """The mean if every missing value were as low as it can be, and as high."""
    components: dict[str, float | None] = field(default_factory=lambda: dict.fromkeys(SOURCES))
    """The variance that each source adds to one observation. None where the design cannot separate it."""
    shares: dict[str, float | None] = field(default_factory=lambda: dict.fromkeys(SOURCES))
    """Each source's share of the mean's variance."""
    unmeasured: list[str] = field(default_factory=list)
    """The sources that have one level, and whose noise the interval therefore leaves out."""
    seeds: int = 0
    """The number of seeds in the mean. If all diverged it is 0, and the mean is theirs, with no interval."""
    diverged: int = 0
    """How many of the candidate's runs diverged."""
    absent: int = 0
    """How many more of its seeds have no scores."""
    items: int = 0
    near_best: bool = False
    """Whether it could be the best: it has all its runs, and no other candidate is shown to lead it."""
    seed_noise: Literal["own", "grid", "shared"] | None = None
    """Where its seed noise is known from: its own seeds, the grid's other cells, or in part other candidates."""
    corrected: CorrectedMean | None = None

    @property
    def has_all_runs(self) -> bool:
        """Whether it has a mean, and no run of it diverged or is absent."""
        return bool(self.seeds) and not (self.diverged or self.absent)

    @property
    def gain(self) -> float:
        """Its mean, with the sign by which higher is better."""
        return self.of.metric.sign * (self.mean or 0)


Estimates = Mapping[Measurand, Mapping[str, Estimate]]
"""Each candidate's estimate of each measurand."""


def with_means(estimates: Iterable[Estimate]) -> list[Estimate]:
    """The estimates that have a mean of runs that did not diverge, and are not of a slice."""
    return [estimate for estimate in estimates if estimate.seeds and not estimate.of.slice]


def best_of(estimates: Iterable[Estimate]) -> Estimate:
    return max(estimates, key=lambda estimate: estimate.gain)


@dataclass(frozen=True)
class Difference(Entry):
    diff: float
    se: float | None
    low: float | None
    high: float | None
    p: float | None
    p_adjusted: float | None
    verdict: Verdict
    held_back: HeldBack | None
    """Why a difference that is significant, or that no more runs could decide, reads "cannot tell"."""
    resolvable: float | None
    """The minimum detectable effect: the smallest difference that would have been significant."""
    missing_range: list[float] | None


@dataclass(frozen=True)
class Comparison(Difference):
    """Candidate `a` minus candidate `b`, on the items that both have."""

    a: str
    b: str
    about: Literal["recipes", "checkpoints"] = "recipes"
    """`checkpoints` if a side has one seed and nothing to borrow from, so that a new run may differ."""
    undone_by_seed_sd: float | None = None
    """For a verdict about checkpoints: the sd between seeds at which it would not hold for the recipes."""
    margin: float | None = None
    need: NeededRepeats | None = None
    """For the largest gap of a measurand that reads "cannot tell": what would decide it."""
    corrected: CorrectedDifference | None = None

    @property
    def reversed(self) -> "Comparison":
        """`b` minus `a`. That one is no worse than the other says nothing of the reverse."""
        opposites: dict[Verdict, Verdict] = {"better": "worse", "worse": "better", "no worse": "cannot tell"}
        return replace(
            self,
            a=self.b,
            b=self.a,
            diff=-self.diff,
            low=None if self.high is None else -self.high,
            high=None if self.low is None else -self.low,
            verdict=opposites.get(self.verdict, self.verdict),
            missing_range=self.missing_range and [-end for end in self.missing_range[::-1]],
            corrected=None,
        )


@dataclass(frozen=True)
class Effect(Difference):
    """One level of a swept setting minus another, averaged over the other settings."""

    setting: str
    level: str
    against: str
    pairs: int
    """How many pairs of candidates differ in just that."""
    reversed_by: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each other setting on which its sign depends: the effect at each level of that."""


@dataclass(frozen=True)
class Interaction(Difference):
    """How much one setting's effect changes with another: a difference of differences."""

    settings: list[str]
    level: list[str]
    against: list[str]
    pairs: int
    effects: list[float]
    """The second setting's effect where the first is at `against`, and where it is at `level`."""


@dataclass(frozen=True)
class SettingImportance(Entry):
    """How much a setting mattered, with the mean at each of its levels."""

    setting: str
    spread: float
    """Its best level's effect less its worst's."""
    best_level: str
    decided: bool
    """Whether any of its effects, or an interaction that reverses one, is significant."""
    curve: list[dict[str, Any]]
    """For a numeric setting: each `level` with its `mean`, `low` and `high`, over the cells that every level has."""
    best_range: list[float] | None = None
    """For a numeric setting: the two levels between which the optimum lies."""
    at_edge: Literal["low", "high"] | None = None
    """The side on which the optimum may lie beyond the grid."""
    extend_to: list[float] = field(default_factory=list)
    """The next levels beyond that edge."""
    diverges_at: float | None = None
    """The next level beyond the range, if every run there diverged."""
    ridge: "Ridge | None" = None


@dataclass(frozen=True)
class Ridge:
    """The best level of one setting moves with another's."""

    along: str
    best_levels: dict[str, str]
    """The best level at each level of that other setting, among the cells that could be the best."""


_NESTED = (CorrectedMean, CorrectedDifference, NeededRepeats, Ridge)
"""The records that are fields of entries."""


@dataclass(frozen=True)
class TunedLevel(Entry):
    """One level of a setting at its own best values of the others, such as a recipe at its best learning rate."""

    setting: str
    level: str
    candidate: str
    """Its best cell."""
    mean: float
    """What to expect of that cell on new seeds."""
    low: float | None
    high: float | None
    against: str
    """The level of the best cell of all. The rest is this level less that one."""
    diff: float | None = None
    diff_low: float | None = None
    diff_high: float | None = None
    verdict: Verdict | None = None


@dataclass(frozen=True)
class WorstSlice(Entry):
    """A candidate's worst level of a factor. The interval allows for its having been picked as the worst."""

    candidate: str
    mean: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Winner(Entry):
    """The pick, and what to expect of it on new seeds, free of the luck of having been picked."""

    candidate: str
    mean: float
    low: float | None
    high: float | None
    """The ends are None where seed noise is not known."""
    among: int
    """The number of candidates, or of their steps, that it was picked from."""


@dataclass(frozen=True)
class Choice(Entry):
    """Which candidate to take for an objective, under constraints."""

    constraints: list[str]
    best_guess: str | None
    """The best mean among those whose means meet the constraints."""
    shown: str | None
    """The best mean among those that are shown to meet them."""
    contenders: list[str]
    """The true best is among these."""
    within: dict[str, str]
    """For each candidate, whether it meets the constraints: `shown`, `by its mean`, `not by its mean` or `no`."""
    front: dict[str, list[str]] = field(default_factory=dict)
    """The candidates that are `surely` and `possibly` on the Pareto front, and those that are `dominated`."""
    front_metrics: list[str] = field(default_factory=list)
    need: NeededRepeats | None = None
    """What a confirmation of the best guess would need, if it is not shown."""
    steps: dict[str, int | str | None] = field(default_factory=dict)
    """The step by which each candidate is judged: its best."""
    scope: list[str] = field(default_factory=list)
    """What else the choice goes by, in words: the worst context, or the gates."""
    no_winner: str | None = None
    """Why no winner is named, as a sentence."""
    weighed: list[str] = field(default_factory=list)
    """The metrics that it goes by: the objective, what that is made of, and those with a constraint."""


@dataclass(frozen=True)
class Analysis:
    estimates: list[Estimate]
    comparisons: list[Comparison]
    effects: list[Effect]
    warnings: list[str]
    """What could change a conclusion."""
    notes: list[str]
    """What the intervals do not cover."""
    interactions: list[Interaction] = field(default_factory=list)
    mattered: list[SettingImportance] = field(default_factory=list)
    """Each measurand's settings, the most influential first."""
    choice: Choice | None = None
    winner: Winner | None = None
    tuned: list[TunedLevel] = field(default_factory=list)
    worst: list[WorstSlice] = field(default_factory=list)
    undirected: list[str] = field(default_factory=list)
    """The metrics whose good direction is not known. For these, `better` means higher."""
    against_base: list[Comparison] = field(default_factory=list)
    """Each candidate less its baseline in `Design.baselines`, whichever pairs the question asks for."""
    narrowed_by: Literal["seeds", "items"] | None = None
    """Which of the two, if it were doubled, would narrow the objective's intervals more."""

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON. Slices stand apart, so that a candidate has one estimate of each measurand."""

        def listed(*, sliced: bool) -> dict[str, Any]:
            return {
                "estimates": [entry.to_dict() for entry in self.estimates if bool(entry.of.slice) is sliced],
                "comparisons": [entry.to_dict() for entry in self.comparisons if bool(entry.of.slice) is sliced],
            }

        return listed(sliced=False) | {
            "slices": listed(sliced=True) | {"worst": [entry.to_dict() for entry in self.worst]},
            "effects": [entry.to_dict() for entry in self.effects],
            "warnings": self.warnings,
            "notes": self.notes,
            "interactions": [entry.to_dict() for entry in self.interactions],
            "mattered": [entry.to_dict() for entry in self.mattered],
            "tuned": [entry.to_dict() for entry in self.tuned],
            "choice": self.choice and self.choice.to_dict(),
            "winner": self.winner and self.winner.to_dict(),
            "undirected": self.undirected,
        }
