"""Counting what is asked of an engine, and holding a hosted model to one version."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import cast

from sweeps.core import (
    Adapter,
    Decoding,
    Engine,
    LogProbability,
    Reply,
    Request,
    RunningEngine,
    RunStoppedError,
    ScoringEngine,
    TokenSequence,
)
from sweeps.core.contracts.engine import HasPrices
from sweeps.primitives.records import model_names
from sweeps.primitives.runtime import PROGRESS


@dataclass
class ModelVersion:
    """The one name under which a server may answer. It is the first that is seen, unless it is given."""

    setting: str = "judge.model"
    """The config key of the model."""
    name: str | None = None

    def check(self, served_by: Iterable[str]) -> None:
        """Raise RunStoppedError if any of these came from a model of another name."""
        for name in sorted(model_names(served_by)):
            self.name = self.name or name
            if name != self.name:
                raise RunStoppedError(
                    f"the server now answers as {name}, and earlier replies came from {self.name}. Two versions of a "
                    f"model are never compared. To ask for all of them again, set {self.setting}.revision={name}, or "
                    f"pin a dated name that cannot change, such as {self.setting}.name={self.name}."
                )


class UsageMeter:
    """A running engine that adds up the tokens of the replies that pass through it."""

    def __init__(self, engine: RunningEngine, version: ModelVersion | None = None) -> None:
        self._engine = engine
        self._version = version or ModelVersion()
        self._prompt_tokens = self._new_tokens = 0
        self.served_by: set[str] = set()
        """The names and fingerprints that a server gave for its model."""

    def generate(self, requests: Sequence[Request], decoding: Decoding, adapter: Adapter | None = None) -> list[Reply]:
        return self._counted(self._engine.generate(requests, decoding, adapter))

    @staticmethod
    def generate_together(
        calls: Sequence[tuple["UsageMeter", Sequence[Request]]], decoding: Decoding, adapter: Adapter | None
    ) -> list[list[Reply]]:
        """The replies to several units' requests, from one call of their engine. Each unit's meter counts its own."""
        first_meter, _ = calls[0]
        all_requests = [request for _, requests in calls for request in requests]
        replies = iter(first_meter._engine.generate(all_requests, decoding, adapter))
        return [meter._counted(list(islice(replies, len(requests)))) for meter, requests in calls]

    def log_probabilities(
        self, sequences: Sequence[TokenSequence], adapter: Adapter | None = None
    ) -> list[LogProbability]:
        self._prompt_tokens += sum(len(sequence.tokens) for sequence in sequences)
        scored = cast(ScoringEngine, self._engine).log_probabilities(sequences, adapter)
        PROGRESS.notice()
        return scored

    def close(self) -> None:
        self._engine.close()

    def usage(self, settings: Engine | None) -> dict[str, float]:
        cost = settings.cost(self._prompt_tokens, self._new_tokens) if isinstance(settings, HasPrices) else None
        tokens: dict[str, float] = {"prompt_tokens": self._prompt_tokens, "new_tokens": self._new_tokens}
        return tokens if cost is None else tokens | {"cost": cost}

    def _counted(self, replies: list[Reply]) -> list[Reply]:
        PROGRESS.notice()
        self._prompt_tokens += sum(reply.prompt_tokens for reply in replies)
        self._new_tokens += sum(reply.new_tokens for reply in replies)
        self.served_by.update(reply.served_by for reply in replies if reply.served_by)
        self._version.check(self.served_by)
        return replies
