"""Adaptive repeats: a race in which each round gives more repeats to the candidates that could still be best."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from sweeps.config import Candidate
from sweeps.results import measured_costs
from sweeps.search.rounds import Evaluator, Steps, at_size
from sweeps.stats import Size
from sweeps.stats.race import Race, Rules
from sweeps.store import RunRecord


def run_race(
    candidates: Sequence[Candidate], evaluator: Evaluator, uniform: RunRecord, *, are_measured: bool
) -> Steps[tuple[Race, float]]:
    """Run the race to its end. Returns it, and its cost as a fraction of the cost of uniform allocation.

    `uniform` is the plan that gives every candidate the same repeats. Candidates that `are_measured` by a search
    have had those repeats already, and the race's budget comes on top.
    """
    setup = candidates[0].setup
    goal = evaluator.goal
    trained = frozenset(candidate.name for candidate in candidates if candidate.setup.trains)
    size, suites = _design_of(uniform, candidates[0])
    repeats = setup.repeats
    rules = Rules(goal, size, suites, trained, repeats.margin, repeats.budget + are_measured, repeats.error_rate)
    measure = setup.measures.get(evaluator.goal.objective[0] or "")
    if are_measured or (measure and measure.across_seeds):
        rules = replace(rules, first=size)
    race = Race([candidate.name for candidate in candidates], rules)
    for number in count(1):
        # Dropped candidates stay in the plan, at no cost, because their scores still help to estimate the noise.
        sized = [at_size(candidate, race.size(candidate.name)) for candidate in candidates]
        title = f"Round {number} of the race, with {len(race.running)} of {len(candidates)}"
        results, panel = yield from evaluator.evaluate(title, sized)
        race.running = [name for name in race.running if name not in evaluator.lacking]
        if panel is None:
            return race, 0.0
        costs = measured_costs(results)
        race.analyze_round(panel, costs)
        if race.ending:
            break
    return race, race.spent(costs)


def _design_of(record: RunRecord, candidate: Candidate) -> tuple[Size, dict[str | None, tuple[int, int]]]:
    """The repeats of uniform allocation, and each suite's clusters and items.

    They are counted from the plan, which leaves out passes that would only repeat themselves.
    """
    slots = [slot for slot in record.slots if slot.suite and slot.candidate == record.candidates[-1].name]
    items: Counter[str | None] = Counter()
    for slot in slots:
        if slot.kind == "generate" and not slot.seed and not slot.generation:
            items[slot.suite] += slot.items or 0
    suites: dict[str | None, tuple[int, int]] = {
        name: (min(record.clusters[name], suite.limit or record.clusters[name]), items[name])
        for name, suite in candidate.setup.suites.items()
        if items[name]
    }
    generations = 1 + max(slot.generation or 0 for slot in slots)
    judge_passes = 1 + max(slot.judge_pass or 0 for slot in slots)
    most_clusters = max((clusters for clusters, _ in suites.values()), default=1)
    size = Size(candidate.setup.repeats.seeds, most_clusters, generations, judge_passes)
    return size, suites
