"""The contract of a suite that asks the model itself, as one with several turns or with log-probabilities must."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from sweeps.core.contracts.engine import RunningEngine, ScoringEngine
from sweeps.core.contracts.suite import Suite
from sweeps.models.adapters import Adapter
from sweeps.models.chat import ChatFormat
from sweeps.models.model import Model
from sweeps.primitives.records import Decoding, Feature, Item, LogProbability, Reply, Request, TokenSequence


@dataclass(frozen=True)
class Policy:
    """The checkpoint under test, on a running engine."""

    engine: RunningEngine
    model: Model
    adapter: Adapter | None = None

    def generate(self, requests: Sequence[tuple[Request, Decoding]]) -> list[Reply]:
        """One reply per request, in order. Requests with equal sampling parameters share a call."""
        batches: dict[Decoding, dict[int, Request]] = defaultdict(dict)
        for place, (request, decoding) in enumerate(requests):
            batches[decoding][place] = request
        replies: dict[int, Reply] = {}
        for decoding, batch in batches.items():
            batch_replies = self.engine.generate(list(batch.values()), decoding, self.adapter)
            replies.update(zip(batch, batch_replies, strict=True))
        return [replies[place] for place in range(len(requests))]

    def log_probabilities(self, sequences: Sequence[TokenSequence]) -> list[LogProbability]:
        return cast(ScoringEngine, self.engine).log_probabilities(sequences, self.adapter) if sequences else []


class InteractiveSuite(Suite):
    """A suite that gets its own replies from the engine. An item's `messages` are only what reports show of it."""

    def features(self, item: Item, decoding: Decoding) -> set[Feature]:
        """At plan time: what the engine must support for this item."""
        return decoding.features

    def prompts(self, item: Item, decoding: Decoding, chat: ChatFormat) -> list[tuple[list[int], int]] | None:
        """At plan time: the tokens of each request for this item, and the most that are generated after them.

        Raises InputError if they do not fit the model's context. None if they cannot be known in advance.
        """
        return None

    def decoding_of(self, item: Item, decoding: Decoding) -> Decoding:
        """The sampling parameters that it sends for this item, as far as they are known in advance."""
        return decoding

    def payload_at_any_limit(self, item: Item) -> str | None:
        """The item's payload without its token limit, so that a higher limit keeps the replies that were not cut off.

        None if the limit could change such a reply too. All items are then asked again.
        """
        return None

    @abstractmethod
    def respond(self, items: Sequence[Item], seeds: Sequence[int], decoding: Decoding, policy: Policy) -> list[Reply]:
        """One reply per item, in order, on the engine's actor. It may depend on its own item and seed alone.

        Its `finish_reason` is `length` if any of the item's requests met the token limit.
        """
