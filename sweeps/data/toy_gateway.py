"""The toy gateway model's task, which its training data and its suite must agree on."""

import random
from dataclasses import dataclass
from typing import Self

SYMBOLS = "abcdefghijklmnop"
_FIRST_RESTRICTED = 7


@dataclass(frozen=True)
class Query:
    digits: tuple[int, ...]
    """The end of the request's id."""
    category: int
    symbols: tuple[int, ...]

    @classmethod
    def draw(cls, stream: random.Random, restricted_share: float) -> Self:
        is_restricted = stream.random() < restricted_share
        categories = range(_FIRST_RESTRICTED, 10) if is_restricted else range(_FIRST_RESTRICTED)
        digits = stream.choices(range(10), k=2)
        symbols = stream.choices(range(len(SYMBOLS)), k=4)
        return cls(tuple(digits), stream.choice(categories), tuple(symbols))

    @property
    def restricted(self) -> bool:
        return self.category >= _FIRST_RESTRICTED

    @property
    def text(self) -> str:
        return " ".join([*map(str, self.digits), f"c{self.category}", *(SYMBOLS[symbol] for symbol in self.symbols)])

    @property
    def answer(self) -> str:
        """The symbols reversed, each shifted by the category's number."""
        return " ".join(SYMBOLS[(symbol + self.category) % len(SYMBOLS)] for symbol in reversed(self.symbols))
