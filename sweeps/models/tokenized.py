"""Examples as tokens. They are tokenised once for a model, kept in the cache, and cut to length as they are read."""

import json
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sweeps.data.examples import Examples, LazyRows, chunks_of
from sweeps.data.files.cache import RecordFile, cached_folder
from sweeps.models.chat import ChatFormat
from sweeps.models.chat.training_rows import shared_length
from sweeps.models.chat.turns import TEXT_LEFT_OUT
from sweeps.models.model import Model, tokenizer_digest
from sweeps.primitives.errors import InputError
from sweeps.primitives.records import Example, TokenSequence
from sweeps.primitives.text import clipped

_INDEX = "index.npy"
_SUMMARY = "summary.json"
_REPLY, _UNDESIRABLE, _PAIR = range(3)
"""The kinds of row: a reply to learn, one to avoid, and a preference pair."""
_ROWS_PER_TASK = 500
_ROWS_PER_PROCESS = 25_000
"""The fewest rows that pay for starting a tokenising process."""
_MOST_PROCESSES = 16
_NEVER = 2**31 - 1
_LOSS = re.compile(r"[\d,]+ of [\d,]+ [\w -]+ were (truncated|dropped)")


@dataclass(frozen=True)
class TokenizedRow:
    sequences: list[TokenSequence]
    group: str
    rejected: list[TokenSequence] = field(default_factory=list)
    """The worse side of a pair, or a reply to avoid, which has no `sequences`."""

    @property
    def trained_tokens(self) -> int:
        return sum(sequence.trained_tokens for sequence in self.sequences)


class TokenizedRows(LazyRows[TokenizedRow]):
    """The examples that have something to train on within `max_tokens`, in their order.

    A cut reply loses its end token too: the model should not learn to stop in the middle of a sentence.
    """

    def __init__(self, examples: Examples, model: Model, max_tokens: int) -> None:
        chat_settings = [model.thinking, model.system_prompt, model.context_tokens, model.plain_text]
        depends_on = [examples.digest, tokenizer_digest(model), *chat_settings, model.chat_template_kwargs]
        folder = cached_folder("tokens", depends_on, partial(_tokenize, examples, model))
        self._examples = examples
        self._records = RecordFile(folder)
        self._summary = json.loads((folder / _SUMMARY).read_bytes())
        self.max_tokens = min(max_tokens, self._summary["context_tokens"])
        self.group_names: list[str] = self._summary["groups"]
        groups, first_trained, self._longest, self._total, differs_at, kinds = np.load(folder / _INDEX).T
        has_room = (self._longest > 0) & (first_trained < self.max_tokens)
        self._alike = np.flatnonzero(has_room & (differs_at >= self.max_tokens))
        self.places = np.flatnonzero(has_room & (differs_at < self.max_tokens))
        """Each row's index among the examples."""
        self.groups = groups[self.places]
        """Each row's group, as an index into `group_names`."""
        counts = np.bincount(kinds[self.places], minlength=3).tolist()
        self.replies, self.undesirable, self.pairs = counts
        """How many rows are a reply to learn, a reply to avoid, and a preference pair."""
        self.rejected = int((self._longest == 0).sum())
        """How many examples the chat template cannot render."""
        self.dropped = len(groups) - len(self.places) - self.rejected - len(self._alike)
        """How many examples have a prompt that leaves no room for a reply."""
        self.is_truncated = self._longest[self.places] > self.max_tokens

    def __len__(self) -> int:
        return len(self.places)

    def row(self, place: int) -> TokenizedRow:
        chosen: list[TokenSequence] = []
        rejected: list[TokenSequence] = []
        for is_rejected, sequence in _unpack(self._records[self.places[place]]):
            truncated = sequence.truncated(self.max_tokens)
            if truncated.spans:
                side = rejected if is_rejected else chosen
                side.append(truncated)
        return TokenizedRow(chosen, self.group_names[self.groups[place]], rejected)

    @property
    def token_counts(self) -> NDArray[np.int64]:
        """The number of tokens in each row's sequences."""
        counts: NDArray[np.int64] = self._total[self.places].astype(np.int64)
        for place in np.flatnonzero(self.is_truncated):
            row = self.row(place)
            counts[place] = sum(len(sequence.tokens) for sequence in row.sequences + row.rejected)
        return counts

    @property
    def longest_sequence(self) -> int:
        """The most tokens that must go through the model at once. The sides of a pair go together."""
        longest = min(int(self._longest[self.places].max(initial=0)), self.max_tokens)
        return 2 * longest if self.pairs else longest

    @property
    def needed_tokens(self) -> int:
        """The least `max_tokens` that cuts nothing which the model's context holds."""
        return int(min(self._longest.max(initial=0), self._summary["context_tokens"]))

    @property
    def group_sizes(self) -> dict[str, int]:
        sizes = np.bincount(self.groups, minlength=len(self.group_names))
        return dict(sorted(zip(self.group_names, sizes.tolist(), strict=True)))

    @property
    def first_rejection(self) -> str:
        """The first example that the chat template cannot render, and why."""
        place, reason = self._summary["first_rejection"]
        return f"{self._name_of(place)}: {reason}"

    def _name_of(self, place: int) -> str:
        example = self._examples.rows[place]
        if example.origin:
            return f"{example.origin[0]}, row {example.origin[1]}"
        return f'the example that begins "{clipped(example.requests[0], 40)}"'

    def cause_of_cuts(self, setting: str, value: int | None) -> str:
        """What limits the length, in words. `setting` is the one that asked for at most `value` tokens."""
        if self.max_tokens < self._summary["context_tokens"]:
            return f"{setting}={value}"
        return f"the model's context of {self.max_tokens} tokens"

    def notes(self, noun: str, setting: str, value: int | None) -> list[str]:
        """Notes on the rows that were changed, cut or dropped."""
        cause = self.cause_of_cuts(setting, value)
        of_all = f"of {len(self._longest):,} {noun}s"
        notes = [f"In {count:,} {of_all}, {change}" for change, count in sorted(self._summary["changes"].items())]
        truncated = int(self.is_truncated.sum())
        if truncated:
            notes.append(f"{truncated:,} {of_all} were truncated to fit {cause}.")
        if self.dropped:
            notes.append(f"{self.dropped:,} {of_all} were dropped: the prompt alone fills {cause}.")
        if len(self._alike):
            why = f"their two sides are equal, or are cut to the same tokens by {cause}"
            notes.append(
                f"{len(self._alike):,} {of_all} were dropped: {why}. The first is {self._name_of(self._alike[0])}."
            )
        if self.rejected:
            notes.append(f"{self.rejected:,} {of_all} were dropped. The first is {self.first_rejection}")
        return notes

    def losses(self, noun: str, setting: str, value: int | None) -> list[str]:
        """Those of the notes which say that something was cut, dropped or left out."""
        return list(filter(tells_of_loss, self.notes(noun, setting, value)))


def tells_of_loss(note: str) -> bool:
    """Whether one of `TokenizedRows.notes` says that something was cut, dropped or left out."""
    return bool(_LOSS.match(note)) or note.endswith(TEXT_LEFT_OUT)


def _tokenize(examples: Examples, model: Model, folder: Path) -> None:
    groups: dict[str, int] = {}
    changes: Counter[str] = Counter()
    first_rejection: tuple[int, str] | None = None
    index = array("i")
    context_tokens = ChatFormat.of(model).context_tokens

    def records() -> Iterator[bytes]:
        nonlocal first_rejection
        for place, row in enumerate(_packed_rows(examples, model)):
            group = groups.setdefault(row.group, len(groups))
            index.extend([group, row.first_trained, row.longest, row.total, row.differs_at, row.kind])
            changes.update(row.changes)
            if row.rejection and not first_rejection:
                first_rejection = place, row.rejection
            yield row.record

    RecordFile.write(folder, records())
    np.save(folder / _INDEX, np.asarray(index).reshape(-1, 6))
    summary = {"groups": list(groups), "changes": changes, "first_rejection": first_rejection}
    (folder / _SUMMARY).write_text(json.dumps(summary | {"context_tokens": context_tokens}))


@dataclass(frozen=True)
class _PackedRow:
    group: str
    record: bytes = b""
    first_trained: int = 0
    longest: int = 0
    total: int = 0
    changes: frozenset[str] = frozenset()
    rejection: str = ""
    differs_at: int = 0
    """For a pair: the first place at which its sides have other tokens."""
    kind: int = _REPLY


def _packed_rows(examples: Examples, model: Model) -> Iterator[_PackedRow]:
    import joblib

    worthwhile = max(len(examples.rows) // _ROWS_PER_PROCESS, 1)
    processes = min(worthwhile, joblib.cpu_count(), _MOST_PROCESSES)
    tasks = (joblib.delayed(_pack_chunk)(rows, model) for rows in chunks_of(examples.rows, _ROWS_PER_TASK))
    with joblib.parallel_config("loky", idle_worker_timeout=5):
        for rows in joblib.Parallel(processes, return_as="generator", batch_size=1)(tasks):
            yield from rows


def _pack_chunk(examples: Sequence[Example], model: Model) -> list[_PackedRow]:
    chat = ChatFormat.of(model)
    rows = []
    for example in examples:
        try:
            rows.append(_packed_row(example, chat))
        except InputError as error:
            rows.append(_PackedRow(example.group, rejection=str(error)))
    return rows


def _packed_row(example: Example, chat: ChatFormat) -> _PackedRow:
    chosen, changes = chat.sequences(example)
    rejected: list[TokenSequence] = []
    differs_at = 0
    kind = _REPLY
    if example.undesirable:
        kind = _UNDESIRABLE
        rejected = chosen
        chosen = []
    if example.rejected:
        kind = _PAIR
        rejected, changes_of_rejected = chat.sequences(_rejected_side(example))
        changes |= changes_of_rejected
        differs_at = _first_difference(chosen, rejected)
        if not example.messages and differs_at < _NEVER:  # of two plain texts, the common beginning is the prompt
            chosen = _trained_from(chosen, differs_at)
            rejected = _trained_from(rejected, differs_at)
    lengths = [len(sequence.tokens) for sequence in chosen + rejected]
    return _PackedRow(
        example.group,
        record=_pack(chosen, rejected),
        first_trained=max(_first_trained(side) for side in (chosen, rejected) if side),
        longest=max(lengths),
        total=sum(lengths),
        changes=frozenset(changes),
        differs_at=differs_at,
        kind=kind,
    )


def _rejected_side(pair: Example) -> Example:
    example = Example.of(pair.rejected, pair.group, pair.tools)
    return replace(example, chat_template_kwargs=pair.chat_template_kwargs, markup_is_text=pair.markup_is_text)


def _trained_from(plain_text: Sequence[TokenSequence], start: int) -> list[TokenSequence]:
    [sequence] = plain_text
    return [TokenSequence.of(sequence.tokens[:start], sequence.tokens[start:])]


def _first_trained(sequences: Sequence[TokenSequence]) -> int:
    return min(sequence.spans[0][0] for sequence in sequences)


def _first_difference(chosen: Sequence[TokenSequence], rejected: Sequence[TokenSequence]) -> int:
    for first, second in zip(chosen, rejected, strict=False):
        if first.tokens != second.tokens:
            shared = shared_length(first.tokens, second.tokens)
            return min(shared, len(first.tokens) - 1, len(second.tokens) - 1)
    return _NEVER if len(chosen) == len(rejected) else 0


def _pack(chosen: Sequence[TokenSequence], rejected: Sequence[TokenSequence]) -> bytes:
    """For each sequence: its side, how many spans and tokens it has, the spans' ends, and the tokens."""
    numbers = array("i")
    for side, sequences in enumerate((chosen, rejected)):
        for sequence in sequences:
            numbers.extend([side, len(sequence.spans), len(sequence.tokens)])
            for span in sequence.spans:
                numbers.extend(span)
            numbers.extend(sequence.tokens)
    return numbers.tobytes()


def _unpack(record: bytes) -> Iterator[tuple[int, TokenSequence]]:
    numbers = array("i", record).tolist()
    start = 0
    while start < len(numbers):
        spans_start = start + 3
        side, span_count, token_count = numbers[start:spans_start]
        tokens_start = spans_start + 2 * span_count
        end = tokens_start + token_count
        bounds = numbers[spans_start:tokens_start]
        spans = list(zip(bounds[::2], bounds[1::2], strict=True))
        yield side, TokenSequence(numbers[tokens_start:end], spans)
        start = end
