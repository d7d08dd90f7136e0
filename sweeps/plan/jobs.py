"""What computing each kind of unit means. Nothing here knows which process does it."""

import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from sweeps.core import (
    Adapter,
    DataSet,
    Decoding,
    Engine,
    Judge,
    Measure,
    Metric,
    Model,
    Reply,
    Request,
    Resources,
    RunningEngine,
    Suite,
    Trainer,
    TrainingRun,
    UnitError,
    Verdict,
    derive_seed,
    digest,
)
from sweeps.core.chat import with_system_prompt
from sweeps.plan.blocks import Block, cluster_of
from sweeps.store.layout import CHECKPOINT, DATA, REPLIES, SCORES, TRAINING_LOG, VERDICTS

T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    """The live things that a job works with."""

    inputs: Mapping[str, Path]
    """Each input's outputs, by role."""
    outputs: Path
    engine: RunningEngine | None
    on_step: Callable[[Mapping[str, float]], None]


@dataclass(frozen=True)
class Checkpoint:
    """Weights that a unit holds. Jobs take it as their input `checkpoint`."""

    key: str
    adapter_rank: int | None
    """None for a whole model."""


@dataclass(frozen=True)
class Service:
    """What an actor holds. Jobs with equal services share actors, whether they generate or judge."""

    engine: Engine | None = None
    model: Model | None = None
    deterministic: bool = False
    whole_checkpoint: str | None = None
    """The unit whose weights replace the model's."""

    @cached_property
    def id(self) -> str:
        parts = [part and part.to_config() for part in (self.engine, self.model)]
        return digest([parts, self.deterministic, self.whole_checkpoint])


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
                TrainingRun(self.model, context.inputs["data"] / DATA, self.seed, checkpoint, log)
            )
        if not any(checkpoint.iterdir()):
            raise UnitError(f"{type(self.trainer).__name__} wrote nothing to run.checkpoint.")
        return notes or []


@dataclass(frozen=True)
class TakeMeasure:
    measure: Measure
    model: Model
    checkpoint: Checkpoint | None

    @property
    def resources(self) -> Resources:
        return self.measure.resources

    def run(self, context: Context) -> list[str]:
        adapter = _adapter(self.checkpoint, context)
        model = self.model
        if self.checkpoint and not adapter:
            model = with_weights(model, context.inputs["checkpoint"])
        rows = [
            {"item": score.item, "cluster": score.item, "metric": score.metric, "value": score.value}
            for score in self.measure.measure(model, adapter, context.inputs["data"] / DATA)
        ]
        _write_scores(rows, self.measure.metrics(), context.outputs)
        return []


@dataclass(frozen=True)
class Generate:
    service: Service
    model: Model
    checkpoint: Checkpoint | None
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
        replies = context.engine.generate(requests, self.decoding, _adapter(self.checkpoint, context))
        rows = [
            {"item": item.id, "messages": request.messages, "seed": request.seed, **asdict(reply)}
            for item, request, reply in zip(items, requests, replies, strict=True)
        ]
        pq.write_table(pa.Table.from_pylist(rows), context.outputs / REPLIES)
        return []


@dataclass(frozen=True)
class Grade:
    """One judge pass over one block. It stores scores too, so that reports need no suite's code."""

    service: Service
    judge: Judge | None
    suite: Suite
    block: Block
    seed: int

    def run(self, context: Context) -> list[str]:
        stored = {
            row["item"]: Reply(row["text"], row["finish_reason"], row["prompt_tokens"], row["new_tokens"])
            for row in pq.ParquetFile(context.inputs["replies"] / REPLIES).read().to_pylist()
        }
        items = _shuffled(self.block.items, self.seed)
        replies = [stored[item.id] for item in items]
        verdicts = [Verdict()] * len(items)
        if self.judge:
            verdicts = self.judge.grade(items, replies, seed=self.seed, engine=context.engine)
            rows = [
                {"item": item.id, **{name: verdict.values.get(name) for name in sorted(self.judge.gives)}}
                | {"reason": verdict.reason}
                for item, verdict in zip(items, verdicts, strict=True)
            ]
            pq.write_table(pa.Table.from_pylist(rows), context.outputs / VERDICTS)
        factors = sorted({name for item in items for name in item.factors})
        scores = [
            {"item": item.id, "cluster": cluster_of(item), "metric": metric, "value": value}
            | {name: item.factors.get(name) for name in factors}
            for item, reply, verdict in zip(items, replies, verdicts, strict=True)
            for metric, value in self.suite.score(item, reply, verdict).items()
        ]
        _write_scores(scores, self.suite.metrics(), context.outputs)
        return []


Job = Prepare | Train | TakeMeasure | Generate | Grade


def _adapter(checkpoint: Checkpoint | None, context: Context) -> Adapter | None:
    return Adapter(context.inputs["checkpoint"] / CHECKPOINT) if checkpoint and checkpoint.adapter_rank else None


def _shuffled(items: Sequence[T], stream: int) -> list[T]:
    return random.Random(derive_seed(stream, "order")).sample(items, len(items))


def _write_scores(rows: list[dict[str, Any]], metrics: Sequence[Metric], outputs: Path) -> None:
    if not rows:
        raise UnitError("no scores were given.")
    declared = {metric.name: metric for metric in metrics}
    for row in rows:
        metric, value = declared.get(row["metric"]), row["value"]
        if metric is None:
            raise UnitError(f"{row['metric']} is not among the declared metrics: {', '.join(declared)}.")
        if value is not None:
            row["value"] = float(value)
            if not metric.admits(value):
                raise UnitError(f"{metric.name} is {value} for item {row['item']}, which is outside its range.")
    schema = pa.schema([(name, pa.float64() if name == "value" else pa.string()) for name in rows[0]])
    pq.write_table(pa.Table.from_pylist(rows, schema), outputs / SCORES)
