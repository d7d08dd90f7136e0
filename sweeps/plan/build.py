"""The units that a sweep needs: prepare, train, then generate and judge, or measure."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sweeps.config import Candidate, Setup, Sweep
from sweeps.core import (
    Adapter,
    ChatFormat,
    DataSet,
    Engine,
    InputError,
    Metric,
    Model,
    Settings,
    Source,
    Suite,
    Workload,
    derive_seed,
    digest,
)
from sweeps.plan.blocks import Block, blocks_of
from sweeps.plan.graph import Graph
from sweeps.plan.jobs import Checkpoint, Generate, Grade, Prepare, Service, TakeMeasure, Train
from sweeps.stats.panel import resolve_inputs, resolve_metric
from sweeps.store import CandidateRecord, MetricRecord, RunRecord, Slot
from sweeps.store.layout import CHECKPOINT, DATA

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    graph: Graph
    record: RunRecord


def build_plan(sweep: Sweep, choices: dict[str, str]) -> Plan:
    """`sweep` must be resolved. Reads every data file, but no weights."""
    builder = _Builder()
    candidates = [builder.add(candidate) for candidate in sweep.candidates]
    _check_metric_names(sweep, builder.metrics)
    graph = builder.graph
    record = RunRecord(
        experiment=sweep.experiment,
        arguments=sweep.arguments,
        choices=choices,
        objective=sweep.objective,
        candidates=candidates,
        metrics=list(builder.metrics.values()),
        composites={name: composite.to_config() for name, composite in sweep.composites.items()},
        clusters=builder.clusters,
        notes=list(dict.fromkeys(sweep.notes + builder.notes)),
        settings=graph.settings,
        units=list(graph.units.values()),
        slots=builder.slots,
    )
    return Plan(graph, record)


class _Builder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.slots: list[Slot] = []
        self.metrics: dict[tuple[str, str], MetricRecord] = {}
        self.clusters: dict[str, int] = {}
        self.notes: list[str] = []
        self._read: dict[str, Any] = {}
        self._first_with_setup: dict[str, str] = {}

    def add(self, candidate: Candidate) -> CandidateRecord:
        setup = candidate.setup
        twin = self._first_with_setup.setdefault(digest(setup.to_config()), candidate.name)
        if twin != candidate.name:
            self.notes.append(f"{candidate.name} has the same settings as {twin}, so they share their results.")
        checkpoints = self._checkpoints(candidate)
        for seed, checkpoint in enumerate(checkpoints or [None]):
            place = Slot("generate", "", candidate.name, seed if setup.trains else None)
            for name, suite in setup.suites.items():
                self._evaluate(setup, checkpoint, suite, replace(place, suite=name))
            for name in setup.measures:
                self._measure(setup, checkpoint, name, replace(place, kind="measure", suite=name))
        return CandidateRecord(
            name=candidate.name,
            overrides=candidate.overrides,
            baseline=candidate.baseline,
            trained=setup.trains,
            model=f"{setup.model.name} ({setup.model.precision})",
            engine=setup.engine.name if setup.suites else None,
            checkpoints=[checkpoint.key for checkpoint in checkpoints],
        )

    def _checkpoints(self, candidate: Candidate) -> list[Checkpoint]:
        setup, graph = candidate.setup, self.graph
        if setup.adapter is not None:
            adapter = self._read.setdefault(setup.adapter, Adapter(Path(setup.adapter)))
            key = self._prepare("adapter", adapter, CHECKPOINT, Slot("prepare", "", candidate.name))
            return [Checkpoint(key, adapter.rank)]
        if setup.trainer is None or setup.data is None:
            return []
        trainer = setup.trainer
        data, data_key = self._data(setup.data, Slot("prepare", "", candidate.name))
        settings = graph.keyed(seed=setup.seed, model=setup.model, trainer=trainer)
        checkpoints = []
        for seed in range(setup.repeats.seeds):
            slot = Slot("train", "", candidate.name, seed)
            job = lambda key: Train(trainer, setup.model, derive_seed(setup.seed, "train", key))  # noqa: E731
            key = self._fill(slot, graph.add("train", _name(slot), settings, {"data": data_key}, job, seed))
            graph.guard(key, (settings, data_key), partial(trainer.check, setup.model, data))
            checkpoints.append(Checkpoint(key, trainer.adapter_rank))
        return checkpoints

    def _evaluate(self, setup: Setup, checkpoint: Checkpoint | None, suite: Suite, place: Slot) -> None:
        name = str(place.suite)
        self._declare(name, suite.metrics())
        generations = setup.repeats.generations
        if generations > 1 and setup.deterministic and setup.decoding.temperature == 0:
            self.notes.append(f"Greedy, deterministic generations are identical, so 1 was run and not {generations}.")
            generations = 1
        blocks, self.clusters[name] = self._once(suite, partial(blocks_of, name, suite))
        for generation in range(generations):
            for index, block in enumerate(blocks):
                slot = replace(place, generation=generation, block=index, items=len(block.items))
                self._judge(setup, suite, block, self._generate(setup, checkpoint, block, slot), slot)

    def _generate(self, setup: Setup, checkpoint: Checkpoint | None, block: Block, slot: Slot) -> str:
        graph, generation = self.graph, slot.generation or 0
        how = graph.keyed(
            seed=setup.seed,
            model=setup.model,
            engine=setup.engine,
            decoding=setup.decoding,
            deterministic=setup.deterministic,
        )
        settings = graph.keyed(**graph.settings[how], items=block.prompts)
        whole = checkpoint.key if checkpoint and checkpoint.adapter_rank is None else None
        service = _service(setup.engine, setup.model, setup, whole)
        stream = derive_seed(setup.seed, "generate", checkpoint.key if checkpoint else "", how, generation)
        job = Generate(service, setup.model, checkpoint, setup.decoding, block, stream)
        key = self._fill(
            slot, graph.add("generate", _name(slot), settings, _input(checkpoint), lambda _: job, generation)
        )

        rank = (checkpoint and checkpoint.adapter_rank) or 0
        given = [self._read[setup.adapter]] if setup.adapter else []
        workload = Workload(min(rank, 1), rank, setup.deterministic)
        graph.guard(key, (how, str(rank), str(setup.adapter)), partial(setup.engine.check, workload, given))
        graph.guard(key, (settings,), partial(_check_prompts, setup, block, str(slot.suite)))
        self._guard_adapter(key, setup)
        return key

    def _judge(self, setup: Setup, suite: Suite, block: Block, replies: str, place: Slot) -> None:
        judge = setup.judge if suite.needs else None
        served_by = judge and judge.served_by
        service = _service(*served_by, setup) if served_by else Service()
        passes = setup.repeats.judge_passes
        if passes > 1 and not (judge and (judge.sampled or (served_by and not setup.deterministic))):
            grader = f"The {judge.name} judge" if judge else f"Scoring {place.suite}"
            self.notes.append(f"{grader} is deterministic, so 1 judge pass was run and not {passes}.")
            passes = 1
        settings = self.graph.keyed(judge=judge, suite=suite, items=block.content)
        for judge_pass in range(passes):
            slot = replace(place, kind="judge", judge=judge.name if judge else None, judge_pass=judge_pass)
            job = lambda key: Grade(service, judge, suite, block, derive_seed(setup.seed, "judge", key))  # noqa: E731
            key = self._fill(
                slot, self.graph.add("judge", _name(slot), settings, {"replies": replies}, job, judge_pass)
            )
            if judge:
                self.graph.guard(key, (settings,), judge.check)
            if served_by:
                workload = Workload(deterministic=setup.deterministic)
                self.graph.guard(key, (service.id,), partial(served_by[0].check, workload, []))

    def _measure(self, setup: Setup, checkpoint: Checkpoint | None, name: str, slot: Slot) -> None:
        measure = setup.measures[name]
        self._declare(name, measure.metrics())
        data, data_key = self._data(measure.data, replace(slot, kind="prepare"))
        # The data counts by its content, as an input, and not by the settings that read it.
        own = {key: value for key, value in measure.to_config(keyed_only=True).items() if key != "data"}
        settings = self.graph.keyed(model=setup.model, measure=own)
        job = TakeMeasure(measure, setup.model, checkpoint)
        inputs = {"data": data_key, **_input(checkpoint)}
        key = self._fill(slot, self.graph.add("measure", _name(slot), settings, inputs, lambda _: job))
        self.graph.guard(key, (settings, data_key), partial(measure.check, setup.model, data))
        self._guard_adapter(key, setup)

    def _data(self, source: Source, slot: Slot) -> tuple[DataSet, str]:
        data = self._once(source, source.load)
        return data, self._prepare("data", data, DATA, slot)

    def _prepare(self, name: str, data: DataSet, subfolder: str, slot: Slot) -> str:
        settings = self.graph.keyed(**{name: data.digest})
        return self._fill(slot, self.graph.add("prepare", name, settings, {}, lambda _: Prepare(data, subfolder)))

    def _guard_adapter(self, key: str, setup: Setup) -> None:
        if setup.adapter:
            check = partial(self._read[setup.adapter].check_fits, setup.model)
            self.graph.guard(key, (setup.adapter, str(setup.model.revision)), check)

    def _declare(self, suite: str, metrics: Iterable[Metric]) -> None:
        for metric in metrics:
            if self.metrics.setdefault((suite, metric.name), MetricRecord(suite, metric)).metric != metric:
                raise InputError(f"candidates disagree on the range or direction of {metric.name} in {suite}.")

    def _fill(self, slot: Slot, key: str) -> str:
        self.slots.append(replace(slot, key=key))
        return key

    def _once(self, settings: Settings, read: Callable[[], T]) -> T:
        """Read each file once, so that all candidates see the same content."""
        identity = digest(settings.to_config())
        if identity not in self._read:
            self._read[identity] = read()
        result: T = self._read[identity]
        return result


def _check_metric_names(sweep: Sweep, metrics: dict[tuple[str, str], MetricRecord]) -> None:
    declared: dict[tuple[str | None, str], Metric] = {pair: entry.metric for pair, entry in metrics.items()}
    for name, composite in sweep.composites.items():
        inputs = resolve_inputs(name, composite, list(declared))
        composite.metric(name, {reference: declared[pair] for reference, pair in inputs.items()})
    if sweep.objective is not None:
        resolve_metric(sweep.objective, [*declared, *((None, name) for name in sweep.composites)], "objective")


def _service(engine: Engine, model: Model, setup: Setup, whole_checkpoint: str | None = None) -> Service:
    # Requests carry the system prompt, so that models that differ only in it can share an engine.
    return Service(engine, model.model_copy(update={"system_prompt": None}), setup.deterministic, whole_checkpoint)


def _input(checkpoint: Checkpoint | None) -> dict[str, str]:
    return {"checkpoint": checkpoint.key} if checkpoint else {}


def _name(slot: Slot) -> str:
    repeats = {"generation": slot.generation, "block": slot.block or None, "judge pass": slot.judge_pass}
    parts = [slot.candidate, None if slot.seed is None else f"seed {slot.seed}", slot.suite]
    return " ".join(filter(None, [*parts, *(f"{word} {n}" for word, n in repeats.items() if n is not None)]))


def _check_prompts(setup: Setup, block: Block, suite: str) -> None:
    chat = ChatFormat.of(setup.model)
    chat.first_tokens(setup.decoding.choices)
    for item in block.items:
        try:
            chat.prompt_that_fits(item.messages, setup.decoding)
        except InputError as error:
            raise InputError(f'suites.{suite}, item "{item.id}": {error}') from None
