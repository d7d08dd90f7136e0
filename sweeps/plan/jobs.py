"""What computing each kind of unit means. Nothing here knows which process does it."""

import json
import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar, cast

from sweeps.core import (
    Adapter,
    Checkpoint,
    ComputedSource,
    DataSet,
    Decoding,
    Engine,
    Measure,
    Measurement,
    Model,
    Probed,
    Recipe,
    Request,
    Resources,
    RunningEngine,
    StackTrainer,
    Trainer,
    TrainingRun,
    UnitError,
    Verdict,
    derive_seed,
    digest,
)
from sweeps.core.chat import with_system_prompt
from sweeps.core.model import NO_MODEL
from sweeps.plan import outputs
from sweeps.plan.blocks import Block
from sweeps.plan.grading import Grader, checked
from sweeps.store.layout import CHECKPOINT, DATA, FINDINGS, TRAINING_LOG, checkpoint_at

T = TypeVar("T")

_WEIGHTS_ROLES = ("model", "adapter", "other")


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

    def log(self, step: Mapping[str, float]) -> None:
        if not math.isfinite(step.get("loss", 0)):
            raise UnitError(f"the loss became {step['loss']} at step {step.get('step', '?')}.")
        with (self.outputs / TRAINING_LOG).open("a") as file:
            file.write(json.dumps(step) + "\n")
        self.on_step(step)

    def checkpoint(self, named: Model, weights: "Weights", suffix: str = "") -> Checkpoint:
        """The inputs whose roles have this suffix, laid over the config's model."""
        model, adapter, other = (
            self.inputs[role + suffix] / weights.folder(role) if role in weights.inputs else None
            for role in _WEIGHTS_ROLES
        )
        return Checkpoint(with_weights(named, model) if model else named, Adapter(adapter) if adapter else None, other)


@dataclass(frozen=True)
class Weights:
    """The units that hold a checkpoint. With none, it is the config's model as it is."""

    model: str | None = None
    adapter: str | None = None
    other: str | None = None
    """A checkpoint that is no language model."""
    rank: int = 0
    given: Adapter | None = None
    """The user's folder, if the adapter was not trained here."""
    earlier_step: int | None = None
    """Not the last checkpoint of the run that made it, but this one."""

    @property
    def inputs(self) -> dict[str, str]:
        return {role: key for role in _WEIGHTS_ROLES if (key := getattr(self, role))}

    @property
    def keyed(self) -> dict[str, int]:
        """What a unit's key needs beyond its inputs."""
        return {"step": self.earlier_step} if self.earlier_step else {}

    def folder(self, role: str) -> str:
        """Where in an input's outputs its weights are. Below an adapter, the model is a finished one."""
        return checkpoint_at(self.earlier_step if role == list(self.inputs)[-1] else None)


@dataclass(frozen=True)
class Service:
    """What an actor holds. Jobs with equal services share actors, whether they generate or judge."""

    engine: Engine | None = None
    model: Model | None = None
    deterministic: bool = False
    own_weights: bool = False
    """Each job brings weights that replace the model's."""

    @cached_property
    def id(self) -> str:
        parts = [part and part.to_config() for part in (self.engine, self.model)]
        return digest([parts, self.deterministic, self.own_weights])


def with_weights(model: Model, folder: Path) -> Model:
    return model.model_copy(update={"name": str(folder)})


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
                judged = context.inputs.get(f"{name} {index} verdicts")
                verdicts = outputs.read_verdicts(judged) if judged else dict.fromkeys(replies, Verdict())
                probed[name] += [Probed(item, replies[item.id], verdicts[item.id]) for item in block.items]
        data, notes = self.recipe.build(probed)
        return Prepare(data, DATA).run(context) + notes


@dataclass(frozen=True)
class Compute:
    source: ComputedSource

    @property
    def resources(self) -> Resources:
        return self.source.resources

    @property
    def model(self) -> Model:
        return self.source.reads or NO_MODEL

    def run(self, context: Context) -> list[str]:
        (context.outputs / DATA).mkdir()
        return self.source.compute(context.inputs["loaded"] / DATA, context.outputs / DATA, context.log)


@dataclass(frozen=True)
class Train:
    trainer: Trainer
    model: Model
    base: Weights
    seed: int
    memory_bytes: int

    @property
    def resources(self) -> Resources:
        return self.trainer.resources

    def run(self, context: Context) -> list[str]:
        run = self._begin(context)
        return self._end(run, self.trainer.train(run))

    @staticmethod
    def run_stack(members: Sequence[tuple["Train", Context]]) -> list[list[str] | UnitError]:
        runs = [job._begin(context) for job, context in members]
        trainers = cast(list[StackTrainer], [job.trainer for job, _ in members])
        outcomes = trainers[0].train_stack(list(zip(trainers, runs, strict=True)))
        return [
            outcome if isinstance(outcome, UnitError) else job._end(run, outcome)
            for (job, _), run, outcome in zip(members, runs, outcomes, strict=True)
        ]

    def _begin(self, context: Context) -> TrainingRun:
        earlier = {step: context.outputs / checkpoint_at(step) for step in self.trainer.earlier_steps}
        for folder in (checkpoint := context.outputs / CHECKPOINT, *earlier.values()):
            folder.mkdir()
        model = context.checkpoint(self.model, self.base).model
        return TrainingRun(model, context.inputs["data"] / DATA, self.seed, checkpoint, context.log, earlier)

    def _end(self, run: TrainingRun, notes: list[str] | None) -> list[str]:
        folders = {"checkpoint": run.checkpoint} | {f"earlier[{step}]": one for step, one in run.earlier.items()}
        if empty := [name for name, folder in folders.items() if not any(folder.iterdir())]:
            raise UnitError(f"{type(self.trainer).__name__} wrote nothing to run.{empty[0]}.")
        return notes or []


@dataclass(frozen=True)
class TakeMeasure:
    measure: Measure
    model: Model
    checkpoints: Sequence[Weights]

    @property
    def resources(self) -> Resources:
        return self.measure.resources

    @property
    def inputs(self) -> dict[str, str]:
        pairs = zip(self._suffixes, self.checkpoints, strict=True)
        return {role + suffix: key for suffix, weights in pairs for role, key in weights.inputs.items()}

    def run(self, context: Context) -> list[str]:
        metrics, data = self.measure.metrics(), context.inputs["data"]
        checkpoints = [
            context.checkpoint(self.model, *pair) for pair in zip(self.checkpoints, self._suffixes, strict=True)
        ]
        run = Measurement(checkpoints, data / DATA, context.inputs.get("truth", data) / DATA)
        rows = [
            {"item": one.item, "cluster": one.item, "metric": one.metric}
            | {"value": checked(metrics, one.metric, one.item, one.value)}
            | ({"seed": one.checkpoint} if self.measure.across_seeds else {})
            for one in self.measure.measure(run)
        ]
        outputs.write_scores(rows, context.outputs)
        if run.findings:
            (context.outputs / FINDINGS).write_text(json.dumps(run.findings, indent=2, allow_nan=False) + "\n")
        return []

    @property
    def _suffixes(self) -> list[str]:
        return [f"#{place}" if place else "" for place in range(len(self.checkpoints))]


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
        seeds = [derive_seed(self.stream, item.id, digest(item.messages)) for item in items]
        requests = [
            Request(with_system_prompt(item.messages, self.model), seed, item.prefill)
            for item, seed in zip(items, seeds, strict=True)
        ]
        replies = context.engine.generate(requests, self.decoding, context.checkpoint(self.model, self.weights).adapter)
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


Trial = Compute | Train | TakeMeasure
Job = Prepare | Assemble | Trial | Generate | Grade


def _shuffled(items: Sequence[T], stream: int) -> list[T]:
    return random.Random(derive_seed(stream, "order")).sample(items, len(items))
