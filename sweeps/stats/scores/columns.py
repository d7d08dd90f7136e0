"""The columns of a table of scores, as checked arrays."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sweeps.core import InputError, short_list
from sweeps.data.files.sheets import plain_name

Codes = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]

REQUIRED = ("candidate", "metric", "value")
_COUNTS = ("seed", "step", "generation", "judge_pass")
_LARGEST_VALUE = 1e100
"""Beyond this, powers of a value would overflow."""
_MISSING = {"", "na", "nan", "null"}
_TRUTH = {"true": 1.0, "false": 0.0}
_LABELS = {"yes": 1.0, "y": 1.0, "no": 0.0, "n": 0.0}
HUMAN = "human"
"""The column of human labels, beside `value`."""
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)")


@dataclass(frozen=True)
class Labels:
    """A column as codes into its sorted labels, so that the order of rows leaves no trace. None is an empty cell."""

    codes: Codes
    labels: list[str | None]

    @classmethod
    def of(cls, column: pd.Series, *, counts: bool = False) -> Self:
        """Encode a column. With `counts`, labels that look like numbers are numbers, so that 1.0 is 1."""
        try:
            codes, distinct = pd.factorize(column)
        except TypeError:  # cells that hold lists or objects
            codes, distinct = pd.factorize(column.map(str))
        texts = [_label(value, counts) for value in distinct.tolist()]
        if (codes < 0).any():
            texts.append(None)
        labels = sorted(set(texts), key=natural_order)
        place = {label: code for code, label in enumerate(labels)}
        kind = np.min_scalar_type(-len(labels) - 1)
        return cls(np.array([place[text] for text in texts], dtype=kind)[codes], labels)

    def crossed(self, other: "Labels") -> "Labels":
        """A label for each pair of labels. It is empty where either is."""
        pairs, codes = np.unique(combine([self, other]), return_inverse=True)
        labels = []
        for pair in pairs:
            first = self.labels[pair // len(other.labels)]
            second = other.labels[pair % len(other.labels)]
            labels.append(f"{first} × {second}" if first and second else None)
        return Labels(codes, labels)

    def at(self, row: Any) -> str | None:
        return self.labels[int(self.codes[row])]

    @property
    def empty(self) -> NDArray[np.bool_]:
        return np.asarray((self.codes == 0) & (self.labels[0] is None))


class Columns:
    """A data frame whose headers match whatever their letter case and spacing. Its index names rows in messages."""

    def __init__(self, frame: pd.DataFrame, source: str) -> None:
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"the scores must be a pandas data frame, not a {type(frame).__name__}.")
        self.source = source
        self._frame = frame
        self.names = [plain_name(str(name)) for name in frame.columns]
        self._labels: dict[str, Labels] = {}
        self._absent = Labels(np.zeros(len(frame), np.int8), [None])
        if twice := [name for name in self.names if self.names.count(name) > 1]:
            raise InputError(f'{source} has two columns named "{twice[0]}".')
        if lacking := [name for name in REQUIRED if name not in self.names]:
            raise InputError(f'{source} has no column "{lacking[0]}". Its columns are: {short_list(frame, 20)}.')
        if frame.empty:
            raise InputError(f"{source} has no rows.")

    def __getitem__(self, name: str) -> Labels:
        """A column's labels. An absent column counts as one whose cells are all empty."""
        if name not in self.names:
            return self._absent
        if name not in self._labels:
            self._labels[name] = Labels.of(self._column(name), counts=name in _COUNTS)
        return self._labels[name]

    def values(self, may_overflow: NDArray[np.bool_] | bool = False) -> Floats:
        """The scores as floats, with NaN where one is missing, or is infinite in a row that `may_overflow`."""
        column = self._column("value")
        if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_complex_dtype(column):
            values = column.to_numpy(np.float64, na_value=np.nan)
        else:
            codes, distinct = pd.factorize(column.astype("string"))
            numbers = [parse_number(text) for text in distinct.tolist()]
            if None in numbers:
                wrong = numbers.index(None)
                problem = f'the value "{distinct[wrong][:40]}" is not a number. Leave a missing value empty.'
                raise self.error(np.argmax(codes == wrong), problem)
            values = np.array([*numbers, np.nan], np.float64)[codes]
        has_overflowed = may_overflow & (values > _LARGEST_VALUE)
        if has_overflowed.any():
            values = np.where(has_overflowed, np.nan, values)
        huge = np.abs(values) > _LARGEST_VALUE
        if huge.any():
            value = values[huge.argmax()]
            raise self.error(huge.argmax(), f"the value is {'infinite' if np.isinf(value) else 'too large'}.")
        return np.asarray(values)

    def human_labels(self) -> Floats | None:
        """The labels as 0, 1 or NaN. None if there are none, as in a factor that happens to have the column's name."""
        column = self[HUMAN]
        labels = [parse_label(text or "") for text in column.labels]
        if not {0, 1} & set(labels):
            return None
        if None in labels:
            wrong = labels.index(None)
            problem = f'the human label "{str(column.labels[wrong])[:40]}" is neither 0 nor 1.'
            raise self.error(np.argmax(column.codes == wrong), problem)
        return np.asarray(np.array(labels, np.float64)[column.codes])

    def is_constant(self, name: str, positions: Codes) -> bool:
        return len(set(map(str, self._column(name).iloc[positions]))) == 1

    def longest_of_first(self, name: str) -> int:
        """The length of the longest of a column's first cells, as text."""
        return max(len(str(cell)) for cell in self._column(name).iloc[:100])

    def row(self, position: Any) -> str:
        index = self._frame.index
        return f"row {index[position] if index.is_unique else position}"

    def error(self, position: Any, problem: str) -> InputError:
        return InputError(f"{self.source}, {self.row(position)}: {problem}")

    def _column(self, name: str) -> pd.Series:
        return self._frame[self._frame.columns[self.names.index(name)]]


def parse_number(text: str) -> float | None:
    """A cell as a number: NaN for a missing value in any usual spelling, and None for other text."""
    text = text.strip().lower()
    if text in _MISSING:
        return np.nan
    return float(text) if _NUMBER.fullmatch(text) else _TRUTH.get(text)


def parse_label(text: str) -> float | None:
    """A person's label as 0 or 1: NaN where there is none, and None for anything else."""
    number = _LABELS.get(text.strip().lower(), parse_number(text.replace(",0", ".0")))
    return number if number is not None and (number in (0, 1) or np.isnan(number)) else None


def combine(columns: Iterable[Labels]) -> NDArray[np.int64]:
    """One key for each row, which sorts as the columns do."""
    first, *rest = columns
    key = first.codes.astype(np.int64)
    size = len(first.labels)
    for column in rest:
        if len(column.labels) > 1:
            if size * len(column.labels) >= 2**62:
                key = rank(key)
                size = len(key)
            key *= len(column.labels)
            key += column.codes
            size *= len(column.labels)
    return key


def rank(keys: Codes) -> NDArray[np.int64]:
    """Keys as 0, 1, 2 and so on, in their order."""
    return np.asarray(pd.factorize(keys, sort=True)[0], np.int64)


def natural_order(label: str | None) -> tuple[int, float, str]:
    """A sort key for labels: empty first, then numbers by size, then text."""
    if label is None:
        return 0, 0, ""
    return (1, float(label), label) if _NUMBER.fullmatch(label) else (2, 0, label)


def _label(value: object, counts: bool) -> str | None:
    if isinstance(value, float) and value.is_integer():  # pandas turns whole numbers to floats beside an empty cell
        value = int(value)
    text = str(value).strip()
    return (text.removesuffix(".0") if counts else text) or None
