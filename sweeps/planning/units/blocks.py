"""Items, cut into the blocks that are generated, judged and stored together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from sweeps.core import InputError, Item, Suite, digest
from sweeps.core.contracts.suite import split_of
from sweeps.primitives.hashing import keyed_fields
from sweeps.store.layout import SCORE_COLUMNS

CLUSTERS_PER_BLOCK = 64


@dataclass(frozen=True)
class Block:
    items: list[Item]

    @cached_property
    def prompts(self) -> str:
        """A digest of what the model sees."""
        return digest(
            [(item.id, item.messages, *filter(None, [item.prefill, item.tools, item.payload])) for item in self.items]
        )

    @cached_property
    def content(self) -> str:
        """A digest of what the scores depend on."""
        return digest([keyed_fields(item) for item in self.items])


def items_of(owner: str, suite: Suite) -> list[Item]:
    """The items of the suite's split, checked. `owner` names the suite in errors. `blocks_of` applies its `limit`."""
    items = suite.items()
    if not items:
        raise InputError(f"{owner} has no items.")
    [(commonest, count)] = Counter(item.id for item in items).most_common(1)
    if count > 1:
        raise InputError(f'{owner} has {count} items with the id "{commonest}". Each must be unique.')
    if reserved := {factor for item in items for factor in item.factors}.intersection(SCORE_COLUMNS):
        raise InputError(f'{owner} has a factor called "{min(reserved)}", which the table of scores reserves.')

    share = suite.dev_share
    seed = suite.split_seed
    kept = [item for item in items if suite.split in ("all", split_of(item.cluster_id, share, seed))]
    if not kept:
        raise InputError(f"none of the {len(items):,} items of {owner} falls in the split {suite.split}.")
    return kept


def blocks_of(items: Sequence[Item], limit: int | None = None) -> list[Block]:
    """The first `limit` clusters of items, in blocks.

    Clusters are taken in hash order, so the file's order does not matter, and a higher limit keeps every full block.
    """
    clusters: defaultdict[str, list[Item]] = defaultdict(list)
    for item in sorted(items, key=lambda item: item.id):
        clusters[item.cluster_id].append(item)
    chosen = sorted(clusters, key=digest)[:limit]
    return [
        Block([item for cluster in chosen[start : start + CLUSTERS_PER_BLOCK] for item in clusters[cluster]])
        for start in range(0, len(chosen), CLUSTERS_PER_BLOCK)
    ]


def placeholder_items(owner: str, count: int | None) -> list[Item]:
    """Placeholders for items that cannot be downloaded, so that their units can at least be counted."""
    return [Item(f"{owner} {n}", [{"role": "user", "content": "?"}]) for n in range(count or CLUSTERS_PER_BLOCK)]
