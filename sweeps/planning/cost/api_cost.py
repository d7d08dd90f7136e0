"""What hosted models will cost, and whether that passes their caps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from sweeps.core.contracts.engine import HasPrices
from sweeps.jobs.context import Service
from sweeps.planning.cost.timings import Timing, Timings, profiles_of
from sweeps.planning.cost.tokens import tokens_of
from sweeps.planning.units.graph import Graph
from sweeps.primitives.cards import Span
from sweeps.store import Unit

_FACTOR_OF_DOUBT = 2
"""How much longer or shorter than the first blocks' the other replies may be. A fine-tune changes their length."""


@dataclass(frozen=True)
class ApiCost:
    """What the units of one hosted model cost."""

    title: str
    cap: float | None
    expected: float
    """By the tokens that like units used, and otherwise as if every reply ran to its limit."""
    span: Span
    is_from_usage: bool

    @property
    def passes_cap(self) -> bool:
        """Whether even the least that it can cost is above the cap."""
        return self.cap is not None and self.span.least > self.cap

    @property
    def may_pass_cap(self) -> bool:
        return self.cap is not None and self.expected > self.cap

    def __str__(self) -> str:
        text = f"{self.title} will cost from {self.span.least:,.3g} to {self.span.most:,.3g}"
        return text if self.cap is None else f"{text}, and its max_cost is {self.cap:g}"


def api_costs(
    graph: Graph, todo: Sequence[Unit], timings: Timings, spent: Mapping[str, float] = {}
) -> list[ApiCost | None]:
    """The cost of each hosted model, with what is `spent` by its service's id. None for one that cannot be told."""
    by_service = defaultdict(list)
    for unit in todo:
        needs = graph.jobs[unit.key].needs
        if needs.service and needs.is_hosted:
            by_service[needs.service.id].append(unit)
    return [_cost_of(graph, units, timings, spent.get(service, 0)) for service, units in by_service.items()]


def _cost_of(graph: Graph, units: Sequence[Unit], timings: Timings, spent: float) -> ApiCost | None:
    needs = graph.jobs[units[0].key].needs
    service = cast(Service, needs.service)
    engine = service.engine
    if not isinstance(engine, HasPrices) or engine.cost(0, 0) is None:
        return None
    expected = spent
    span = Span(spent, spent)
    usages = [timings.of(work) for work in profiles_of(graph, units).values()]
    for unit, usage in zip(units, usages, strict=True):
        priced = _by_usage(engine, usage) if usage else _by_limits(engine, graph, unit)
        if priced is None:
            return None
        expected += priced[0]
        span = span.plus(priced[1])
    return ApiCost(service.title(needs.role), getattr(engine, "max_cost", None), expected, span, all(usages))


def _by_usage(engine: HasPrices, usage: Timing) -> tuple[float, Span]:
    cost = _price(engine, usage.prompt_tokens, usage.new_tokens)
    return cost, Span(cost / _FACTOR_OF_DOUBT, cost * _FACTOR_OF_DOUBT)


def _by_limits(engine: HasPrices, graph: Graph, unit: Unit) -> tuple[float, Span] | None:
    tokens = tokens_of(graph, unit, least_share=0)
    if tokens is None:
        return None
    most = _price(engine, tokens.prompts.most, tokens.replies.most)
    return most, Span(_price(engine, tokens.prompts.least, tokens.replies.least), most)


def _price(engine: HasPrices, prompt_tokens: float, new_tokens: float) -> float:
    return engine.cost(round(prompt_tokens), round(new_tokens)) or 0
