"""How a config or a flag names a metric: `name` or `suite.name`, perhaps with an ending that derives another from it.

`asr@any5` is 1 where any of 5 generations is, `asr@worst:category` is the worst category's mean, and
`asr@any5@worst:category` is both.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from sweeps.core import InputError, Metric, short_list, suggest
from sweeps.stats.inference.composites import Composite

Reference = tuple[str | None, str]
"""A suite and a metric. A composite has no suite."""

_DERIVED = re.compile(
    r"(?P<stem>.+?)"
    r"(?P<of_replies>@(?P<draws>any|all)(?P<k>[1-9]\d*)|@length_controlled)?"
    r"(@(?P<over>macro|worst):(?P<factor>.+))?",
    re.S,
)
_ENDINGS = "A metric can end in @anyK or @allK (as in @any5), @length_controlled, @macro:COLUMN or @worst:COLUMN."


@dataclass(frozen=True)
class Derivation:
    """What a derived metric's name says."""

    stem: str
    """The metric that it is derived from."""
    of_replies: str
    """The ending that changes each item's score, such as `@any5`. Empty if there is none."""
    draws: str | None
    """`any` or `all` of `k` generations."""
    k: int
    over: str | None
    """`macro` or `worst`, over the levels of `factor`."""
    factor: str

    @classmethod
    def of(cls, name: str) -> Self | None:
        match = _DERIVED.fullmatch(name)
        if not match or match["stem"] == name:
            return None
        k = int(match["k"] or 0)
        return cls(match["stem"], match["of_replies"] or "", match["draws"], k, match["over"], match["factor"] or "")

    @property
    def controls_length(self) -> bool:
        return bool(self.of_replies and not self.draws)


def stem_of(name: str) -> str:
    derivation = Derivation.of(name)
    return derivation.stem if derivation else name


def renamed(metric: Metric, name: str) -> Metric:
    """A derived metric has its stem's range and direction."""
    return replace(metric, name=name, by=())


def derived_references(
    names: Iterable[str], metrics: Sequence[Reference], composites: Iterable[str]
) -> list[Reference]:
    """The derived metrics among these names, but for any that `metrics` has already."""
    references = []
    for name in names:
        derivation = Derivation.of(name)
        if not derivation or _matches(name, metrics):
            continue
        if derivation.stem in composites:
            raise InputError(f"{name}: {derivation.stem} is a composite. Put the ending on the metrics inside it.")
        suite, stem = resolve_metric(derivation.stem, metrics, name)
        references.append((suite, stem + name.removeprefix(derivation.stem)))
    return list(dict.fromkeys(references))


def resolve_inputs(name: str, composite: Composite, metrics: Sequence[Reference]) -> dict[str, Reference]:
    """The suite and metric that each of a composite's references stands for."""
    if name in (metric for _, metric in metrics):
        raise InputError(f"composites.{name}: a metric already has this name.")
    return {reference: resolve_metric(reference, metrics, f"composites.{name}") for reference in composite.inputs}


def resolve_metric(reference: str, metrics: Sequence[Reference], owner: str) -> Reference:
    """The suite and name of the metric that `name` or `suite.name` refers to. `owner` is for errors."""
    matches = _matches(reference, metrics)
    if not matches:
        names = dict.fromkeys(name for _, name in metrics)
        hint = _ENDINGS if reference.partition("@")[0] in names else suggest(reference, names)
        raise InputError(f"{owner}: {reference} is not a metric. {hint}")
    if len(matches) > 1:
        choices = short_list(f"{suite}.{name}" for suite, name in matches)
        raise InputError(f"{owner}: several suites give {reference}. Name one of: {choices}.")
    return matches[0]


def _matches(reference: str, metrics: Sequence[Reference]) -> list[Reference]:
    return [(suite, name) for suite, name in dict.fromkeys(metrics) if reference in (name, f"{suite}.{name}")]
