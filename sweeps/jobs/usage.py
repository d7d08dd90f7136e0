"""Counting what is asked of an engine."""

from collections.abc import Sequence
from typing import cast

from sweeps.core import (
    Adapter,
    Decoding,
    Engine,
    LogProbability,
    Reply,
    Request,
    RunningEngine,
    ScoringEngine,
    TokenSequence,
)
from sweeps.core.contracts.engine import HasPrices


class UsageMeter:
    """A running engine that adds up the tokens of the replies that pass through it."""

    def __init__(self, engine: RunningEngine) -> None:
        self._engine = engine
        self._prompt_tokens = self._new_tokens = 0
        self.served_by: set[str] = set()
        """The names and fingerprints that a server gave for its model."""

    def generate(self, requests: Sequence[Request], decoding: Decoding, adapter: Adapter | None = None) -> list[Reply]:
        replies = self._engine.generate(requests, decoding, adapter)
        self._prompt_tokens += sum(reply.prompt_tokens for reply in replies)
        self._new_tokens += sum(reply.new_tokens for reply in replies)
        self.served_by.update(reply.served_by for reply in replies if reply.served_by)
        return replies

    def log_probabilities(
        self, sequences: Sequence[TokenSequence], adapter: Adapter | None = None
    ) -> list[LogProbability]:
        self._prompt_tokens += sum(len(sequence.tokens) for sequence in sequences)
        return cast(ScoringEngine, self._engine).log_probabilities(sequences, adapter)

    def close(self) -> None:
        self._engine.close()

    def usage(self, settings: Engine | None) -> dict[str, float]:
        cost = settings.cost(self._prompt_tokens, self._new_tokens) if isinstance(settings, HasPrices) else None
        tokens: dict[str, float] = {"prompt_tokens": self._prompt_tokens, "new_tokens": self._new_tokens}
        return tokens if cost is None else tokens | {"cost": cost}
