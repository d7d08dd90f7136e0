"""What a job works with: its folders, its weights and the actor that serves it."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sweeps.core import Adapter, Checkpoint, Engine, Model, RunningEngine, UnitError, digest
from sweeps.jobs.reuse import ReadRows
from sweeps.primitives.secrets import redacted_message
from sweeps.store import Attempt
from sweeps.store.layout import TRAINING_LOG, checkpoint_at

_WEIGHTS_ROLES = ("model", "adapter", "other")


@dataclass(frozen=True)
class JobContext:
    """The live things that a job works with."""

    inputs: Mapping[str, Path]
    """The local folder of each input unit, by role."""
    outputs: Path
    """An empty folder for the job's outputs."""
    scratch: Path
    """A folder for other files, which is deleted with the job's end. The jobs of a stack share it."""
    engine: RunningEngine | None
    """The running engine of the job's service."""
    on_step: Callable[[Mapping[str, float]], None]
    missing: Counter[str] = field(default_factory=Counter)
    """A job adds each missing reply, verdict or score here, under its reason."""
    offer_state: Callable[[Callable[[Path], None]], None] = lambda _: None
    inputs_digest: str = ""
    """The digest of the inputs' outputs and of the user's code, as an attempt's name holds it."""
    stored_rows: ReadRows = lambda *_: []
    """Reads a table of another attempt."""
    copied: Counter[Attempt] = field(default_factory=Counter)
    """A job counts here the items that it took from each other attempt."""
    unparsed: list[str] = field(default_factory=list)
    """A job adds here each item in whose reply the suite found no answer."""

    def log(self, step: Mapping[str, float]) -> None:
        """Append one step to the unit's log, and show it. Raises UnitError for a loss that is not finite."""
        if not math.isfinite(step.get("loss", 0)):
            raise UnitError(f"the loss became {step['loss']} at step {step.get('step', '?')}.")
        if any(isinstance(value, str) for value in step.values()):
            step = redacted_message(step)
        with (self.outputs / TRAINING_LOG).open("a") as file:
            file.write(json.dumps(step) + "\n")
        self.on_step(step)

    def checkpoint(self, named: Model, weights: "Weights", suffix: str = "") -> Checkpoint:
        """The checkpoint that the inputs with this suffix hold. Without such inputs, it is the config's model."""
        folders = {role: self.inputs[role + suffix] / weights.folder(role) for role in weights.inputs}
        model, adapter, other = map(folders.get, _WEIGHTS_ROLES)
        return Checkpoint(with_weights(named, model) if model else named, Adapter(adapter) if adapter else None, other)


@dataclass(frozen=True)
class Weights:
    """The units that hold a checkpoint. With none, it is the config's model as it is."""

    model: str | None = None
    adapter: str | None = None
    other: str | None = None
    """The unit of a checkpoint that is not a language model, such as an SAE."""
    rank: int = 0
    given: Adapter | None = None
    """The user's folder, if the adapter was not trained here."""
    earlier_step: int | None = None
    """The step of an intermediate checkpoint. None for the final one."""
    whole: Model | None = None
    """A whole model of the user's, which takes the place of the config's."""

    @property
    def inputs(self) -> dict[str, str]:
        return {role: key for role in _WEIGHTS_ROLES if (key := getattr(self, role))}

    @property
    def unit(self) -> str | None:
        """The unit that holds the checkpoint itself, and not the model under it."""
        return self.other or self.adapter or self.model

    @property
    def keyed(self) -> dict[str, int]:
        """What a unit's key needs beyond its inputs."""
        return {"step": self.earlier_step} if self.earlier_step else {}

    def folder(self, role: str) -> str:
        """The subfolder of an input that holds its weights. The model under an adapter is always a final one."""
        return checkpoint_at(self.earlier_step if role == list(self.inputs)[-1] else None)


@dataclass(frozen=True)
class Service:
    """The engine and model that an actor holds.

    Jobs with equal services share actors, whether they generate or judge.
    """

    engine: Engine | None = None
    model: Model | None = None
    deterministic: bool = False
    own_weights: bool = False
    """Whether each job brings a full checkpoint that replaces the model's weights."""

    @property
    def local_model(self) -> Model | None:
        """The model, unless it is behind an API."""
        return self.model if self.engine and self.engine.local else None

    def title(self, role: str) -> str:
        """What messages call it, where its first job has this role: "the judge's vllm engine for Qwen/Qwen3-8B"."""
        if not (self.engine and self.model):
            return f"the {role}"
        owner = "the" if role == "engine" else f"the {role}'s"
        return f"{owner} {self.engine.name} engine for {'the checkpoints' if self.own_weights else self.model.name}"

    @cached_property
    def id(self) -> str:
        parts = [part and part.to_config() for part in (self.engine, self.model)]
        return digest([parts, self.deterministic, self.own_weights])


def with_weights(model: Model, folder: Path) -> Model:
    """The model's settings, with the full checkpoint in `folder` as its weights."""
    return model.model_copy(update={"name": str(folder)})
