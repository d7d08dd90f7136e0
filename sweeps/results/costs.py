"""How long the work took."""

from collections import defaultdict
from collections.abc import Iterable

from sweeps.results.reading import Results
from sweeps.stats import Costs
from sweeps.store import Manifest


def measured_costs(results: Results) -> Costs:
    items_of_suite = results.scores.groupby("suite")["item"].nunique().to_dict()

    def seconds_apiece(*kinds: str) -> float:
        """Seconds for one item, or for one unit where there are no items."""
        slots = {slot.key: slot for slot in results.record.slots if slot.kind in kinds and not slot.purpose}
        done = [slot for slot in slots.values() if slot.key in results.manifests]
        manifests = [results.manifests[slot.key] for slot in done]
        amount = sum(slot.items or items_of_suite.get(slot.suite, 1) for slot in done if slot.rung in (None, 1))
        amount -= sum(manifest.copied for manifest in manifests)
        return busy_seconds(manifests) / amount if amount > 0 else 0.0

    return Costs(seconds_apiece("train"), seconds_apiece("generate", "measure"), seconds_apiece("judge"))


def busy_seconds(manifests: Iterable[Manifest]) -> float:
    """Worker time, summed over workers. Time in which one computed several units at once counts once."""
    by_worker = defaultdict(list)
    for manifest in manifests:
        by_worker[manifest.worker].append(manifest)
    return sum(map(elapsed_seconds, by_worker.values()))


def elapsed_seconds(manifests: Iterable[Manifest]) -> float:
    """The wall-clock time in which any of these units was being computed."""
    total = until = 0.0
    for manifest in sorted(manifests, key=lambda manifest: manifest.started_at):
        total += max(manifest.finished_at - max(manifest.started_at, until), 0)
        until = max(until, manifest.finished_at)
    return total
