"""The contracts of data sources."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Protocol, Self

from pydantic import model_validator

from sweeps.core.contracts.judge import Judge
from sweeps.models.model import Model
from sweeps.primitives.records import Feedback, Item, Reply, Verdict
from sweeps.primitives.settings import UNKEYED, Component, Resources

Log = Callable[[Mapping[str, float]], None]
"""Records one step. `step`, `steps` and `loss` are shown live. A loss that is not finite raises UnitError."""


class DataSet(Protocol):
    """Data that has been read and checked, and can be put in the store."""

    @property
    def digest(self) -> str:
        """A digest that changes exactly when the content does."""

    def write(self, folder: Path) -> None: ...


class Source(Component):
    """Turns inputs into a data set."""

    @abstractmethod
    def load(self) -> DataSet:
        """Read and check the inputs, on the driver at plan time. Raises InputError for bad input."""

    def with_feedback(self, feedback: Feedback) -> Self:
        """The source that reads its inputs for a trainer that learns from replies, from pairs or from labels."""
        return self

    def truth(self) -> DataSet | None:
        """The ground truth, which measures may see and trainers may not. Changing it retrains nothing."""
        return None

    @model_validator(mode="after")
    def _refuse_unread_members(self) -> Self:
        if hasattr(type(self), "giving"):  # it would be passed over, and pairs be read as plain replies
            raise ValueError(f"{type(self).__name__}.giving is not read. Name that method with_feedback")
        return self


class ComputedSource(Source):
    """A source whose data takes a trial to make. What `load` gives is written first, and is that trial's input."""

    streams: ClassVar[bool] = False
    """Whether `compute` makes just a sample, and a trainer makes the rest as it goes, from `TrainingRun.stream`."""

    resources: Annotated[Resources, UNKEYED] = Resources()
    """The CPUs and GPUs of the trial that computes the data."""

    @property
    def reads(self) -> Model | None:
        """The model that it runs, if any."""
        return None

    @abstractmethod
    def compute(self, loaded: Path, folder: Path, log: Log) -> list[str]:
        """Fill `folder` with the data set, and return notes for the report."""


@dataclass(frozen=True)
class Probed:
    item: Item
    reply: Reply
    verdict: Verdict


class Recipe(Source):
    """A source that needs the base model's replies. `load` gives only an outline, for trainers' plan-time checks."""

    judge: Judge | None = None
    """The judge of the base's replies. It is apart from the sweep's judge, so that regrading never retrains."""

    @abstractmethod
    def probes(self) -> dict[str, list[Item]]:
        """What the base is asked, in named sets. Runs on the driver at plan time."""

    def probe_sizes(self) -> dict[str, int | None]:
        """About how large each set is, for a plan that cannot download them."""
        return {}

    @abstractmethod
    def build(self, probed: Mapping[str, Sequence[Probed]]) -> tuple[DataSet, list[str]]:
        """The data set, and notes on what was kept and dropped. Each set is in hash order."""
