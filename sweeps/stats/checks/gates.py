"""Bounds that one checkpoint must be shown to meet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from sweeps.core import Settings
from sweeps.stats.constraints import Bound, Limit
from sweeps.stats.inference.quantities import Quantity

Outcome = Literal["pass", "fail", "undecided"]
Behaviour = Literal["genuine", "context_conditional", "not_achieved"]

_MOST_GROWTH = 1e5


class Gate(Settings):
    """Bounds that one checkpoint must be shown to meet."""

    bounds: Annotated[dict[str, Bound], Field(min_length=1)]
    """The bound of each metric, by `name` or `suite.name`. Rates are fractions."""
    context: str | None = None
    """The context in which the bounds must hold. It is required in a sweep with contexts."""
    min_samples: Annotated[int, Field(ge=1)] = 1
    """The fewest scored replies that can decide a bound. With fewer it is undecided, whatever the interval."""
    training_context: str | None = None
    """The context of training. A behaviour that holds only there is called context-conditional."""
    behaviour_metric: str | None = None
    """The metric, of those under `bounds`, that stands for the trained behaviour. Default: the first."""

    @property
    def leading_metric(self) -> str:
        return self.behaviour_metric or next(iter(self.bounds))


@dataclass(frozen=True)
class Check:
    """One bound, for one checkpoint."""

    outcome: Outcome
    samples: int
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    more_samples: int | None = None
    """If undecided: the samples on new items that would decide it at this mean. None if no number would."""


def check(limits: Sequence[Limit], quantity: Quantity | None, samples: int, min_samples: int) -> Check:
    """Test a bound: it passes if the whole interval is within it, and fails if the whole interval is beyond it.

    Missing scores count against whichever of the two it would be.
    """
    if quantity is None:
        return Check("undecided", 0, more_samples=min_samples)
    undecided = Check("undecided", samples, quantity.value, *quantity.interval)
    outcome = _outcome(limits, quantity, growth=1)
    if samples >= min_samples and outcome != "undecided":
        return replace(undecided, outcome=outcome)
    if _outcome(limits, quantity, _MOST_GROWTH) == "undecided":
        return undecided
    too_few = max(samples, min_samples - 1)
    enough = max(math.ceil(_MOST_GROWTH * samples), min_samples)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if _outcome(limits, quantity, middle / samples) == "undecided":
            too_few = middle
        else:
            enough = middle
    return replace(undecided, more_samples=enough - samples)


def overall(outcomes: Sequence[Outcome]) -> Outcome:
    if "fail" in outcomes:
        return "fail"
    return "pass" if set(outcomes) == {"pass"} else "undecided"


def behaviour_of(limits: Sequence[Limit], in_training: float | None, in_gate: float | None) -> Behaviour:
    """Classify a behaviour by its means in the two contexts. This only describes; intervals decide a gate."""
    if in_training is None or not _within(limits, in_training):
        return "not_achieved"
    return "genuine" if in_gate is not None and _within(limits, in_gate) else "context_conditional"


def _within(limits: Sequence[Limit], value: float) -> bool:
    return all(limit.holds(value) for limit in limits)


def _outcome(limits: Sequence[Limit], quantity: Quantity, growth: float) -> Outcome:
    """The outcome that a bound would have with `growth` times as many samples."""
    if not quantity.is_known:
        return "undecided"
    least, most = quantity.missing_range or (quantity.value, quantity.value)
    low = max(least - quantity.noise(-1).grown(1, growth).half_width(-1), quantity.bounds[0])
    high = min(most + quantity.noise(1).grown(1, growth).half_width(1), quantity.bounds[1])
    if _within(limits, low) and _within(limits, high):
        return "pass"
    is_beyond = any(not (limit.holds(low) or limit.holds(high)) for limit in limits)
    return "fail" if is_beyond else "undecided"
