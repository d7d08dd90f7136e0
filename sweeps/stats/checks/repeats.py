"""Whether a repeat of a sweep gives its table again, cell by cell.

The repeat's mean less the original's is paired by item. The two sides' seeds count as independent, which overstates
the noise where they share their random streams. Each interval is at the level 0.05 / cells (Bonferroni), so the chance
that an honest repeat has any cell that is not reproduced is at most about 5%.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sweeps.stats.entries import Entry, Measurand
from sweeps.stats.inference.intervals import ALPHA
from sweeps.stats.inference.quantities import Quantity
from sweeps.stats.panel import Panel

RepeatVerdict = Literal["identical", "within noise", "not reproduced", "cannot tell", "missing"]
"""`missing`: only one of the two tables has the cell."""

_ROUNDING = 1e-9


@dataclass(frozen=True)
class RepeatedCell(Entry):
    candidate: str
    original: float | None
    repeat: float | None
    verdict: RepeatVerdict
    diff: float | None = None
    low: float | None = None
    high: float | None = None
    """With `low`, the interval of `diff`, adjusted for the number of cells."""


def check_repeat(original: Panel, repeat: Panel | None) -> list[RepeatedCell]:
    """A verdict for each cell that the original has a value in. `repeat` is None if it has no scores."""
    values = {}
    whole = [of for of in original.measurands if not of.slice]
    for of in whole:
        for name in original.candidates(of):
            if then := original.quantity(of, name):
                values[of, name] = then
    cells = []
    for (of, name), then in values.items():
        is_there = repeat is not None and of in repeat.measurands and name in repeat.candidates(of)
        now = repeat.quantity(of, name) if repeat and is_there else None
        if repeat is None or now is None:
            cells.append(RepeatedCell(of, name, then.value, None, "missing"))
        elif _has_same_scores(original, repeat, of, name) and abs(now.value - then.value) <= _ROUNDING:
            cells.append(RepeatedCell(of, name, then.value, now.value, "identical", diff=0.0))
        else:
            is_trained = name not in original.design.untrained | original.design.given
            cells.append(_tested(of, name, then, now, ALPHA / len(values), is_trained=is_trained))
    return cells


def _tested(of: Measurand, name: str, then: Quantity, now: Quantity, level: float, *, is_trained: bool) -> RepeatedCell:
    """A difference below the original's standard error is within its noise, however surely pairing shows it.

    Another device, for one, shifts every item's loss a little in the same direction.
    """
    difference = now - _as_other_runs(then)
    low = high = None
    is_within_noise = abs(difference.value) <= max(then.se or 0, _ROUNDING)
    if difference.is_known:
        low = difference.end(-1, level)
        high = difference.end(1, level)
        is_within_noise = is_within_noise or low <= 0 <= high
    lacks_seed_noise = is_trained and name in difference.without_seed_noise
    verdict: RepeatVerdict = "not reproduced"
    if is_within_noise:
        verdict = "within noise"
    elif lacks_seed_noise or not then.is_known:
        verdict = "cannot tell"
    return RepeatedCell(of, name, then.value, now.value, verdict, difference.value, low, high)


def _has_same_scores(original: Panel, repeat: Panel, of: Measurand, name: str) -> bool:
    """Whether every seed has the same score on every item."""
    before = [scored.cells for scored in original.inputs(of, name)]
    after = [scored.cells for scored in repeat.inputs(of, name)]
    if len(before) != len(after):
        return False
    for then, now in zip(before, after, strict=True):
        if not (then and now and np.array_equal(then.values, now.values, equal_nan=True)):
            return False
    return True


def _as_other_runs(quantity: Quantity) -> Quantity:
    """The same quantity, of runs that no other table has."""
    means = {mean: replace(mean, run=f"original {mean.run}") for mean in {*quantity.down, *quantity.up}}
    return replace(
        quantity,
        down={means[mean]: slope for mean, slope in quantity.down.items()},
        up={means[mean]: slope for mean, slope in quantity.up.items()},
        borrowed={replace(part, run=f"original {part.run}"): slope for part, slope in quantity.borrowed.items()},
    )
