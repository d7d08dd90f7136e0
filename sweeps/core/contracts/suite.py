"""The contracts of evaluation suites: of a plain one, and of one that asks the model itself."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import Field, field_validator

from sweeps.core.contracts.engine import RunningEngine, ScoringEngine
from sweeps.core.contracts.judge import Judge
from sweeps.data.rubrics import Rubric
from sweeps.models.adapters import Adapter
from sweeps.models.chat import ChatFormat
from sweeps.models.model import Model
from sweeps.primitives.hashing import derive_seed
from sweeps.primitives.records import (
    Decoding,
    Feature,
    Item,
    LogProbability,
    Metric,
    Reply,
    Request,
    TokenSequence,
    Verdict,
)
from sweeps.primitives.settings import UNKEYED, Component

Split = Literal["dev", "held_out"]
"""The items to choose on, and the items to report on."""
DEV_SHARE = 0.3


def split_of(cluster: str, dev_share: float = DEV_SHARE, seed: int = 0) -> Split:
    return "dev" if derive_seed("split", seed, cluster) < dev_share * 2**63 else "held_out"


class Suite(Component):
    """A set of items, and how replies to them become metric values."""

    usual_dataset_split: ClassVar[str] = "test"
    """For a suite that is also a `TableFile`: the split of a data set that it reads unless told otherwise."""

    limit: Annotated[Annotated[int, Field(ge=1)] | None, UNKEYED] = None
    """The number of clusters to use, the first in hash order. Default: all."""
    split: Annotated[Literal["all", "dev", "held_out"], UNKEYED] = "all"
    """The items to use. Tune on `dev`, and report on `held_out`. A cluster is never in both."""
    dev_share: Annotated[float, Field(gt=0, lt=1), UNKEYED] = DEV_SHARE
    """Each cluster's chance to be in `dev`."""
    split_seed: Annotated[int, UNKEYED] = 0
    """The seed of the division into `dev` and `held_out`."""
    decoding: Annotated[dict[str, Any], UNKEYED] = Field(default_factory=dict)
    """Sampling parameters for this suite alone, laid over the sweep's `decoding`: `{max_new_tokens: 1024}`."""

    @field_validator("decoding")
    @classmethod
    def _is_decoding(cls, given: dict[str, Any]) -> dict[str, Any]:
        return Decoding.model_validate(given).model_dump(mode="json", exclude_unset=True)

    def decoding_over(self, sweeps: Decoding) -> Decoding:
        """The sampling parameters of its replies, given the sweep's."""
        return Decoding.model_validate(dict(sweeps) | self.decoding)

    @abstractmethod
    def items(self) -> list[Item]:
        """The suite's prompts. Runs on the driver at plan time, and raises InputError for bad input."""

    @abstractmethod
    def metrics(self) -> list[Metric]:
        """The metrics that `score` gives. If none of them needs a verdict, no judge is called."""

    def composites(self) -> dict[str, dict[str, Any]]:
        """Its metrics that are no mean of items, as a config's `composites`. `{suite}` stands for its name."""
        return {}

    @property
    def needs_judge(self) -> bool:
        """Whether the config's judges grade it."""
        return any(metric.needs for metric in self.metrics())

    def graded_by(self, judge: Judge | None) -> Judge | None:
        """What gives its verdicts under one of the config's judges, or under None if it needs none."""
        return judge

    def rubric(self) -> Rubric | None:
        """What a judge that can follow a rubric is asked. Runs on the driver at plan time."""
        return None

    def notes(self) -> list[str]:
        """Notes on the suite for the report's reader."""
        return []

    def as_graded(self, item: Item, reply: Reply) -> Reply:
        """The reply as the judge should see it."""
        return reply

    def can_parse(self, item: Item, reply: Reply) -> bool:
        """Whether `score` finds an answer in the reply. The report warns if it hardly ever does."""
        return True

    @abstractmethod
    def score(self, item: Item, reply: Reply, verdict: Verdict) -> Mapping[str, float | list[float] | None]:
        """A value for each metric. None is missing. In a list, each part of the item counts as an item of its own."""

    def is_cut_off(self, item: Item, reply: Reply) -> bool:
        """Whether the token limit cut short what is scored. A limit that is part of the task itself does not count."""
        return reply.finish_reason == "length"

    def score_cut_off(
        self, item: Item, reply: Reply, verdict: Verdict
    ) -> Mapping[str, float | Sequence[float | None] | None]:
        """`score` for a reply that was cut off: None wherever its end could change a value.

        By default it keeps only the metrics that need a verdict, which is there if the judge has read enough.
        """
        judged = {metric.name for metric in self.metrics() if metric.needs and verdict.values}
        scores: dict[str, Any] = {}
        for name, value in self.score(item, reply, verdict).items():
            if name in judged:
                scores[name] = value
            elif isinstance(value, list):
                scores[name] = [None] * len(value)
            else:
                scores[name] = None
        return scores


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
