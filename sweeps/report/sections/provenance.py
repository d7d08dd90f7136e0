"""The sentences on what a table's units were made with."""

from sweeps.core import counted
from sweeps.primitives.records import model_names
from sweeps.results import Results
from sweeps.results.provenance import Provenance
from sweeps.store import DamagedRunError
from sweeps.store.environment import SERVED

_MOST_VALUES_LISTED = 6


def mix_warnings(provenance: Provenance) -> list[str]:
    """A warning for each hosted model that has several names."""
    return [_mixture(fact, units) for fact, units in provenance.items() if _has_several_names(fact, units)]


def mix_notes(provenance: Provenance) -> list[str]:
    """A note for each other fact that varies. The analysis warns where one divides a comparison."""
    notes = []
    for fact, units in provenance.items():
        if len(units) > 1 and not _has_several_names(fact, units):
            notes.append(_mixture(fact, units))
    return notes


def made_with(results: Results, provenance: Provenance) -> str:
    try:
        commit = results.run.environment.get("git_commit")
    except DamagedRunError as error:
        sentences = [str(error)]
    else:
        sentences = [f"Every setting is in {results.run.path}/config.yaml."]
        if commit:
            sentences.append(f"Git commit {commit}.")
    facts = []
    for fact, units in provenance.items():
        label = f"{fact}:" if " " in fact else fact
        facts.append(f"{label} {' and '.join(units)}")
    if facts:
        sentences.append(f"The units were made with {', '.join(facts)}.")
    return " ".join(sentences)


def _has_several_names(fact: str, units: dict[str, int]) -> bool:
    return fact.startswith(SERVED) and len(model_names(units)) > 1


def _mixture(fact: str, units: dict[str, int]) -> str:
    """`units` is the number of units that have each value."""
    if fact.startswith(SERVED):
        subject = f"what the server gave as {fact.removeprefix(SERVED)}"
    elif fact.startswith("device"):
        subject = f"the {fact}"
    else:
        subject = f"versions of {fact}"
    values = [f"{value} ({counted(count, 'unit')})" for value, count in units.items()]
    return f"The table mixes {subject}: {', '.join(values[:_MOST_VALUES_LISTED])}."
