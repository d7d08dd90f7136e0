"""Clusters that nobody declared: small groups of items, such as one request under four wrappers, that score alike."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy

from sweeps.stats.scores.columns import Codes, Floats

LEAST_GROUPS = 20
_SIZES = range(2, 13)
"""Larger groups are usually a benchmark's fixed subjects, and not draws from a source."""
_FALSE_GROUPINGS = 0.01
_LAST_PART = re.compile(r"[-_/:.#| ][^-_/:.#| ]*$")


@dataclass(frozen=True)
class Grouping:
    description: str
    """What the items of a group have in common, as it ends the sentence "Items ... score alike"."""
    groups: Codes
    """The group of each item, counted from 0."""
    is_by_position: bool = False


def hidden_grouping(ids: Sequence[str], factors: Mapping[str, Codes], levels: Sequence[Floats]) -> Grouping | None:
    """The grouping of a suite's items with the clearest one-way F test, if chance cannot explain it.

    `ids` are in their natural order. `factors` holds each item's level of other columns, and `levels` its mean score
    in each metric.
    """
    groupings = [*_by_position(len(ids)), *_by_label(ids, factors)]
    tests = [(_log_p(grouping.groups, scores), grouping, scores) for grouping in groupings for scores in levels]
    for log_p, grouping, scores in sorted(tests, key=lambda test: test[0]):
        level = np.log(_FALSE_GROUPINGS / len(tests))
        if log_p > level:
            break
        if not grouping.is_by_position:
            return grouping
        is_beyond_cycles = all(_log_p(grouping.groups, rest) <= level for rest in _without_cycles(scores))
        if is_beyond_cycles and not _is_sorted_or_periodic(grouping.groups, scores):
            return grouping
    return None


def _by_position(items: int) -> Iterator[Grouping]:
    positions = np.arange(items)
    for size in _SIZES:
        count = items // size
        if count >= LEAST_GROUPS:
            yield Grouping(f"that follow one another in groups of {size}", positions // size, is_by_position=True)
        if count >= LEAST_GROUPS and count * size == items:
            yield Grouping(f"that stand {count:,} apart", positions % count, is_by_position=True)


def _by_label(ids: Sequence[str], factors: Mapping[str, Codes]) -> Iterator[Grouping]:
    stems = [_LAST_PART.sub("", name) for name in ids]
    endings = [name.removeprefix(stem) for name, stem in zip(ids, stems, strict=True)]
    labellings = {"whose ids begin alike": np.array(stems), "whose ids end alike": np.array(endings)}
    labellings |= {f"with the same {factor}": codes for factor, codes in factors.items()}
    for description, labels in labellings.items():
        groups, distinct = pd.factorize(labels)
        if max(LEAST_GROUPS, len(ids) / max(_SIZES)) <= len(distinct) < len(ids):
            yield Grouping(description, groups)


def _log_p(groups: Codes, scores: Floats) -> float:
    """The log of the one-way F test's p-value, by Wilks's statistic where that is too small for a float."""
    sizes = np.bincount(groups)
    centred = scores - scores.mean()
    total = float(centred @ centred)
    between = float((np.bincount(groups, centred) ** 2 / sizes).sum())
    if total <= 1e-20 * float(scores @ scores):
        return 0.0
    within_share = max(1 - between / total, 1e-12)
    within_df = len(scores) - len(sizes)
    p = scipy.special.betainc(within_df / 2, (len(sizes) - 1) / 2, within_share)
    return float(np.log(p)) if p > 0 else -750 + within_df * float(np.log(within_share))


def _without_cycles(scores: Floats) -> Iterator[Floats]:
    """The scores, less each short cycle in turn. A file that takes its few categories in turn has one."""
    for period in range(2, LEAST_GROUPS):
        phases = np.arange(len(scores)) % period
        yield scores - (np.bincount(phases, scores) / np.bincount(phases))[phases]


def _is_sorted_or_periodic(groups: Codes, scores: Floats) -> bool:
    """Whether near items of different groups score alike too. The likeness is then in the file's order."""
    for lag in range(1, LEAST_GROUPS):
        is_across = groups[lag:] != groups[:-lag]
        steps = (scores[lag:] - scores[:-lag])[is_across]
        if np.mean(steps**2) / 2 < 0.4 * scores.var():
            return True
    return False
