"""Splits a step's sequences into micro-batches, by a budget of tokens."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trainers.fine_tuning.learner import StepSequence


@dataclass(frozen=True)
class Budget:
    """The limits of one micro-batch. A single bundle of sequences is always allowed."""

    tokens: int
    sequences: int | None
    packs: bool
    """Whether batches are packed. If not, padding counts as tokens."""

    def cost(self, micro_batch: Sequence[StepSequence]) -> int:
        lengths = [len(each.sequence.tokens) for each in micro_batch]
        return sum(lengths) if self.packs else len(lengths) * max(lengths, default=0)

    def split(self, sequences: Sequence[StepSequence]) -> list[list[StepSequence]]:
        """Micro-batches of about equal size. Each run's sequences stay side by side."""
        runs = {owner: place for place, owner in enumerate(dict.fromkeys(each.owner for each in sequences))}
        if self.packs:  # sequences with a common prefix become neighbours
            ordered = sorted(sequences, key=lambda each: (runs[each.owner], each.sequence.tokens))
        else:
            ordered = sorted(sequences, key=lambda each: (runs[each.owner], len(each.sequence.tokens)))
        total = sum(len(each.sequence.tokens) for each in ordered)
        even_size = total / max(math.ceil(total / self.tokens), 1)
        micro_batches: list[list[StepSequence]] = []
        tokens = longest = 0
        for bundle in bundles_of(ordered):
            lengths = [len(each.sequence.tokens) for each in bundle]
            count = len(bundle) + (len(micro_batches[-1]) if micro_batches else 0)
            grown = tokens + sum(lengths) if self.packs else count * max(longest, *lengths)
            if not micro_batches or grown > self.tokens or tokens >= even_size or count > (self.sequences or count):
                micro_batches.append([])
                tokens = longest = 0
            micro_batches[-1] += bundle
            tokens, longest = tokens + sum(lengths), max(longest, *lengths)
        return micro_batches


def bundles_of(sequences: Sequence[StepSequence]) -> list[list[StepSequence]]:
    """The groups of sequences that must share a pass, in the order of their first members."""
    bundles = defaultdict(list)
    for each in sequences:
        bundles[each.bundle].append(each)
    return list(bundles.values())
