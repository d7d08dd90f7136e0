"""A search over a space: ask for a round of candidates, train them rung by rung, and tell how they did."""

import math
from dataclasses import dataclass, replace
from itertools import chain, islice

from sweeps.config import Candidate, Sweep
from sweeps.config.overrides import Interval
from sweeps.core import InputError, derive_seed
from sweeps.primitives.hashing import short_digest
from sweeps.results import elapsed_seconds
from sweeps.search.rounds import Evaluator, Steps, in_split
from sweeps.stats import FAILED, Standing
from sweeps.store import Folder, Ledger, Listing, Point, Suggestions
from sweeps.store.carried_over import carried_over

_TRIES_AT_RANDOM = 200
_TRIES = 10
"""The suggestions to draw for each new candidate.

A sampler repeats itself where there are few values to choose from.
"""
_INFEASIBLE = 1e12
"""ASHA takes one number, in which a missed constraint must outweigh any objective."""


@dataclass
class Trial:
    """One point of the space, and how its candidate did."""

    point: Point
    candidate: Candidate
    """The point's candidate, with the rungs that it has reached."""
    standing: Standing = FAILED

    @property
    def trained_share(self) -> float:
        return self.candidate.rungs[-1] if self.candidate.rungs else 1.0

    @property
    def rank(self) -> tuple[bool, float, Standing]:
        """A sort key, lower for a better trial.

        Values at different rungs cannot be compared, so the rung comes first.
        """
        return self.standing == FAILED, -self.trained_share, self.standing


class SpaceSearch:
    def __init__(self, sweep: Sweep, evaluator: Evaluator, folder: Folder) -> None:
        from sweeps.search.samplers import Asha

        assert sweep.search and sweep.space
        self._search = search = sweep.search
        self._space = sweep.space
        self._evaluator = evaluator
        setup = sweep.candidates[-1].setup
        self._seed = derive_seed(setup.seed, "search")
        uses_asha = search.stopping == "asha" or (search.stopping == "auto" and not setup.suites)
        self._asha = Asha(search.reduction) if uses_asha and search.rungs > 1 else None
        axes = [
            [axis[0].path, [change.value for change in axis], isinstance(axis, Interval) and [axis.is_log]]
            for axis in sweep.space.axes
        ]
        aim = []
        if search.sampler != "random":
            aim = [evaluator.goal.objective, search.to_config()["constraints"], *sweep.question.constraints]
        self._folder = folder
        self._key = short_digest([self._seed, search.sampler, axes, aim])
        self._config = [candidate.setup.to_config(keyed_only=True) for candidate in sweep.candidates]
        self.tried: list[Trial] = []

    def run(self) -> Steps[list[Trial]]:
        """Run rounds until the budget of trials or time is spent. Returns the trials, the best first."""
        search = self._search
        for number in range(1, math.ceil(search.trials / search.per_round) + 1):
            if search.time_s and elapsed_seconds(self._evaluator.manifests.values()) >= search.time_s:
                break
            stored = self._ask(min(search.per_round, search.trials - len(self.tried)))
            if not stored.points:
                break
            new = list(map(self._trial_at, stored.points))
            self.tried += new
            yield from self._train_in_rungs(f"Round {number}", new, stored)
        return sorted(self.tried, key=lambda trial: trial.rank)

    def _ask(self, count: int) -> Suggestions:
        """The next points. They are stored under the ranks and the config that led to them, so they are never stale."""
        # Ranks, and not values: the searcher only asks which are better, and these also hold rungs and constraints.
        ranked = sorted(self.tried, key=lambda trial: trial.rank)
        history = [(trial.point, float(place)) for place, trial in enumerate(ranked)]
        stored = Suggestions(self._folder, short_digest([self._key, self._config, history, count]))
        if len(stored.points) < count:
            stored.replace(self._carried_points(count) or self._sample(history, count))
        return stored

    def _sample(self, history: list[tuple[Point, float]], count: int) -> list[Point]:
        from sweeps.search.samplers import suggestions

        axes = self._space.axes
        points = [trial.point for trial in self.tried]
        seed = derive_seed(self._seed, len(points))
        at_random = self._search.sampler == "random" or not history
        offered = chain(
            islice(suggestions(axes, history, seed, at_random=at_random), _TRIES * count),
            islice(suggestions(axes, [], derive_seed(seed, "again"), at_random=True), _TRIES_AT_RANDOM * count),
        )
        for point in islice((point for point in offered if point not in points and self._can_run(point)), count):
            points.append(point)
        return points[len(self.tried) :]

    def _carried_points(self, count: int) -> list[Point]:
        """The next points that were suggested before the folder was migrated, as far as their units are done."""
        tried = [trial.point for trial in self.tried]
        points: list[Point] = []
        for point in carried_over(self._folder).points:
            if len(points) < count and point not in tried + points and self._is_measured(point):
                points.append(point)
        return points

    def _is_measured(self, point: Point) -> bool:
        """Whether a point lies in the space, and the folder has its first rung's scores."""
        if point.keys() != {axis[0].path for axis in self._space.axes}:
            return False
        for axis in self._space.axes:
            low, high = (axis[0].value, axis[1].value) if isinstance(axis, Interval) else (0, len(axis) - 1)
            if not low <= point[axis[0].path] <= high:
                return False
        search = self._search
        rungs = (float(search.reduction ** (1 - search.rungs)),) if search.rungs > 1 else ()
        candidate = replace(self._space.at(point)[-1], rungs=rungs, baseline=None)
        try:
            record = self._evaluator.validate(in_split([candidate], "dev"))
        except InputError:
            return False
        return len(Ledger(Listing(self._folder), record.units, record.outdated).done) == len(record.units)

    def _trial_at(self, point: Point) -> Trial:
        *baselines, candidate = self._space.at(point)
        self._evaluator.baselines |= {baseline.name: baseline for baseline in baselines}
        return Trial(point, candidate)

    def _can_run(self, point: Point) -> bool:
        """Whether a point's values go together. A large k, for one, does not fit a small SAE."""
        try:
            self._evaluator.validate(in_split(self._space.at(point), "dev"))
        except InputError:
            return False
        return True

    def _train_in_rungs(self, name: str, remaining: list[Trial], stored: Suggestions) -> Steps[None]:
        """Train the trials up to each rung in turn, and stop the worse ones there."""
        rungs = self._search.rungs
        reduction = self._search.reduction
        for rung in range(rungs):
            share = reduction ** (rung + 1 - rungs)
            if rungs > 1:
                for trial in remaining:
                    trial.candidate = replace(trial.candidate, rungs=(*trial.candidate.rungs, float(share)))
            title = f"{name}, to {share:.0%} of training" if rungs > 1 else name
            candidates = [trial.candidate for trial in remaining]
            _, panel = yield from self._evaluator.evaluate(title, candidates, stored)
            standings = self._evaluator.standings(panel, [candidate.name for candidate in candidates])
            for trial in remaining:
                trial.standing = standings[trial.candidate.name]
            scored = [trial for trial in remaining if trial.standing != FAILED]
            if self._asha:
                remaining = [trial for trial in scored if self._asha.goes_on(rung, _asha_loss(trial.standing))]
            else:
                remaining = sorted(scored, key=lambda trial: trial.standing)[: math.ceil(len(remaining) / reduction)]
            if not remaining:
                return


def _asha_loss(standing: Standing) -> float:
    return _INFEASIBLE * (1 + standing.violation) if standing.violation else standing.loss
