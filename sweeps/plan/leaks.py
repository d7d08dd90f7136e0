"""Finding the training prompts that equal, or nearly equal, a prompt that is evaluated."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Literal

import numpy as np
from scipy import sparse

from sweeps.core.errors import clipped, counted

Leak = Literal["equal", "near"]

_NEAR = 0.7
"""The Jaccard similarity of words and word pairs. One word changed in eight reaches it; one in six does not."""
_CONTAINED, _LEAST_WORDS_TO_CONTAIN = 0.9, 8
_CHUNK_PAIRS = 5_000_000
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W_\u2e80-\u9fff]+")  # each CJK character counts as a word


class LeakCheck:
    def __init__(self, evaluated: Iterable[str]) -> None:
        self._exact = {words for words in map(_words, evaluated) if words}
        self._column: dict[object, int] = {}
        for words in self._exact:
            for feature in _features(words):
                self._column.setdefault(feature, len(self._column))
        rows, self._sizes = self._matrix(list(self._exact))
        self._is_long = np.array([len(words) >= _LEAST_WORDS_TO_CONTAIN for words in self._exact], bool)
        self._evaluated = rows.T.tocsr()
        self._known: dict[str, Leak | None] = {}

    def of(self, prompts: Sequence[str]) -> list[Leak | None]:
        """Letter case, spacing and punctuation do not count. A long prompt inside another is near."""
        new = list(dict.fromkeys(prompt for prompt in prompts if prompt not in self._known))
        step = max(_CHUNK_PAIRS // max(len(self._sizes), 1), 1)
        for start in range(0, len(new), step):
            chunk = [_words(prompt) for prompt in new[start : start + step]]
            rows, sizes = self._matrix(chunk)
            shared = (rows @ self._evaluated).tocoo()
            theirs = self._sizes[shared.col]
            similar = shared.data >= _NEAR * (sizes[shared.row] + theirs - shared.data) - 1e-9
            is_long = np.array([len(words) >= _LEAST_WORDS_TO_CONTAIN for words in chunk])
            contained = (shared.data >= _CONTAINED * theirs) & self._is_long[shared.col]
            contained |= (shared.data >= _CONTAINED * sizes[shared.row]) & is_long[shared.row]
            near = set(shared.row[similar | contained].tolist())
            for row, words in enumerate(chunk):
                self._known[new[start + row]] = "equal" if words in self._exact else "near" if row in near else None
        return [self._known[prompt] for prompt in prompts]

    def _matrix(self, prompts: Sequence[tuple[str, ...]]) -> tuple[sparse.csr_matrix, np.ndarray]:
        features = [_features(words) for words in prompts]
        columns = [[self._column[one] for one in own if one in self._column] for own in features]
        starts = np.cumsum([0, *map(len, columns)])
        flat = np.array([column for own in columns for column in own], np.int64)
        shape = len(prompts), len(self._column)
        return sparse.csr_matrix((np.ones(len(flat), np.int32), flat, starts), shape), np.array([*map(len, features)])


def describe(leaks: Sequence[Leak | None], prompts: Sequence[str], what: str) -> str:
    count, example = Counter(leaks), next(prompt for prompt, leak in zip(prompts, leaks, strict=True) if leak)
    shown = clipped(example, 50)
    return (
        f"The leak check dropped {count['equal'] + count['near']:,} of {counted(len(leaks), what)}: "
        f'{count["equal"]:,} equal an evaluated prompt, and {count["near"]:,} nearly do (the first is "{shown}").'
    )


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def _features(words: tuple[str, ...]) -> set[object]:
    return {*words, *pairwise(words)}
