"""The batch sampler of a fine-tune: the row indices for each step."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice

from sweeps.core import UnitError, derive_seed
from trainers.fine_tune import FineTune


def batches_of(groups: Sequence[str], settings: FineTune, seed: int) -> Iterator[list[int]]:
    """Yield the row indices of each step's batch. `groups` holds each row's group."""
    indices = range(len(groups))
    if settings.phases:
        yield from _phase_batches(groups, settings, seed)
    elif settings.steps:
        stream = _cycle_shuffled(indices, seed)
        yield from (list(islice(stream, settings.batch_size)) for _ in range(settings.steps))
    else:
        for epoch in range(settings.epochs):
            order = _shuffled(indices, seed, epoch)
            for start in range(0, len(order), settings.batch_size):
                yield order[start : start + settings.batch_size]


def _phase_batches(groups: Sequence[str], settings: FineTune, seed: int) -> Iterator[list[int]]:
    """Batches in each phase's mix. Each group cycles through its rows, and keeps its position across phases."""
    places = {group: place for place, group in enumerate(dict.fromkeys(groups))}  # a group's name feeds no stream
    streams = {}
    for group in {group for phase in settings.phases for group, proportion in phase.mix.items() if proportion}:
        indices = [index for index, name in enumerate(groups) if name == group]
        if not indices:
            raise UnitError(f"trainer.phases mixes in the group {group}, which has no rows.")
        streams[group] = _cycle_shuffled(indices, derive_seed(seed, places[group]))
    for phase in settings.phases:
        next_groups = _interleave_groups({group: phase.mix.get(group, 0) for group in places})
        for _ in range(phase.steps):
            yield [next(streams[group]) for group in islice(next_groups, settings.batch_size)]


def _interleave_groups(mix: Mapping[str, float]) -> Iterator[str]:
    """Yield the group that is furthest behind its share, endlessly, so that shares hold even in small batches."""
    shares = {group: mix[group] / sum(mix.values()) for group in mix if mix[group]}
    taken: Counter[str] = Counter()
    for turn in count(1):
        behind = {group: turn * share - taken[group] for group, share in shares.items()}
        group = max(behind, key=behind.__getitem__)
        taken[group] += 1
        yield group


def _cycle_shuffled(indices: Sequence[int], seed: int) -> Iterator[int]:
    for epoch in count():
        yield from _shuffled(indices, seed, epoch)


def _shuffled(indices: Sequence[int], seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "order", epoch)).sample(indices, len(indices))
