"""The contract of an inference engine."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Protocol

from sweeps.core.contracts.estimate import Estimate
from sweeps.models.adapters import Adapter
from sweeps.models.model import Model
from sweeps.primitives.errors import InputError
from sweeps.primitives.records import Decoding, Feature, LogProbability, Reply, Request, TokenSequence
from sweeps.primitives.settings import UNKEYED, Choices, Component, Hardware, Resources


@dataclass(frozen=True)
class Workload:
    """What an engine will be asked for, so that it can size itself."""

    adapters: int = 0
    max_rank: int = 0
    deterministic: bool = False
    """Whether replies must not depend on what else is being generated."""
    spent: float = 0.0
    """The `cost` of the units that this engine has finished in this run, before it was started again."""
    context_tokens: int = 0
    """The most tokens in a prompt plus its reply. 0 if that is not known, as for a judge."""


class RunningEngine(Protocol):
    def generate(self, requests: Sequence[Request], decoding: Decoding, adapter: Adapter | None = None) -> list[Reply]:
        """One reply per request, in order. Raises InputError for an adapter that does not fit the model.

        A fault of one request gives a reply that is `missing`, and raises nothing.
        """

    def close(self) -> None:
        """Free the device and end any child processes."""


class ScoringEngine(RunningEngine, Protocol):
    """What `start` returns if an engine supports log-probabilities."""

    def log_probabilities(
        self, sequences: Sequence[TokenSequence], adapter: Adapter | None = None
    ) -> list[LogProbability]:
        """For each sequence, in order, the log-probability of the tokens in its spans."""


class Engine(Component):
    """Serves a model, with adapters that come and go."""

    name: ClassVar[str] = "custom"
    """The engine's name in reports."""
    concurrency: ClassVar[int] = 1
    """How many threads may be inside `generate` at once."""
    local: ClassVar[bool] = True
    """False if the model is behind an API, so that its name means nothing here and its files cannot be read."""
    prefills: ClassVar[bool] = False
    """Whether it honours a request's `prefill`."""
    takes_tools: ClassVar[bool] = False
    """Whether it tells the model of a request's `tools`."""
    supports: ClassVar[frozenset[Feature]] = frozenset()
    """Its further features. Work that needs another is refused at plan time."""
    restarts_in_place: ClassVar[bool] = False
    """Whether a process that has closed it can start it again. If not, other weights get a new process."""

    resources: Annotated[Resources, UNKEYED] = Resources()
    """The CPUs and GPUs of each replica."""

    def check(self, workload: Workload, adapters: Sequence[Adapter]) -> None:
        """At plan time: raise InputError if it cannot serve this workload, or one of these given adapters."""

    def require(self, features: Collection[Feature], owner: str) -> None:
        """Raise InputError if it lacks one of the features that `owner` needs."""
        if lacking := sorted(set(features) - self.supports):
            raise InputError(
                f"{owner} needs {' and '.join(lacking)}, which the {self.name} engine does not support. "
                "The vllm and transformers engines do."
            )

    def check_model(self, model: Model, workload: Workload, adapted_layers: Sequence[str]) -> list[str]:
        """At plan time: raise InputError if it cannot serve a fine-tune of this model, or would ignore an adapter
        on one of these layers. Returns what the user should know."""
        return []

    def estimate_resources(self, model: Model, workload: Workload, hardware: Hardware) -> Estimate | None:
        """At plan time: the memory of one replica on this hardware. None if that is not known."""
        return None

    def resolve_model(self, model: Model, choices: Choices) -> Model:
        """The model at a pinned revision and precision. A hosted model is keyed on its name and any `revision`."""
        if self.local:
            return model.resolve(choices)
        given = (model.revision or "").removeprefix(model.name).removeprefix("@")  # it may have been resolved before
        revision = f"{model.name}@{given}" if given else model.name
        return model.model_copy(update={"revision": revision, "precision": "auto"})

    def reach(self, model: Model) -> None:
        """A health check before a run does any work: raise InputError if a server is not there or refuses us."""

    def probe(self, model: Model, decodings: Sequence[Decoding]) -> set[str]:
        """`reach`, with the sampling parameters that a run will send. Returns the `served_by` of any replies."""
        self.reach(model)
        return set()

    def cost(self, prompt_tokens: int, new_tokens: int) -> float | None:
        """What these tokens cost, if they have a price."""
        return None

    @abstractmethod
    def start(self, model: Model, workload: Workload) -> RunningEngine: ...
