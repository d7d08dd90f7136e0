"""Adaptive repeats: who is dropped, who gets more, and when to stop. docs/concepts/method.md gives the method."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from sweeps.core import InputError
from sweeps.stats.analysis.comparisons import leads_over
from sweeps.stats.constraints import Goal
from sweeps.stats.inference.quantities import Quantity
from sweeps.stats.inference.significance import is_shown
from sweeps.stats.panel import Panel
from sweeps.stats.power.advice import pair_noise
from sweeps.stats.power.designs import MAX_SEEDS, Costs, Pricing, Size

Ending = Literal["winner", "equal", "budget", "exhausted"]

_FIRST_CLUSTERS = 64
"""The clusters of the first round: one block, so that more items only add units."""
_MOST_PASSES = 64
_SECOND_ROUND_SHARE = 0.3
_CLOSE_Z = 0.5
"""Rivals get more together if they are this near, in standard errors, to the closest one. Fewer rounds cost less."""
_FAR_Z = 4
"""The lead, in standard errors, beyond which all rivals need only one more step to be dropped."""


@dataclass(frozen=True)
class Rules:
    goal: Goal
    uniform: Size
    """The repeats that every candidate would get under uniform allocation."""
    suites: Mapping[str | None, tuple[int, int]]
    """The clusters and items that each suite can give."""
    trained: frozenset[str]
    margin: float = 0.0
    budget: float = 1.0
    error_rate: float = 0.05
    first: Size | None = None
    """The repeats that every candidate starts with. Default: the fewest possible."""


class Race:
    """A race between candidates. All go through the same increasing sizes of design, each as far as it has to."""

    def __init__(self, names: Sequence[str], rules: Rules) -> None:
        self._rules = rules
        self._ladder = [rules.first or Size(1, min(_FIRST_CLUSTERS, rules.uniform.clusters), 1, 1)]
        self._level = dict.fromkeys(names, 0)
        self.running = list(names)
        self.dropped: list[str] = []
        """The candidates that were shown to be worse than another."""
        self.values: dict[str, float] = {}
        self.leader: str | None = None
        self.ending: Ending | None = None

    def size(self, name: str) -> Size:
        return self._ladder[self._level[name]]

    @property
    def failed(self) -> list[str]:
        return [name for name in self._level if name not in self.running and name not in self.dropped]

    def spent(self, costs: Costs) -> float:
        """The cost so far, as a fraction of the cost of uniform allocation."""
        uniform = sum(self._cost(name, self._rules.uniform, costs) for name in self._level)
        return sum(self._cost(name, self.size(name), costs) for name in self._level) / uniform if uniform else 1.0

    def analyze_round(self, panel: Panel, costs: Costs) -> None:
        """The interim analysis of a round: drop candidates, then end the race or raise some sizes.

        `panel` holds every candidate that has scores, at its current size.
        """
        goal = self._rules.goal
        objectives = {name: goal.value(panel, name) for name in self._level}
        scored = {name: value for name, value in objectives.items() if value}
        self.running = [name for name in self.running if name in scored]
        of = goal.measurand(panel)
        if not (self.running and of):
            self.leader = None
            self.ending = "exhausted"
            return
        # Some have more items than others, so each is placed by its difference from the best known, on shared items.
        anchor = max(self.running, key=self._level.__getitem__)
        for name in scored:
            paired_value, anchor_value = panel.quantities(of, [name, anchor]) or []
            self.values[name] = scored[anchor].value + paired_value.value - anchor_value.value
        ses = self._seed_ses(panel, scored)
        violations = {name: goal.standing(panel, name).violation for name in self.running}
        # Less one standard error, so that a single lucky seed does not lead a candidate that is well known.
        cautious = {name: goal.metric.sign * self.values[name] - ses[name] for name in self.running}
        leader = max(self.running, key=lambda name: (-violations[name], cautious[name]))
        self.leader = leader
        leads = leads_over(panel, of, leader, self.running)
        self.dropped += [name for name, lead in leads.items() if self._is_out(panel, name, lead)]
        self.running = [name for name in self.running if name not in self.dropped]
        unsettled = {
            name: lead.value / (math.hypot(ses[leader], ses[name]) or lead.se or 1)
            for name, lead in leads.items()
            if name in self.running and not self._is_equal(name, lead)
        }
        if unsettled:
            self._add_repeats(leader, unsettled, panel, scored[leader], costs)
        else:
            self.ending = "winner" if len(self.running) == 1 else "equal"

    def _seed_ses(self, panel: Panel, values: Mapping[str, Quantity]) -> dict[str, float]:
        """The noise that more seeds would lower, by the candidates' mean variance. It only says who goes next."""
        terms = {name: value.seed_term(panel.design.run_of(name)) for name, value in values.items()}
        of_one_run = fmean([term.variance * (term.df + 1) for term in terms.values() if term.df] or [0])
        variances = {name: max(term.variance, of_one_run / (term.df + 1)) for name, term in terms.items()}
        return {name: math.sqrt(variances[name]) if name in self._rules.trained else 0.0 for name in values}

    def _is_out(self, panel: Panel, name: str, lead: Quantity) -> bool:
        """Whether a rival is shown to break a limit, or to trail a leader that is shown to meet them all."""
        goal = self._rules.goal
        leader = str(self.leader)
        if any(headroom and self._is_shown(-headroom, name) for headroom in goal.headrooms(panel, name)):
            return True
        is_safe = all(headroom and self._is_shown(headroom, leader) for headroom in goal.headrooms(panel, leader))
        return is_safe and self._is_shown(lead, leader, name)

    def _is_equal(self, name: str, lead: Quantity) -> bool:
        margin = Quantity.constant(self._rules.margin)
        return all(self._is_shown(margin - gap, str(self.leader), name) for gap in (lead, -lead))

    def _is_shown(self, gap: Quantity, *names: str) -> bool:
        """Whether it is above zero. Over all sizes and rivals, the levels add up to the error rate."""
        if any(self.size(name).seeds == 1 for name in self._rules.trained.intersection(names)):
            return False
        if not gap.is_known and self._rules.trained.intersection(names):
            return gap.value > 0  # seeds that never differ leave no doubt
        look = min(self._level[name] for name in names) + 1
        return is_shown(gap, self._rules.error_rate / (look * (look + 1) * (len(self._level) - 1)))

    def _add_repeats(
        self, leader: str, leads: Mapping[str, float], panel: Panel, value: Quantity, costs: Costs
    ) -> None:
        """`leads` holds the leader's lead over each rival that is left, in standard errors."""
        closest = sorted(leads, key=leads.__getitem__)
        if len(self._ladder) == 1:  # the noise is not known yet
            closest = closest[: math.ceil(_SECOND_ROUND_SHARE * len(closest))]
        elif leads[closest[0]] < _FAR_Z:
            closest = [name for name in closest if leads[name] <= leads[closest[0]] + _CLOSE_Z]
        wanted = [name for name in closest if self._level[name] <= self._level[leader]]
        if max(self._level[name] for name in closest) >= self._level[leader]:
            wanted.insert(0, leader)
        needs_new_size = max(self._level[name] for name in wanted) == len(self._ladder) - 1
        if needs_new_size and (size := self._next_size(leader, panel, value, costs)):
            self._ladder.append(size)
        can_grow = [name for name in self.running if self._level[name] < len(self._ladder) - 1]
        wanted = [name for name in wanted if name in can_grow] or [name for name in leads if name in can_grow]
        self.ending = "budget" if wanted else "exhausted"
        for name in wanted:
            self._level[name] += 1
            if self.spent(costs) > self._rules.budget * (1 + 1e-9):
                self._level[name] -= 1
            else:
                self.ending = None

    def _next_size(self, leader: str, panel: Panel, value: Quantity, costs: Costs) -> Size | None:
        """The step that takes the most variance out of a difference for its cost, by the noise that `advise` sees."""
        now = self._ladder[-1]
        uniform = self._rules.uniform
        pilot = Size(  # the least that repeats every source of noise
            seeds=max(now.seeds, 2 if self._rules.trained else 1),
            clusters=now.clusters,
            generations=max(now.generations, min(uniform.generations, 2)),
            judge_passes=max(now.judge_passes, min(uniform.judge_passes, 2)),
        )
        if len(self._ladder) == 1 and pilot != now:
            return pilot
        steps = list(self._steps(now))
        try:
            noises = [(slope, mean.of, pair_noise(panel, mean.of, 0)) for mean, slope in value.up.items()]
        except InputError:  # nothing has varied yet
            return next(iter(steps), None)

        def variance(size: Size) -> float:
            most = {suite: clusters for suite, (clusters, _) in self._rules.suites.items()}
            return sum(
                slope**2 * noise.variance(replace(size, clusters=min(size.clusters, most.get(of.suite, 1))))
                for slope, of, noise in noises
            )

        def gain(size: Size) -> float:
            extra = self._cost(leader, size, costs) - self._cost(leader, now, costs)
            return (variance(now) - variance(size)) / max(extra, 1e-9)

        return max((size for size in steps if variance(size) < variance(now)), key=gain, default=None)

    def _steps(self, now: Size) -> Iterator[Size]:
        if self._rules.trained and now.seeds < MAX_SEEDS // 2:
            yield replace(now, seeds=min(math.ceil(1.3 * now.seeds), MAX_SEEDS // 2))
        if now.clusters < self._rules.uniform.clusters:
            yield replace(now, clusters=min(2 * now.clusters, self._rules.uniform.clusters))
        if 1 < now.generations < _MOST_PASSES:
            yield replace(now, generations=2 * now.generations)
        if 1 < now.judge_passes < _MOST_PASSES:
            yield replace(now, judge_passes=2 * now.judge_passes)

    def _cost(self, name: str, size: Size, costs: Costs) -> float:
        items = sum(items * min(size.clusters / clusters, 1) for clusters, items in self._rules.suites.values())
        is_trained = name in self._rules.trained
        pricing = Pricing(
            costs,
            trained=1 if is_trained else 0,
            untrained=0 if is_trained else 1,
            items_per_cluster=0,
            other_items=round(items),
            done=None,
        )
        return pricing.cost(size)
