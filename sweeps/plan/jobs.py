"""What computing each kind of unit means. Nothing here knows which process does it."""

import json
import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from sweeps.core import (
    Adapter,
    DataSet,
    Decoding,
    Engine,
    Measure,
    Model,
    Probed,
    Recipe,
    Request,
    Resources,
    RunningEngine,
    Trainer,
    TrainingRun,
    UnitError,
    derive_seed,
    digest,
)
from sweeps.core.chat import with_system_prompt
from sweeps.plan import outputs
from sweeps.plan.blocks import Block
from sweeps.plan.grading import Grader, checked
from sweeps.store.layout import CHECKPOINT, DATA, TRAINING_LOG

T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    """The live things that a job works with."""

    inputs: Mapping[str, Path]
    """Each input's outputs, by role."""
    outputs: Path
    engine: RunningEngine | None
    on_step: Callable[[Mapping[str, float]], None]
    missing: Counter[str] = field(default_factory=Counter)
    """A job adds each missing verdict here, under its reason."""

    def model(self, named: Model) -> Model:
        """With the weights of the input `model`, if there is one."""
        return with_weights(named, self.inputs["model"]) if "model" in self.inputs else named

    @property
    def adapter(self) -> Adapter | None:
        return Adapter(self.inputs["adapter"] / CHECKPOINT) if "adapter" in self.inputs else None


@dataclass(frozen=True)
class Weights:
    """The units that hold a checkpoint. With neither, it is the config's model as it is."""

    model: str | None = None
    adapter: str | None = None
    rank: int = 0
    given: Adapter | None = None
    """The user's folder, if the adapter was not trained here."""

    @property
    def inputs(self) -> dict[str, str]:
        return {role: key for role, key in (("model", self.model), ("adapter", self.adapter)) if key}


@dataclass(frozen=True)
class Service:
    """What an actor holds. Jobs with equal services share actors, whether they generate or judge."""

    engine: Engine | None = None
    model: Model | None = None
    deterministic: bool = False
    weights: str | None = None
    """The unit whose weights replace the model's."""

    @cached_property
    def id(self) -> str:
        parts = [part and part.to_config() for part in (self.engine, self.model)]
        return digest([parts, self.deterministic, self.weights])


def with_weights(model: Model, checkpoint_unit: Path) -> Model:
    return model.model_copy(update={"name": str(checkpoint_unit / CHECKPOINT)})


@dataclass(frozen=True)
class Prepare:
    """Copies data or a given adapter into the store, from where every node can read it."""

    data: DataSet
    subfolder: str

    def run(self, context: Context) -> list[str]:
        (context.outputs / self.subfolder).mkdir()
        self.data.write(context.outputs / self.subfolder)
        return []


@dataclass(frozen=True)
class Assemble:
    """Builds a recipe's data set from the base's replies to its probes."""

    recipe: Recipe
    probes: Mapping[str, Sequence[Block]]

    def run(self, context: Context) -> list[str]:
        probed: dict[str, list[Probed]] = {name: [] for name in self.probes}
        for name, blocks in self.probes.items():
            for index, block in enumerate(blocks):
                replies = outputs.read_replies(context.inputs[f"{name} {index} replies"])
                verdicts = outputs.read_verdicts(context.inputs[f"{name} {index} verdicts"])
                probed[name] += [Probed(item, replies[item.id], verdicts[item.id]) for item in block.items]
        data, notes = self.recipe.build(probed)
        return Prepare(data, DATA).run(context) + notes


@dataclass(frozen=True)
class Train:
    trainer: Trainer
    model: Model
    seed: int

    @property
    def resources(self) -> Resources:
        return self.trainer.resources

    def run(self, context: Context) -> list[str]:
        checkpoint = context.outputs / CHECKPOINT
        checkpoint.mkdir()
        with (context.outputs / TRAINING_LOG).open("w") as file:

            def log(step: Mapping[str, float]) -> None:
                if not math.isfinite(step.get("loss", 0)):
                    raise UnitError(f"the loss became {step['loss']} at step {step.get('step', '?')}.")
                file.write(json.dumps(step) + "\n")
                context.on_step(step)

            notes = self.trainer.train(
                TrainingRun(context.model(self.model), context.inputs["data"] / DATA, self.seed, checkpoint, log)
            )
        if not any(checkpoint.iterdir()):
            raise UnitError(f"{type(self.trainer).__name__} wrote nothing to run.checkpoint.")
        return notes or []


@dataclass(frozen=True)
class TakeMeasure:
    measure: Measure
    model: Model

    @property
    def resources(self) -> Resources:
        return self.measure.resources

    def run(self, context: Context) -> list[str]:
        metrics = self.measure.metrics()
        scores = self.measure.measure(context.model(self.model), context.adapter, context.inputs["data"] / DATA)
        rows = [
            {"item": one.item, "cluster": one.item, "metric": one.metric}
            | {"value": checked(metrics, one.metric, one.item, one.value)}
            for one in scores
        ]
        outputs.write_scores(rows, context.outputs)
        return []


@dataclass(frozen=True)
class Generate:
    service: Service
    model: Model
    weights: Weights
    decoding: Decoding
    block: Block
    stream: int
    """The same for every block of one generation, so that a reply does not depend on how items fall into blocks."""

    def run(self, context: Context) -> list[str]:
        assert context.engine is not None
        items = _shuffled(self.block.items, self.stream)
        requests = [
            Request(
                with_system_prompt(item.messages, self.model), derive_seed(self.stream, item.id, digest(item.messages))
            )
            for item in items
        ]
        replies = context.engine.generate(requests, self.decoding, context.adapter)
        outputs.write_replies(items, requests, replies, context.outputs)
        return []


@dataclass(frozen=True)
class Grade:
    """One judge pass over one block. It stores scores too, so that reports need no suite's code."""

    service: Service
    grader: Grader
    block: Block
    seed: int

    def run(self, context: Context) -> list[str]:
        grader, stored = self.grader, outputs.read_replies(context.inputs["replies"])
        items = _shuffled(self.block.items, self.seed)
        replies = [stored[item.id] for item in items]
        verdicts = grader.verdicts(items, replies, self.seed, context.engine)
        if grader.judge:
            outputs.write_verdicts(items, verdicts, grader.judge.gives(grader.rubric), context.outputs)
            context.missing.update(verdict.reason for verdict in verdicts if verdict.reason)
        if grader.suite:
            outputs.write_scores(grader.scores(items, replies, verdicts), context.outputs)
        return []


Job = Prepare | Assemble | Train | TakeMeasure | Generate | Grade


def _shuffled(items: Sequence[T], stream: int) -> list[T]:
    return random.Random(derive_seed(stream, "order")).sample(items, len(items))
