"""The leak check (decontamination): finds the training prompts that equal, or nearly equal, an evaluated prompt.

Text that evaluated prompts share, such as an instruction or few-shot examples, is boilerplate, and no sign of a leak.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, pairwise
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.ndimage import maximum_filter1d

from sweeps.core import Examples, InputError, Item, counted, digest
from sweeps.data.chat_markup import without_marks
from sweeps.data.examples import chunks_of, subset
from sweeps.data.files.cache import cached_folder
from sweeps.primitives.hashing import digest_file

Leak = Literal["equal", "near"]
Evaluated = Sequence[Sequence[str]]
"""The prompts of each suite."""
Places = NDArray[np.int32]

_NEAR = 0.7
"""The Jaccard similarity of words and word pairs from which a prompt is near.
 One word changed in eight reaches it; one in six does not."""
_CONTAINED = 0.9
_LEAST_WORDS_TO_CONTAIN = 8
_LEAST_WORDS_TO_TELL = 4
"""Fewer words of their own, such as two numbers, make two prompts near only if their boilerplate is alike too."""
_CHUNK_PAIRS = 20_000_000
_PAIRS_AT_ONCE = 50_000
_ROWS_AT_ONCE = 1000
_CODES: dict[Leak | None, int] = {None: 0, "near": 1, "equal": 2}
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W_\u2e80-\u9fff]+")  # each CJK character counts as a word

Words = tuple[str, ...]

# The lengths of the runs of words that are counted to find boilerplate.
_PAIR = 2
_PHRASE = 8
_PASSAGE = 16
_MANY_PROMPTS = 5
_FRACTION_WITH_A_PHRASE = 0.05
"""Requests that were written one by one share phrases too, but each is in few of them."""
_FRACTION_WITH_A_PAIR = 0.8
_LEAST_PROMPTS_FOR_PAIRS = 10


@dataclass(frozen=True)
class _Features:
    """The words and word pairs of some prompts, or of a part of each."""

    matrix: sparse.csr_matrix
    """Prompts × the features of the evaluated prompts, the rarest first."""
    sizes: NDArray[np.int64]
    """Each prompt's number of features, with those that no evaluated prompt has."""
    words: NDArray[np.int64]

    @property
    def is_long(self) -> NDArray[np.bool_]:
        return self.words >= _LEAST_WORDS_TO_CONTAIN

    def rarest(self, least_shared: float, among: NDArray[np.bool_] | bool = True) -> sparse.csr_matrix:
        """Each prompt's rarest features, one of which is in any set that has the fraction `least_shared` of them."""
        starts = self.matrix.indptr[:-1]
        lengths = np.diff(self.matrix.indptr)
        spare = np.maximum(np.ceil(least_shared * self.sizes - 1e-6).astype(np.int64) - 1, 0)
        ends = np.where(among, starts + lengths - spare, starts)
        rarest = self.matrix.copy()
        rarest.data[np.arange(rarest.nnz) >= np.repeat(ends, lengths)] = 0
        rarest.eliminate_zeros()
        return rarest


@dataclass(frozen=True)
class _Prompts:
    whole: _Features
    distinctive: _Features
    """Without the boilerplate."""


class LeakCheck:
    """Compares prompts without their boilerplate.

    Only the pairs that share a rare feature are compared (prefix filtering), so its time grows about linearly.
    """

    def __init__(self, *suites: Iterable[str]) -> None:
        """Each suite is given as its prompts."""
        distinct = [dict.fromkeys(filter(None, map(_words, prompts))) for prompts in suites]
        self._boilerplate = Boilerplate(distinct)
        self._exact = dict.fromkeys(chain.from_iterable(distinct))
        counts = Counter(feature for words in self._exact for feature in _features(words))
        self._column = {feature: column for column, feature in enumerate(sorted(counts, key=counts.__getitem__))}
        self._evaluated = self._prompts(list(self._exact))
        distinctive = self._evaluated.distinctive
        self._by_feature = self._evaluated.whole.matrix.T.tocsr()
        self._to_be_near = distinctive.rarest(_NEAR).T.tocsr()
        self._to_be_contained = distinctive.rarest(_CONTAINED, distinctive.is_long).T.tocsr()

    def of(self, prompts: Sequence[str]) -> list[Leak | None]:
        """How each prompt leaks, if it does. Case, spacing and punctuation are ignored. A contained prompt is near."""
        leaks: list[Leak | None] = []
        for chunk in chunks_of(map(_words, prompts), max(_CHUNK_PAIRS // max(len(self._exact), 1), 100)):
            near = self._near(self._prompts(chunk))
            for row, words in enumerate(chunk):
                if words in self._exact:
                    leaks.append("equal")
                else:
                    leaks.append("near" if row in near else None)
        return leaks

    def _near(self, ours: _Prompts) -> set[int]:
        pairs = ours.distinctive.rarest(_NEAR) @ self._to_be_near
        pairs += ours.distinctive.rarest(_CONTAINED, ours.distinctive.is_long) @ self._by_feature
        pairs += ours.whole.matrix @ self._to_be_contained
        pairs = pairs.tocoo()
        near: set[int] = set()
        for start in range(0, pairs.nnz, _PAIRS_AT_ONCE):
            rows = pairs.row[start : start + _PAIRS_AT_ONCE]
            columns = pairs.col[start : start + _PAIRS_AT_ONCE]
            near.update(rows[_are_near(ours, rows, self._evaluated, columns)].tolist())
        return near

    def _prompts(self, prompts: Sequence[Words]) -> _Prompts:
        whole = self._table([_features(words) for words in prompts], [len(words) for words in prompts])
        shared = [self._boilerplate.in_prompt(words) for words in prompts]
        if not any(map(any, shared)):
            return _Prompts(whole, whole)
        distinctive = list(map(_distinctive_features, prompts, shared))
        return _Prompts(whole, self._table(distinctive, [is_shared.count(False) for is_shared in shared]))

    def _table(self, features: Sequence[set[object]], words: Sequence[int]) -> _Features:
        rows = [sorted(self._column[feature] for feature in row if feature in self._column) for row in features]
        flat = np.fromiter(chain.from_iterable(rows), np.int64)
        starts = np.cumsum([0, *map(len, rows)])
        matrix = sparse.csr_matrix((np.ones(len(flat), np.int32), flat, starts), (len(rows), len(self._column)))
        return _Features(matrix, np.array([len(row) for row in features], np.int64), np.array(words, np.int64))


def _are_near(ours: _Prompts, rows: Places, theirs: _Prompts, columns: Places) -> NDArray[np.bool_]:
    """For each pair of one of our prompts and one of theirs, whether they nearly equal each other."""

    def shared(our: _Features, their: _Features) -> NDArray[np.int64]:
        return np.asarray(our.matrix[rows].multiply(their.matrix[columns]).sum(axis=1)).ravel()

    def are_similar(our: _Features, their: _Features) -> NDArray[np.bool_]:
        both = shared(our, their)
        return both >= _NEAR * (our.sizes[rows] + their.sizes[columns] - both) - 1e-9

    is_telling = ours.distinctive.words[rows] >= _LEAST_WORDS_TO_TELL
    is_similar = are_similar(ours.distinctive, theirs.distinctive)
    is_similar &= is_telling | are_similar(ours.whole, theirs.whole)
    is_in_theirs = shared(ours.distinctive, theirs.whole) >= _CONTAINED * ours.distinctive.sizes[rows]
    is_in_theirs &= ours.distinctive.is_long[rows]
    holds_theirs = shared(ours.whole, theirs.distinctive) >= _CONTAINED * theirs.distinctive.sizes[columns]
    holds_theirs &= theirs.distinctive.is_long[columns]
    return is_similar | is_in_theirs | holds_theirs


def without_leaked_items(items: Sequence[Item], evaluated: Evaluated, what: str) -> tuple[list[Item], list[str]]:
    """The items that are not evaluated, and a note on the others."""
    requests = ([item.request] for item in items)
    is_kept, notes = _find_leaks(digest([item.request for item in items]), requests, evaluated, what)
    return list(compress(items, is_kept)), notes


def without_leaked_examples(examples: Examples, evaluated: Evaluated) -> tuple[Examples, list[str]]:
    """The examples of which no trained turn answers an evaluated prompt, and a note on the others."""
    is_kept, notes = _find_leaks(examples.digest, (row.requests for row in examples.rows), evaluated, "training row")
    return subset(examples, is_kept), notes


def _find_leaks(
    rows_digest: str, requests: Iterable[list[str]], evaluated: Evaluated, what: str
) -> tuple[NDArray[np.bool_], list[str]]:
    """Which rows to keep, and a note. `requests` holds each row's prompts, and is read only on a cache miss."""

    def fill(folder: Path) -> None:
        check = LeakCheck(*evaluated)
        codes = bytearray()
        first = ""
        for rows in chunks_of(requests, _ROWS_AT_ONCE):
            leaks = iter(check.of([prompt for prompts in rows for prompt in prompts]))
            for prompts in rows:
                row_codes = [_CODES[next(leaks)] for _ in prompts]
                codes.append(max(row_codes))
                if codes[-1] and not first:
                    first = prompts[row_codes.index(codes[-1])]
        (folder / "codes").write_bytes(codes)
        (folder / "first.json").write_text(json.dumps(_both_ends(first)))

    code = digest_file(Path(__file__))
    folder = cached_folder("leaks", [rows_digest, digest(evaluated), code], fill)
    codes = np.fromfile(folder / "codes", np.uint8)
    kept, near, equal = np.bincount(codes, minlength=len(_CODES)).tolist()
    if not near + equal:
        return codes == 0, []
    if not kept:
        raise InputError(f"every {what} is also evaluated. Use other prompts, or set leak_check=false.")
    first = json.loads((folder / "first.json").read_bytes())
    return codes == 0, [
        f"The leak check dropped {equal + near:,} of {counted(len(codes), what)}: "
        f'{equal:,} equal an evaluated prompt, and {near:,} nearly do (the first is "{first}").'
    ]


def _both_ends(prompt: str) -> str:
    """A prompt in short. Its start alone may be an instruction that every prompt has."""
    return prompt if len(prompt) <= 80 else f"{prompt[:30]}…{prompt[-50:]}"


def _words(text: str) -> Words:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", without_marks(text)).casefold()))


def _features(words: Words) -> set[object]:
    return {*words, *pairwise(words)}


def _distinctive_features(words: Words, is_shared: Sequence[bool]) -> set[object]:
    kept_words = [None if shared else word for word, shared in zip(words, is_shared, strict=True)]
    return {*filter(None, kept_words), *filter(all, pairwise(kept_words))}


class Boilerplate:
    """The runs of words (n-grams) that recur in a suite. The shorter a run, the more prompts must have it."""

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

        The part of a prompt that recurs least is distinctive, even if it recurs, as a request does in many wrappers.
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
