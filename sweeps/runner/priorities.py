"""Which units go before the long work of training, so that a sweep that is broken or bad shows it early."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from sweeps.core import Model
from sweeps.jobs.train import Train
from sweeps.planning.cost.arithmetic import worker_seconds
from sweeps.planning.cost.timings import Timings, profiles_of
from sweeps.planning.units.graph import Graph
from sweeps.store import Unit

_LONG_TRAINING_S = 600
"""Where pools take turns, a pilot costs a start of each engine. Training that is shorter than this is not worth one."""


@dataclass(frozen=True)
class Priorities:
    """Sets of units' keys."""

    first: set[str] = field(default_factory=set)
    """The pilots, and all that they or a training run wait for."""
    pilots: set[str] = field(default_factory=set)
    """For each engine, suite, judge and measure, one unit that needs no training. As a rule these are the base's."""
    early: set[str] = field(default_factory=set)
    """What scores the first seed."""

    @classmethod
    def of(cls, graph: Graph, todo: Sequence[Unit], *, has_pilots: bool, scores_early: bool) -> "Priorities":
        """`todo` has each unit after its inputs."""
        runs = {unit.key for unit in todo if graph.jobs[unit.key].needs.trains}
        if not runs:
            return cls()
        trained = set(runs)
        for unit in todo:
            if trained.intersection(unit.inputs.values()):
                trained.add(unit.key)
        pilots = _pilots(graph, [unit for unit in todo if unit.key not in trained]) if has_pilots else set()
        first = pilots | runs
        for unit in reversed(todo):
            if unit.key in first:
                first.update(unit.inputs.values())
        first -= runs
        first_seed = min(graph.seeds[key] for key in runs)
        early = {unit.key for unit in todo if scores_early and graph.seeds[unit.key] <= first_seed}
        return cls(first, pilots, early - first - runs)


def _pilots(graph: Graph, untrained: Sequence[Unit]) -> set[str]:
    by_component: dict[Hashable, str] = {}
    for unit in untrained:
        needs = graph.jobs[unit.key].needs
        slot = graph.slots[unit.key]
        if slot.suite and (needs.service or needs.resources):
            worker = needs.service.id if needs.service else needs.resources
            by_component.setdefault((worker, unit.kind, slot.suite, slot.judge), unit.key)
    return set(by_component.values())


def layers_to_try(graph: Graph, keys: Sequence[str]) -> tuple[str, ...]:
    """The linear layers that the first of these units' adapters will have, if it is trained here and says so."""
    for key in keys:
        needs = graph.jobs[key].needs
        job = graph.jobs.get(needs.weights.adapter or "")
        if isinstance(job, Train) and needs.service and needs.service.local_model:
            layers = tuple(job.trainer.traits.adapted_layers(job.model))
            return layers and _only_linear(layers, job.model)
    return ()


def _only_linear(layers: Sequence[str], model: Model) -> tuple[str, ...]:
    from sweeps.models.architecture import layout_of

    return tuple(layer for layer in layers if layer in layout_of(model).linear)


def is_training_long(graph: Graph, todo: Sequence[Unit], timings: Timings, workers: int) -> bool:
    """Whether these units train for long on so many workers, by earlier timings or by arithmetic. True if unknown."""
    runs = [unit for unit in todo if graph.jobs[unit.key].needs.trains]
    profiles = profiles_of(graph, runs)
    total_s = 0.0
    for unit in runs:
        if timing := timings.of(profiles[unit.key]):
            total_s += timing.seconds
        elif span := worker_seconds(graph, unit):
            total_s += (span.least + span.most) / 2
        else:
            return True
    return total_s > _LONG_TRAINING_S * min(workers, len(runs))
