"""The runs that a candidate's mean lacks: those that diverged, and those that are absent.

Divergence is told by a run's losses where a log has them, and otherwise by its scores. A run that diverged says nothing
of its recipe's usual score, or of seed noise. A recipe that is merely bad stays in.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import fmean, median

import numpy as np
import scipy

from sweeps.core import Metric
from sweeps.primitives.names import is_learning_rate
from sweeps.stats.design import Design, Question
from sweeps.stats.entries import Measurand
from sweeps.stats.scores.columns import Codes, Floats
from sweeps.stats.scores.directions import is_loss, is_perplexity
from sweeps.stats.scores.score_table import Rows, ScoreTable

_COLLAPSE_QUANTILE = 0.975
"""The rate of collapses is taken at this quantile of its Jeffreys posterior."""
_MOST_COLLAPSE_SDS = 50
"""A loss can grow without bound, so one collapse counts for no more than this."""
_AS_BAD = 0.2
_ALL_SEEDS_COLLAPSE = 0.025
"""The chance from which a sweep may well have a candidate whose every seed collapsed."""

Run = tuple[str, str | None]
"""A candidate, and one of its seeds."""

_MEDIAN_GAP = 0.954
"""The median distance between two normal draws, in standard deviations."""
LEAST_LOGGED_STEPS = 5
_LEAST_RISE = 0.25
"""How far a training loss must climb back, as a share of its first value."""
_LEAST_LOST_PROGRESS = 0.4
_LEAST_COLLAPSE_SDS = 8
_LEAST_COLLAPSE_SHARE = 0.2
"""Of a bounded metric's range, and otherwise of its usual value."""
_MOST_COLLAPSED_SHARE = 0.3
"""If more of a sweep's runs fall away than this, that is its noise."""
_MOST_SEEDS_PAIRED = 50
_FAR_FROM_MEDIAN = 10
"""How many times as far from the best as the median run."""
_BLOWN_UP = 1.6
"""The ratio to the best loss from which a run at a higher learning rate can have diverged."""
_BLOWN_UP_AT_ANY_RATE = 2.5
_WIPED_OUT = 0.25
"""The ratio to the best gain up to which a run can have diverged."""
_LEAST_SOUND_CANDIDATES = 3


@dataclass(frozen=True)
class _Scores:
    """The mean score of each run in one measurand."""

    by_candidate: dict[str, dict[Run, float]]
    empty: set[Run]
    """The runs whose scores are all missing."""
    item_se: float
    """The usual standard error of a run's mean, from its items."""


class LostRuns:
    def __init__(self, table: ScoreTable, design: Design, question: Question) -> None:
        self._design = design
        self._seed_names = table.seed_names
        self._has_even_seeds = not question.uneven_seeds
        self._scores = {of: self._run_means(rows) for of, rows in table.rows.items()}
        self._by_step: defaultdict[object, defaultdict[str, set[str | None]]] = defaultdict(lambda: defaultdict(set))
        objective = question.objective or design.objective or next(iter(table.rows)).metric.name
        for of in table.rows:
            if of.metric.name not in design.undirected and not question.keep_diverged:
                for name, seed in self._diverged_by_scores(of, is_objective=of.is_named(objective)):
                    self._by_step[of.step][name].add(seed)
        self._usual_seeds = {of: self._usual_seed_count(of) for of in table.rows}

    def diverged(self, of: Measurand, name: str) -> frozenset[str | None]:
        """The seeds of a candidate that diverged. A run that did so in one metric is set aside in all."""
        if name in self._design.diverged:
            return self._design.diverged[name]
        return frozenset(self._by_step[of.step].get(name, ()))

    def absent(self, of: Measurand, name: str) -> int:
        """How many more seeds the candidate should have scores of, beyond those that diverged."""
        design = self._design
        if design.absent is not None:
            return design.absent.get((name, of.suite), 0)
        runs = self._scores[of].by_candidate.get(name) if of in self._scores else None
        if not runs or name in design.untrained:
            return 0
        seeds = {seed for _, seed in runs} | self.diverged(of, name)
        is_one_model = None in seeds or (len(seeds) == 1 and name in design.baseline_names)
        return 0 if is_one_model else max(self._usual_seeds[of] - len(seeds), 0)

    def sound_rows(self, of: Measurand, name: str, rows: Rows) -> Rows:
        """The rows of the runs that did not diverge."""
        if not (seeds := self.diverged(of, name)):
            return rows
        codes = [code for code, seed in enumerate(self._seed_names) if seed in seeds]
        return rows[~np.isin(rows.seed, codes)]

    def collapse_risks(self, of: Measurand) -> dict[str, float]:
        """How far each candidate's mean could move if collapses were counted.

        Where a seed diverged or fell away beside sound ones, a candidate with no such seed may only have been lucky.
        """
        if of not in self._scores:
            return {}
        scores = self._scores[of]
        by_candidate = self._trained(scores)
        collapses = list(self._collapses(of, scores))
        if not collapses:
            return {}
        collapsed_level = fmean(score for score, _ in collapses)
        shift = fmean(score - usual for score, usual in collapses)
        all_runs = sum(map(len, by_candidate.values()))
        rate = scipy.special.betaincinv(len(collapses) + 0.5, all_runs - len(collapses) + 0.5, _COLLAPSE_QUANTILE)
        most = math.inf if of.metric.is_rate else _MOST_COLLAPSE_SDS * max(run_sd(by_candidate), scores.item_se)
        risks = dict.fromkeys(by_candidate, float(rate) * math.copysign(min(abs(shift), most), shift))
        for name, runs in by_candidate.items():
            looks_collapsed = abs(fmean(runs.values()) - collapsed_level) < abs(shift) / 4
            chance_of_all_seeds = (len(collapses) / all_runs) ** len(runs)
            if looks_collapsed and len(by_candidate) * chance_of_all_seeds > _ALL_SEEDS_COLLAPSE:
                risks[name] = -shift
        return risks

    def _collapses(self, of: Measurand, scores: _Scores) -> Iterator[tuple[float, float]]:
        """The score of each run that was lost beside sound ones, with the mean of those."""
        by_candidate = self._trained(scores)
        is_directed = of.metric.name not in self._design.undirected
        outlying = collapsed_runs(by_candidate, of.metric, scores.item_se) if is_directed else set()
        for name, runs in by_candidate.items():
            lost = self.diverged(of, name) | {seed for _, seed in outlying.intersection(runs)}
            sound = [value for (_, seed), value in runs.items() if seed not in lost]
            if lost and sound:
                yield from ((value, fmean(sound)) for (_, seed), value in runs.items() if seed in lost)

    def _diverged_by_scores(self, of: Measurand, *, is_objective: bool) -> set[Run]:
        scores = self._scores[of]
        trained = self._trained(scores)
        metric = of.metric
        # A seed that is unsafe, or slow, is a finding and no failure of training.
        is_of_skill = is_loss(metric.name) or metric.better == "higher" or (is_objective and not metric.is_rate)
        diverged = collapsed_runs(trained, metric, scores.item_se) if is_of_skill else set()
        if is_loss(metric.name) and trained:
            # A loss that a candidate never has may only belong to other recipes.
            empty = {run for run in scores.empty if is_objective or run[0] in trained}
            diverged |= {run for run in empty if run[0] not in self._design.untrained}
        if is_objective or is_loss(of.metric.name):
            values = {run: value for runs in trained.values() for run, value in runs.items()}
            bases = [fmean(scores.by_candidate[name].values()) for name in scores.by_candidate.keys() - trained.keys()]
            worst_base = min(bases, key=lambda value: of.metric.sign * value, default=None)
            blown_up = blown_up_runs(values, metric, self._design.grid.learning_rates, worst_base)
            diverged |= blown_up - self._as_bad_at_any_rate(values, blown_up)
        return diverged

    def _as_bad_at_any_rate(self, values: Mapping[Run, float], blown_up: set[Run]) -> set[Run]:
        """The runs that score about as their recipe does at a rate at which it is sound, as a small model's do."""
        if not blown_up:
            return set()
        grid = self._design.grid
        sound = {run[0]: value for run, value in values.items() if run not in blown_up}
        rate_settings = [setting for setting in grid.numbers if is_learning_rate(setting)]
        recipes = {name: list(line.values()) for line in grid.matched(rate_settings) for name in line.values()}

        def is_as_bad(run: Run) -> bool:
            others = [sound[name] for name in recipes.get(run[0], ()) if name in sound]
            return bool(others) and all(math.isclose(values[run], other, rel_tol=_AS_BAD) for other in others)

        return set(filter(is_as_bad, blown_up))

    def _trained(self, scores: _Scores) -> dict[str, dict[Run, float]]:
        return {name: runs for name, runs in scores.by_candidate.items() if name not in self._design.untrained}

    def _usual_seed_count(self, of: Measurand) -> int:
        """The number of seeds that most of the other candidates have, for one that has fewer."""
        seeds = [{seed for _, seed in runs} for runs in self._trained(self._scores[of]).values()]
        counts = sorted(len(of_candidate) for of_candidate in seeds if None not in of_candidate)
        return counts[len(counts) // 2] if counts and self._has_even_seeds else 0

    def _run_means(self, by_name: Mapping[str, Rows]) -> _Scores:
        by_candidate: dict[str, dict[Run, float]] = {}
        empty: set[Run] = set()
        item_ses = []
        for name, rows in by_name.items():
            seeds, counts, means, variances = _by_seed(rows)
            for seed, count, mean in zip(seeds.tolist(), counts.tolist(), means.tolist(), strict=True):
                run = (name, self._seed_names[seed])
                if count:
                    by_candidate.setdefault(name, {})[run] = mean
                else:
                    empty.add(run)
            if name in by_candidate:
                item_ses.append(math.sqrt(float((variances / np.maximum(counts, 1)).max())))
        return _Scores(by_candidate, empty, median(item_ses or [0.0]))


def _by_seed(rows: Rows) -> tuple[Codes, Codes, Floats, Floats]:
    """A candidate's seeds, with the number, mean and variance of each one's scores."""
    starts = np.flatnonzero(np.concatenate([[True], rows.seed[1:] != rows.seed[:-1]]))
    is_scored = ~np.isnan(rows.value)
    values = np.where(is_scored, rows.value, 0)
    counts = np.add.reduceat(is_scored, starts, dtype=np.int64)
    means = np.add.reduceat(values, starts) / np.maximum(counts, 1)
    mean_squares = np.add.reduceat(values**2, starts) / np.maximum(counts, 1)
    return rows.seed[starts], counts, means, np.maximum(mean_squares - means**2, 0)


def has_diverged(losses: Floats) -> bool:
    """Whether a run's training loss ends far above where it began or has been, beyond the noise of its batches."""
    if len(losses) < LEAST_LOGGED_STEPS:
        return False
    fifths = [float(np.median(part)) for part in np.array_split(losses, LEAST_LOGGED_STEPS)]
    lowest = min(losses[0], *fifths)
    batch_sd = float(np.median(np.abs(np.diff(losses)))) / _MEDIAN_GAP
    by_chance = -scipy.special.stdtrit(len(losses) / 2, 0.001) * batch_sd
    least_rise = max(_LEAST_RISE * abs(losses[0]), _LEAST_LOST_PROGRESS * (losses[0] - lowest), by_chance)
    return bool(fifths[-1] - lowest > least_rise)


def run_sd(by_candidate: Mapping[str, Mapping[Run, float]]) -> float:
    """The usual standard deviation between runs of one candidate, which a few collapses do not move."""
    gaps = []
    for runs in by_candidate.values():
        values = list(runs.values())[:_MOST_SEEDS_PAIRED]
        gaps += [abs(first - second) for first, second in combinations(values, 2)]
    return median(gaps) / _MEDIAN_GAP if gaps else 0.0


def collapsed_runs(by_candidate: Mapping[str, Mapping[Run, float]], metric: Metric, least_sd: float) -> set[Run]:
    """The runs that fall far below their own candidate's other seeds, and below the sweep's usual run.

    `least_sd` is the sd that the noise of items and passes alone gives a run.
    """
    seeded = {name: runs for name, runs in by_candidate.items() if len(runs) > 1}
    df = sum(len(runs) - 1 for runs in seeded.values()) - 1
    if df < 1:
        return set()
    all_gains = [metric.sign * value for runs in seeded.values() for value in runs.values()]
    usual = float(np.median(all_gains))
    low, high = metric.bounds
    size = high - low if math.isfinite(high - low) else abs(usual)
    sds = max(_LEAST_COLLAPSE_SDS, -scipy.special.stdtrit(df, 1e-4))
    far = max(sds * max(run_sd(seeded), least_sd), _LEAST_COLLAPSE_SHARE * size)
    if far <= 0:
        return set()
    collapsed: set[Run] = set()
    for runs in seeded.values():
        ranked = sorted(runs, key=lambda run: -metric.sign * runs[run])
        gains = [metric.sign * runs[run] for run in ranked]
        for place, (above, below) in enumerate(pairwise(gains), 1):
            spread_above = gains[0] - above
            if above - below > max(far, 3 * spread_above) and below < usual - far:
                collapsed.update(ranked[place:])
                break
    return collapsed if len(collapsed) <= _MOST_COLLAPSED_SHARE * len(all_gains) else set()


def blown_up_runs(
    values: Mapping[Run, float], metric: Metric, learning_rates: Mapping[str, float], untrained: float | None
) -> set[Run]:
    """The runs that lie far beyond the whole sweep, whatever their own candidate's other seeds did.

    Scores alone can hardly tell such a run from a bad recipe, or from one that learnt too little. A higher learning
    rate than the best run's speaks for it, and so does a loss far above the `untrained` model's.
    """
    if not values or (metric.is_rate and metric.better == "lower"):
        return set()
    scale = math.log if is_perplexity(metric.name) and min(*values.values(), untrained or 2) > 1 else float
    ranked = sorted(values, key=lambda run: -metric.sign * values[run])
    scores = np.array([scale(values[run]) for run in ranked])
    if scores[0] <= 0:
        return set()
    is_extreme = scores >= _BLOWN_UP * scores[0] if metric.better == "lower" else scores <= _WIPED_OUT * scores[0]
    distances = np.abs(scores - scores[0])
    is_past_cliff = np.logical_or.accumulate(is_extreme & (np.diff(distances, prepend=0) > distances / 2))
    # Where most runs diverged, the median run is one of them. So those past a cliff do not count towards it.
    is_far = distances > _FAR_FROM_MEDIAN * np.median(distances[~is_past_cliff])
    best_rate = learning_rates.get(ranked[0][0], 0)
    rates = np.array([learning_rates.get(name, best_rate) for name, _ in ranked])
    is_suspect = is_far & (rates > best_rate)
    if is_loss(metric.name):
        is_suspect |= is_past_cliff & (rates > best_rate)
        is_suspect |= is_far & (rates == best_rate) & (scores >= _BLOWN_UP_AT_ANY_RATE * scores[0])
    sound = {name for (name, _), is_out in zip(ranked, is_suspect & is_extreme, strict=True) if not is_out}
    is_suspect &= len(sound) >= _LEAST_SOUND_CANDIDATES
    if untrained is not None:
        is_suspect &= metric.sign * (scores - scale(untrained)) < 0
        if is_loss(metric.name):
            is_suspect |= (rates >= best_rate) & (scores >= _BLOWN_UP * scale(untrained))
    return {run for run, has_blown_up in zip(ranked, is_suspect & is_extreme, strict=True) if has_blown_up}
