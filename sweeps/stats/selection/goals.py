"""What a search is after, and how well a candidate meets it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sweeps.core import Metric
from sweeps.stats.constraints import Limit
from sweeps.stats.entries import Measurand
from sweeps.stats.inference.quantities import Quantity
from sweeps.stats.panel import Panel, deciding

Reference = tuple[str | None, str]
"""A suite and a metric. A composite has no suite."""


class Standing(NamedTuple):
    """How well a candidate meets a goal. A lower one is better."""

    violation: float
    """The total amount by which the candidate misses the constraints."""
    loss: float
    """The objective, or its negative if higher is better."""


FAILED = Standing(math.inf, math.inf)


@dataclass(frozen=True)
class Goal:
    objective: Reference
    metric: Metric
    limits: Mapping[Limit, Reference] = field(default_factory=dict)
    """The constraints, each with the metric that it names."""
    context: str | None = None
    """The context whose scores count, where there are several."""

    def measurand(self, panel: Panel, reference: Reference | None = None) -> Measurand | None:
        """The measurand of the objective, or of `reference`."""
        found = [of for of in panel.measurands if of.reference == (reference or self.objective)]
        found = [of for of in found if of.context in (None, self.context)] or found
        return next(iter(deciding(panel, found)), None)

    def value(self, panel: Panel, name: str) -> Quantity | None:
        """A candidate's objective. None if it has no score, or only that of the runs that did not diverge."""
        of = self.measurand(panel)
        return panel.quantity(of, name) if of and not panel.diverged(of, name) else None

    def rooms(self, panel: Panel, name: str) -> Iterator[Quantity | None]:
        """How far inside each limit the candidate is. None where a score is lacking."""
        for limit, reference in self.limits.items():
            of = self.measurand(panel, reference)
            yield limit.room(panel, of, name) if of else None

    def standing(self, panel: Panel, name: str) -> Standing:
        value = self.value(panel, name)
        rooms = list(self.rooms(panel, name))
        if value is None or not all(rooms):
            return FAILED
        violation = sum(max(round(-room.value, 12), 0) for room in rooms if room)
        return Standing(violation, -self.metric.sign * value.value)
