"""Choosing a little of each kind of work to time, for `sweeps plan --probe`."""

from collections.abc import Collection
from dataclasses import replace

from sweeps.jobs.train import Train
from sweeps.planning.cost.timings import labour_of
from sweeps.planning.units.graph import Graph
from sweeps.store import Unit

_STEPS, _LEAST_SHARE, _SHARE_OF_UNKNOWN = 12, 0.02, 0.1


def probe_units(graph: Graph, wanted: Collection[str]) -> list[Unit]:
    """One unit for each wanted `Labour.alike`, with all that it needs. Their training is cut to a few steps."""
    chosen: set[str] = set()

    def choose(key: str) -> None:
        if key not in chosen:
            chosen.add(key)
            for needed in graph.units[key].inputs.values():
                choose(needed)

    labour = labour_of(graph, graph.units.values())
    first_of = {each.alike: key for key, each in reversed(labour.items()) if each.alike in wanted}
    for key in first_of.values():
        choose(key)
    for key in chosen:
        job, steps = graph.jobs[key], getattr(graph.estimates.get(key), "steps", None)
        share = max(_STEPS / steps, _LEAST_SHARE) if steps else _SHARE_OF_UNKNOWN
        if isinstance(job, Train) and job.trainer.pauses and not job.rung and share < 1:
            graph.jobs[key] = replace(job, rung=share)
    return [unit for key, unit in graph.units.items() if key in chosen]
