"""What else differs between the two sides of a comparison: a hosted model's version, a library or a device."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sweeps.core import short_list

MODEL_VERSION = "version"
"""The fact that holds the name which a server gives its hosted model."""
BACKEND = "backend"
"""The fact that holds the server's fingerprint and provider."""


class Fact(NamedTuple):
    """Something that units were made with, and that no config sets."""

    name: str
    """A library, `device`, MODEL_VERSION or BACKEND."""
    stage: str
    """The kind of the units, such as `train`."""
    model: str = ""
    """The hosted model that it is about."""


Facts = Mapping[Fact, frozenset[str]]
"""The values that each fact has in the units behind some scores."""


@dataclass(frozen=True)
class Confound:
    """A fact that could explain a difference as well as the candidates could."""

    fact: Fact
    sides: tuple[frozenset[str], frozenset[str]]

    @property
    def explanation(self) -> str:
        """What differs, and how to get a verdict."""
        fact = self.fact
        if fact.name == MODEL_VERSION:
            names = short_list(sorted(self.sides[0] | self.sides[1]))
            setting = "judge.model" if fact.stage == "judge" else "model"
            return (
                f"the server gave {fact.model} as {names}, and two versions of a model are never compared. "
                f"A new {setting}.revision asks one version for everything."
            )
        first, second = sorted(short_list(sorted(values)) for values in self.sides)
        subject = f"the backend of {fact.model}" if fact.model else fact.name
        return (
            f"the two sides' {fact.stage} units differ in {subject} ({first} against {second}). "
            "To compute both sides alike, run the sweep with a new out=. If you know that it changes no result, "
            f"run it again with 'ignore_differences=[{fact.name}]', which computes nothing."
        )


def merged(all_facts: Iterable[Facts]) -> Facts:
    values: defaultdict[Fact, frozenset[str]] = defaultdict(frozenset)
    for facts in all_facts:
        for fact, more in facts.items():
            values[fact] |= more
    return dict(values)


def confounds_between(first: Sequence[Facts], second: Sequence[Facts]) -> list[Confound]:
    """The facts that divide two sides: both have the fact, and they share none of its values.

    For the version of a hosted model, it is enough that there are two.
    """
    first_facts = merged(first)
    second_facts = merged(second)
    confounds = []
    for fact in sorted(first_facts.keys() | second_facts.keys()):
        first_values = first_facts.get(fact, frozenset())
        second_values = second_facts.get(fact, frozenset())
        mixes_versions = fact.name == MODEL_VERSION and len(first_values | second_values) > 1
        divides = first_values and second_values and first_values.isdisjoint(second_values)
        if mixes_versions or divides:
            confounds.append(Confound(fact, (first_values, second_values)))
    return confounds
