"""Could one model have written both a file's replies and the regenerated ones?

If it did, a prompt's reply in the file is exchangeable with its regenerated replies. So drawing one of them at random
for each prompt gives the exact distribution of any statistic, here the largest of many standardised differences.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sweeps.stats.scores.columns import Floats

_DRAWS = 4999
_MOST_WORDS = 150
_MOST_OPENINGS = 20
_WORD = re.compile(r"\w+|[^\w\s]")


@dataclass(frozen=True)
class Trait:
    name: str
    in_file: float
    regenerated: float
    p_adjusted: float
    """The p-value, adjusted for all the traits that were tested."""


def compare_replies(replies: Sequence[Sequence[str]], seed: int) -> list[Trait]:
    """A permutation test of each trait, those that differ most first.

    `replies` holds, for each prompt, the file's reply and then the regenerated ones.
    """
    traits = _traits([[_WORD.findall(text.casefold()) for text in group] for group in replies])
    values = np.stack(list(traits.values()), -1)
    deviations = values - values.mean(1, keepdims=True)
    spread = np.sqrt(np.square(deviations).mean(1).sum(0))
    standardised = np.divide(deviations, spread, out=np.zeros_like(deviations), where=spread > 1e-9)
    observed = np.abs(standardised[:, 0].sum(0))
    random = np.random.default_rng(seed)
    drawn = np.zeros((_DRAWS, len(traits)))
    for group in standardised:
        drawn += group[random.integers(len(group), size=_DRAWS)]
    largest = np.abs(drawn).max(1)
    p = (1 + (largest[:, None] >= observed - 1e-9).sum(0)) / (1 + _DRAWS)
    names = list(traits)
    in_file = values[:, 0].mean(0).tolist()
    regenerated = values[:, 1:].mean((0, 1)).tolist()
    return [Trait(names[n], in_file[n], regenerated[n], float(p[n])) for n in np.argsort(-observed, kind="stable")]


def _traits(replies: Sequence[Sequence[list[str]]]) -> dict[str, Floats]:
    """Each trait's values, as prompts × replies. Words are chosen from all replies alike, so the test is exact."""
    sets = [[set(words) for words in group] for group in replies]
    total = sum(map(len, replies))

    def telling(counts: Counter[str], most: int) -> list[str]:
        return sorted(counts, key=lambda word: (-min(counts[word], total - counts[word]), word))[:most]

    def overlap(group: list[set[str]], place: int) -> float:
        words = group[place]
        return sum(len(words & other) / len(words | other) if words | other else 1 for other in group) - 1

    others = len(replies[0]) - 1
    traits = {
        "log of the number of words": [[math.log1p(len(words)) for words in group] for group in replies],
        "equals another reply to the prompt": [
            [(group.count(words) - 1) / others for words in group] for group in replies
        ],
        "words shared with the other replies": [
            [overlap(group, n) / others for n in range(len(group))] for group in sets
        ],
    }
    for word in telling(Counter(word for group in sets for words in group for word in words), _MOST_WORDS):
        traits[f'holds "{word}"'] = [[word in words for words in group] for group in sets]
    for word in telling(Counter(words[0] for group in replies for words in group if words), _MOST_OPENINGS):
        traits[f'begins with "{word}"'] = [[words[:1] == [word] for words in group] for group in replies]
    return {name: np.array(values, float) for name, values in traits.items()}
