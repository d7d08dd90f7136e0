"""The memory that a plan's units need, and refusing work that no device could hold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sweeps.core import DataSet, Engine, Estimate, Hardware, Measure, Model, Trainer, Workload
from sweeps.jobs.context import Service
from sweeps.planning.units.graph import Graph
from sweeps.primitives.text import gibibytes
from sweeps.store import Unit, in_flow_order


def offer_trial_estimate(
    graph: Graph,
    key: str,
    signature: tuple[object, ...],
    component: Trainer | Measure,
    model: Model,
    data: DataSet,
    share: float = 1,
) -> None:
    """Have a training run or a measurement estimated. A rung of a search takes a `share` of its run's steps."""

    def estimator(hardware: Hardware) -> Estimate | None:
        estimate = component.estimate_resources(model, data, hardware) if _is_meant_for(component, hardware) else None
        if estimate and share != 1:
            counts = (estimate.tokens, estimate.steps, estimate.rows)
            tokens, steps, rows = (count and round(share * count) for count in counts)
            return replace(estimate, tokens=tokens, steps=steps, rows=rows)
        return estimate

    # Without an estimate of its own, the hardware would be probed for nothing.
    if type(component).estimate_resources not in (Trainer.estimate_resources, Measure.estimate_resources):
        graph.offer_estimate(key, (*signature, share), estimator)


def offer_engine_estimate(
    graph: Graph, key: str, service: Service, rank: int, prompts: object, context_tokens: Callable[[], int]
) -> None:
    """Have the engine of a unit estimated. `context_tokens` gives the context that its `prompts` need, or 0."""
    engine = service.engine
    model = service.local_model
    if engine is None or model is None or type(engine).estimate_resources is Engine.estimate_resources:
        return

    def estimator(hardware: Hardware) -> Estimate | None:
        workload = Workload(min(rank, 1), rank, service.deterministic, context_tokens=context_tokens())
        estimate = engine.estimate_resources(model, workload, hardware) if _is_meant_for(engine, hardware) else None
        return replace(estimate or Estimate(0, 0), context_tokens=workload.context_tokens)

    graph.offer_estimate(key, (service.id, rank, prompts), estimator)


def too_large(graph: Graph, todo: Sequence[Unit], hardware: Callable[[], Hardware]) -> Iterator[str]:
    """A message for each worker whose estimate does not fit a device."""
    seen = set()
    for unit in _in_flow_order(todo):
        estimate = graph.estimates.get(unit.key)
        worker = _worker_of(graph, unit)
        if estimate and 0 < hardware().memory_bytes < estimate.least_bytes and worker not in seen:
            seen.add(worker)
            who = worker if graph.jobs[unit.key].needs.service else f"{unit.kind} {unit.name}"
            yield (
                f"{who} needs at least {gibibytes(estimate.least_bytes)} of memory, and "
                f"{'a GPU' if hardware().gpu else 'this machine'} has {gibibytes(hardware().memory_bytes)}. "
                f"{estimate.advice}"
            ).strip()


def peak_memory(graph: Graph, todo: Sequence[Unit]) -> dict[str, int | None]:
    """The bytes that each kind of worker will hold at most. None stands for what is not known."""
    workers: dict[str, int | None] = {}
    for unit in _in_flow_order(todo):
        needs = graph.jobs[unit.key].needs
        estimate = graph.estimates.get(unit.key)
        if needs.holds_device:
            worker = _worker_of(graph, unit)
            peak = estimate.peak_bytes if estimate else 0
            workers[worker] = max(workers.get(worker) or 0, peak) or None
    return workers


def _in_flow_order(units: Sequence[Unit]) -> list[Unit]:
    kinds = in_flow_order(unit.kind for unit in units)
    return sorted(units, key=lambda unit: kinds.index(unit.kind))


def _worker_of(graph: Graph, unit: Unit) -> str:
    needs = graph.jobs[unit.key].needs
    return needs.service.title(needs.role) if needs.service else f"the {needs.role}"


def _is_meant_for(component: Trainer | Measure | Engine, hardware: Hardware) -> bool:
    """Whether the component runs on the hardware that was probed. It may be kept off the GPUs."""
    return not (hardware.gpu and component.resources.gpus == 0)
