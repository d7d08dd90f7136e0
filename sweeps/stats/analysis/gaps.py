"""How a candidate's scores differ between two contexts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sweeps.stats.entries import Difference
from sweeps.stats.inference.significance import Family, level_of_look
from sweeps.stats.panel import Panel


@dataclass(frozen=True)
class Gap(Difference):
    """The measurand's context minus `against`, paired by cluster and by seed."""

    candidate: str
    against: str


def context_gaps(panel: Panel, pairs: Sequence[tuple[str, str]]) -> list[Gap]:
    """The gap of each candidate between each pair of contexts. The gaps of one metric are adjusted together."""
    measurands, gaps = [of for of in panel.measurands if not of.slice], []
    for family in dict.fromkeys(replace(of, step=None, context=None) for of in measurands):
        made = []
        for context, against in pairs:
            for of in (of for of in measurands if replace(of, step=None) == replace(family, context=context)):
                other = replace(of, context=against)
                for name in panel.candidates(of) if other in measurands else []:
                    if (here := panel.quantity(of, name)) and (there := panel.quantity(other, name)):
                        made.append((of, (here - there).without_loans, name, against))
        tested = Family.of([gap for _, gap, _, _ in made], level_of_look(panel.question.earlier_looks))
        for place, (of, _, name, against) in enumerate(made):
            gaps.append(Gap(**tested.fields(place, of), candidate=name, against=against))
    return gaps
