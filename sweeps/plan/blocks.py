"""A suite's items, cut into the blocks that are generated, judged and stored together."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property

from sweeps.core import InputError, Item, Suite, digest
from sweeps.store.layout import SCORE_COLUMNS

CLUSTERS_PER_BLOCK = 64


@dataclass(frozen=True)
class Block:
    items: list[Item]

    @cached_property
    def prompts(self) -> str:
        """A digest of what the model sees."""
        return digest([(item.id, item.messages) for item in self.items])

    @cached_property
    def content(self) -> str:
        """A digest of what the scores depend on."""
        return digest([asdict(item) for item in self.items])


def blocks_of(name: str, suite: Suite) -> tuple[list[Block], int]:
    """The blocks, and how many clusters there are without the suite's `limit`.

    In hash order, so that the file's order does not matter and a higher `limit` keeps every full block.
    """
    items = suite.items()
    if not items:
        raise InputError(f"suites.{name} has no items.")
    [(commonest, count)] = Counter(item.id for item in items).most_common(1)
    if count > 1:
        raise InputError(f'suites.{name} has {count} items with the id "{commonest}". Each must be unique.')
    if reserved := {factor for item in items for factor in item.factors}.intersection(SCORE_COLUMNS):
        raise InputError(f'suites.{name} has a factor called "{min(reserved)}", which the table of scores reserves.')

    clusters: defaultdict[str, list[Item]] = defaultdict(list)
    for item in sorted(items, key=lambda item: item.id):
        clusters[cluster_of(item)].append(item)
    chosen = sorted(clusters, key=digest)[: suite.limit]
    blocks = [
        Block([item for cluster in chosen[start : start + CLUSTERS_PER_BLOCK] for item in clusters[cluster]])
        for start in range(0, len(chosen), CLUSTERS_PER_BLOCK)
    ]
    return blocks, len(clusters)


def cluster_of(item: Item) -> str:
    return f"item:{item.id}" if item.cluster is None else item.cluster
