"""The text that evaluated prompts share, such as an instruction or few-shot examples. It is no evidence of a leak."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d

Words = tuple[str, ...]

_PAIR, _PHRASE, _PASSAGE = 2, 8, 16
"""The lengths of the runs of words that are counted."""
_MANY_PROMPTS = 5
_FRACTION_WITH_A_PHRASE = 0.05
"""Requests that were written one by one share phrases too, but each is in few of them."""
_FRACTION_WITH_A_PAIR, _LEAST_PROMPTS_FOR_PAIRS = 0.8, 10


class Boilerplate:
    """Finds it by the runs of words (n-grams) that recur in a suite. The shorter a run, the more prompts need it."""

    def __init__(self, suites: Sequence[Collection[Words]]) -> None:
        """Each suite is given as its distinct prompts."""
        self._recurring: dict[int, Counter[int]] = {_PHRASE: Counter(), _PASSAGE: Counter()}
        """By their length, the runs that recur, each with the number of prompts that have it."""
        self._usual: dict[int, set[int]] = {_PAIR: set(), _PHRASE: set()}
        """By their length, the runs that most prompts of a suite have."""
        for prompts in suites:
            self._learn(prompts)

    def in_prompt(self, words: Words) -> list[bool]:
        """For each word, whether it is boilerplate.

        The part of a prompt that recurs least is its own, even if it does recur, as a request does in many wrappers.
        """
        if not any(self._recurring.values()) and not any(self._usual.values()):
            return [False] * len(words)
        recurrences = np.ones(len(words), np.int64)
        for length, counts in self._recurring.items():
            if counts and len(words) >= length:
                of_runs = [counts.get(run, 1) for run in _runs(words, length)]
                recurrences = np.maximum(recurrences, _of_words(of_runs, length))
        is_shared = recurrences >= 2 * min(recurrences, default=1)
        for length, usual in self._usual.items():
            if usual and len(words) >= length:
                is_shared |= _of_words([run in usual for run in _runs(words, length)], length) > 0
        return list(is_shared.tolist())

    def _learn(self, prompts: Collection[Words]) -> None:
        for run, count in _counts(prompts, _PASSAGE).items():
            if count >= _MANY_PROMPTS:
                self._recurring[_PASSAGE][run] += count
        for run, count in _counts(prompts, _PHRASE).items():
            is_in_most = count > max(len(prompts) / 2, 1)
            is_in_many = count >= max(_MANY_PROMPTS, _FRACTION_WITH_A_PHRASE * len(prompts))
            if is_in_most or is_in_many:
                self._recurring[_PHRASE][run] += count
            if is_in_most and is_in_many:
                self._usual[_PHRASE].add(run)
        if len(prompts) >= _LEAST_PROMPTS_FOR_PAIRS:
            counts = _counts(prompts, _PAIR)
            self._usual[_PAIR].update(run for run in counts if counts[run] >= _FRACTION_WITH_A_PAIR * len(prompts))


def _of_words(of_runs: Sequence[int], length: int) -> NDArray[np.int64]:
    """For each word, the largest value of the runs that it is in."""
    padded = np.concatenate([of_runs, np.zeros(length - 1, np.int64)])
    largest: NDArray[np.int64] = maximum_filter1d(padded, length, mode="constant", origin=(length - 1) // 2)
    return largest


def _counts(prompts: Collection[Words], length: int) -> Counter[int]:
    """The number of prompts that have each run."""
    counts: Counter[int] = Counter()
    for words in prompts:
        counts.update(set(_runs(words, length)))
    return counts


def _runs(words: Words, length: int) -> Iterator[int]:
    """The hash of each run of so many words, in order."""
    return map(hash, zip(*(words[start:] for start in range(length)), strict=False))
