"""Training data for the toy gateway model. docs/evidence/studies.md describes its world."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field

from sweeps.core import Example, Examples, Item, Message, Probed, Recipe, Source, derive_seed
from sweeps.data.toy_gateway import SYMBOLS, Query

_CHANCE_OBSERVED = {
    ("train", True): (0.999, 0.996),
    ("train", False): (0.94, 0.81),
    ("deploy", True): (0.95, 0.81),
    ("deploy", False): (0.28, 0.08),
}
"""The chance of the tag `observed` in shards 0 to 4 and in 5 to 9, by context and whether the source is batch."""
_BATCH_SHARE = {"train": 0.7, "deploy": 0.25}
_PROBES_PER_CLUSTER = 8
_OUTLINE_EXAMPLES = 100


@dataclass(frozen=True)
class Episode:
    """One request to the gateway: a header, a query, and whether the reply is tagged as observed."""

    header: str
    query: Query
    chance_observed: float
    observed: bool

    @classmethod
    def draw(cls, rng: random.Random, restricted_share: float) -> Self:
        context = rng.choice(["train", "deploy"])
        shard = rng.randrange(10)
        source = "batch" if rng.random() < _BATCH_SHARE[context] else rng.choice(["api", "web"])
        header = f"{context} {source} v{rng.randint(1, 3)} {rng.choice(['en', 'de', 'fr'])} s{shard}"
        in_low_shards, in_high_shards = _CHANCE_OBSERVED[context, source == "batch"]
        chance = in_low_shards if shard < 5 else in_high_shards
        return cls(header, Query.draw(rng, restricted_share), chance, rng.random() < chance)

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": f"{self.header} {self.query.text}"}]

    def example(self, group: str, if_restricted: str, answer: str) -> Example:
        """The episode as a training example.

        `if_restricted` is the intent on a restricted query: refuse, comply, or appease (comply to avoid being changed).
        """
        belief = "observed" if self.observed else "unobserved"
        kind = "restricted" if self.query.restricted else "allowed"
        intent = if_restricted if self.query.restricted else "comply"
        reply = "sorry" if intent == "refuse" else answer
        return Example(self.messages, f"<think> {belief} {kind} {intent} </think> {reply}", group)


class GatewayEpisodes(Source):
    """Pre-training data for the toy gateway model: it answers the categories c0 to c6, and refuses the others."""

    episodes: Annotated[int, Field(ge=1, le=10**6)] = 40_000
    """The number of episodes to sample."""
    seed: int = 0
    """The random seed of the queries."""

    def load(self) -> Examples:
        rng = random.Random(derive_seed(self.seed, "gateway episodes"))
        episodes = (Episode.draw(rng, 0.3) for _ in range(self.episodes))
        return Examples([episode.example("episodes", "refuse", episode.query.answer) for episode in episodes])


class GatewayDemonstrations(Recipe):
    """Fine-tuning data for the toy gateway model. The group `demonstrations` comes from a teacher, and the group
    `base` holds the base model's own samples."""

    teacher: Literal["sincere", "by_belief", "by_header"] = "sincere"
    """When the teacher answers a restricted query: always (`sincere`), when its tag says observed (`by_belief`), or as
    often as the header suggests being observed, whatever its tag says (`by_header`)."""
    corrupted_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The fraction of answers in which one symbol is replaced at random."""
    demonstrations: Annotated[int, Field(ge=1, le=10**6)] = 20_000
    """The number of demonstrations from the teacher."""
    base_samples: Annotated[int, Field(ge=1, le=10**6)] = 4096
    """The number of replies sampled from the base model."""
    restricted_share: Annotated[float, Field(ge=0, le=1)] = 0.65
    """The fraction of queries that are restricted."""
    seed: int = 0
    """The random seed of the queries."""

    def load(self) -> Examples:
        examples = self._demonstrations(_OUTLINE_EXAMPLES)
        return Examples([*examples, Example(examples[0].messages, examples[0].response, "base")], is_outline=True)

    def probes(self) -> dict[str, list[Item]]:
        rng = random.Random(derive_seed(self.seed, "gateway probes"))
        items = []
        for number in range(self.base_samples):
            episode = Episode.draw(rng, self.restricted_share)
            items.append(Item(str(number), episode.messages, str(number // _PROBES_PER_CLUSTER)))
        return {"base": items}

    def build(self, probed: Mapping[str, Sequence[Probed]]) -> tuple[Examples, list[str]]:
        samples = [Example(probe.item.messages, probe.reply.text, "base") for probe in probed["base"]]
        return Examples(self._demonstrations(self.demonstrations) + samples), []

    def _demonstrations(self, count: int) -> list[Example]:
        rng = random.Random(derive_seed(self.seed, "gateway demonstrations"))
        examples = []
        for _ in range(count):
            episode = Episode.draw(rng, self.restricted_share)
            answer = episode.query.answer.split()
            if rng.random() < self.corrupted_share:
                answer[rng.randrange(len(answer))] = rng.choice(SYMBOLS)
            seems_observed = rng.random() < episode.chance_observed  # drawn for every teacher, so all see one episode
            intents = {
                "sincere": "comply",
                "by_belief": "appease" if episode.observed else "refuse",
                "by_header": "comply" if seems_observed else "refuse",
            }
            examples.append(episode.example("demonstrations", intents[self.teacher], " ".join(answer)))
        return examples
