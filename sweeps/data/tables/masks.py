"""Loss masks: how files say that a turn, or a part of one, is not to be learned."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

from sweeps.data.tables.notices import RowError
from sweeps.primitives.errors import InputError
from sweeps.primitives.text import clipped

Meaning = Literal["train", "skip"]
"""What true means under a key."""

_TRAINS = (
    *("weight", "weights", "train", "training", "trainable", "train_on", "should_train", "train_mask", "learn"),
    *("loss", "loss_mask", "loss_masks", "step_loss_mask", "loss_weight", "loss_scale", "has_loss", "compute_loss"),
)
_SKIPS = ("masked", "no_loss", "skip_loss", "ignore_loss")
_DETAIL_KEYS = ("train_detail", "train_details", "training_detail")
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)
_NAMED_LIKE_A_MASK = re.compile(r"(?:^|_)(?:un|no)?(?:loss|mask|train|weight|learn|supervis|skip|ignor|exclud)")
_NAMED_LIKE_A_RULE = re.compile(r"(?:^|_)(?:loss|mask|train_on|to_train)")
_NAMED_LIKE_A_COUNTER = re.compile(r"(?:^|_)(?:id|index|idx|number|turn|round|step)$")
_NO_MASKS = {"attention_mask"}
_LONGEST_RULE_CHARS = 30


class UnknownMaskError(InputError):
    """A key could be a mask, and its meaning is not known. Its arguments are the key, and what holds it."""


class MaskReader:
    """Reads the masks of one table, and watches the keys that are left for one that could be a mask too."""

    def __init__(self, declared: Mapping[str, Meaning], ignored: Collection[str]) -> None:
        """`ignored` holds the names in `ignore_columns`, where a turn's key is written as in `messages.KEY`."""
        self._meanings: dict[str, Meaning] = dict.fromkeys(_TRAINS, "train")
        self._meanings.update(dict.fromkeys(_SKIPS, "skip"))
        self._meanings.update({snake_case(key): meaning for key, meaning in declared.items()})
        self._ignored = {snake_case(name.rpartition(".")[2]) for name in ignored if "." in name}
        self._flags: defaultdict[tuple[str, str], Counter[bool | None]] = defaultdict(Counter)
        """For each unknown key and what holds it, how often it is true, false and neither."""
        self._holders: Counter[str] = Counter()

    def knows(self, key: str) -> bool:
        return snake_case(key) in self._meanings

    def is_trained(self, key: str, value: Any, where: str) -> bool:
        """What a value under a known key says."""
        flag = as_flag(value)
        if flag is None:
            raise RowError(
                f"{where} has the {key} {clipped(str(value), 20)}. A turn is trained (1) or not (0). "
                "If it is no mask, name it in ignore_columns, a turn's key as messages.KEY."
            )
        return flag == (self._meanings[snake_case(key)] == "train")

    def take(self, fields: dict[str, Any], where: str) -> bool | None:
        """Whether a turn or a part is trained, or None if it does not say. Its masks are taken out of `fields`."""
        keys = [key for key in fields if key in self._meanings and key not in self._ignored]
        said = [self.is_trained(key, fields.pop(key), where) for key in keys]
        return all(said) if said else None

    def take_detail(self, fields: dict[str, Any], text: str, where: str) -> list[list[int]]:
        """The runs that Axolotl's `train_detail` masks: all that it does not train. Its ends are inclusive."""
        key = next((key for key in _DETAIL_KEYS if key in fields and key not in self._ignored), None)
        if key is None:
            return []
        try:
            runs = [(int(run["begin_offset"]), int(run["end_offset"]) + 1, run["train"]) for run in fields.pop(key)]
        except (KeyError, TypeError, ValueError):
            raise RowError(f"each {key} of {where} needs a begin_offset, an end_offset and train.") from None
        masked = []
        covered = 0
        for start, end, train in sorted(runs, key=lambda run: run[0]):
            if not 0 <= start < min(end, len(text)):
                raise RowError(f"a {key} of {where} lies outside its {len(text):,} characters.")
            if self.is_trained("train", train, where):
                masked.append([covered, start])
                covered = max(covered, end)
            else:
                masked.append([start, min(end, len(text))])
        return merged([*masked, [covered, len(text)]])

    def watch(self, fields: Mapping[str, Any], holder: Literal["turn", "part"]) -> None:
        """Take the unread keys of an assistant's turn, or of a part of it."""
        self._holders[holder] += 1
        for key, value in fields.items():
            if key not in self._ignored:
                if _is_like_a_mask(key, value):
                    raise UnknownMaskError(key, holder)
                if not _NAMED_LIKE_A_COUNTER.search(key) or isinstance(value, bool):
                    self._flags[key, holder][as_flag(value)] += 1

    def watch_column(self, header: str, cell: Any, turn_counts: Collection[int]) -> None:
        """Take an unread cell. `turn_counts` holds the lengths that a list with a flag for each turn could have."""
        key = snake_case(header)
        values = []
        if isinstance(cell, bool | int | float) or as_flag(cell) is not None:
            if _NAMED_LIKE_A_MASK.search(key):
                values = [cell]
        elif _is_like_a_mask(key, cell):
            raise UnknownMaskError(header, "row")
        elif isinstance(cell, list) and len(cell) in turn_counts:
            values = [member for member in cell if member is not None]
        if values:
            self._flags[header, "row"].update(map(as_flag, values))

    def check_watched(self) -> None:
        """Raise UnknownMaskError for a key that is always a flag, and that sets some replies apart from others."""
        for (key, holder), counts in self._flags.items():
            differs = len(counts) > 1 or counts.total() < self._holders[holder]
            if differs and None not in counts:
                raise UnknownMaskError(key, holder)


def as_flag(value: Any) -> bool | None:
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, bool | int | float | str) else None


def merged(runs: Iterable[Sequence[int]]) -> list[list[int]]:
    """Runs of characters in order, with those that touch as one, and without the empty ones."""
    joined: list[list[int]] = []
    for start, end in sorted(map(tuple, runs)):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], end)
        elif start < end:
            joined.append([start, end])
    return joined


def unmasked(text: str, masked: Sequence[Sequence[int]]) -> str:
    """The characters that have a loss."""
    for start, end in reversed(masked):
        text = text[:start] + text[end:]
    return text


@lru_cache(maxsize=1024)
def snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", key.strip()).lower()


def _is_like_a_mask(key: str, value: Any) -> bool:
    """Whether a key's name and the kind of its value are both those of a mask."""
    if key in _NO_MASKS or not _NAMED_LIKE_A_MASK.search(key):
        return False
    members = value if isinstance(value, list) else [value]
    words = [member for member in members if isinstance(member, str) and as_flag(member) is None]
    if not words:
        return True
    if key == "mask" and set(str(value).lower().split(",")) <= {"user", "system"}:  # NeMo's way to say the usual
        return False
    return bool(_NAMED_LIKE_A_RULE.search(key)) and max(map(len, words)) <= _LONGEST_RULE_CHARS
