"""The Pareto front of a choice: the candidates that no rival beats in every metric."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from sweeps.stats.analysis.comparisons import lead_of
from sweeps.stats.entries import Choice, Estimates, Measurand
from sweeps.stats.inference.significance import is_shown, level_of_look
from sweeps.stats.panel import Panel, deciding

_MOST_RIVALS = 3
"""A candidate is set against its strongest rivals alone. That can only keep more on the front."""


def with_front(panel: Panel, estimates: Estimates, choice: Choice, limited: Sequence[Measurand]) -> Choice:
    """The choice with its Pareto front: in the objective and the limited metrics, or if one was asked for, in all."""
    metrics = list(dict.fromkeys([choice.of, *limited]))
    if len(metrics) == 1 and panel.question.objective:
        others = deciding(panel, list(panel.scored), every_step=True)
        metrics = [of for of in others if of.context in (None, choice.of.context) and of.step == choice.of.step]
    metrics = [of for of in metrics if of.metric.name not in panel.design.undirected]
    if len(metrics) < 2 or len(choice.within) < 2:
        return choice
    front = _front(panel, estimates, metrics, list(choice.within))
    return replace(choice, front=front, front_metrics=list(map(str, metrics)))


def _front(
    panel: Panel, estimates: Estimates, metrics: Sequence[Measurand], names: Sequence[str]
) -> dict[str, list[str]]:
    found = {name: [one for of in metrics if (one := estimates[of].get(name)) and one.seeds] for name in names}
    gains = {name: [one.of.metric.sign * (one.mean or 0) for one in found[name]] for name in names}
    scored = [name for name in names if len(found[name]) == len(metrics)]
    lead = cache(partial(lead_of, panel))
    level = level_of_look(panel.question.earlier_looks)

    def ahead_in(first: str, second: str) -> list[Measurand]:
        return [of for of, own, other in zip(metrics, gains[first], gains[second], strict=True) if own > other]

    def leads(of: Measurand, first: str, second: str, tests: int) -> bool:
        gap = lead(of, first, second)
        return gap is not None and is_shown(gap, level / tests)

    beaten_by = {name: [rival for rival in scored if len(ahead_in(rival, name)) == len(metrics)] for name in scored}

    def is_dominated(name: str) -> bool:
        if any(estimate.near_best for estimate in found[name]):
            return False
        strongest = sorted(beaten_by.get(name, ()), key=lambda rival: len(beaten_by[rival]))[:_MOST_RIVALS]
        return any(all(leads(of, rival, name, len(names) - 1) for of in metrics) for rival in strongest)

    def is_surely_on_it(name: str) -> bool:
        if len(scored) < len(names) or beaten_by[name]:
            return False
        rivals = [rival for rival in names if rival != name]
        tests = len(metrics) * len(names)
        return all(any(leads(of, name, rival, tests) for of in ahead_in(name, rival)) for rival in rivals)

    front: dict[str, list[str]] = {"surely": [], "possibly": [], "dominated": []}
    for name in names:
        if is_dominated(name):
            front["dominated"].append(name)
        else:
            front["surely" if is_surely_on_it(name) else "possibly"].append(name)
    return front
