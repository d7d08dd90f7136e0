"""How a plan would divide the GPUs of nodes that are not there yet, and how long it would then take."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from sweeps.config.cluster import Cluster
from sweeps.planning.cost.arithmetic import worker_seconds
from sweeps.planning.units.graph import Graph
from sweeps.primitives.cards import Span, parse_hardware
from sweeps.runner.devices import Amount, Demand, choose_schedule, divide
from sweeps.runner.pools import PoolSpec, group_into_pools
from sweeps.store import Unit

_CPUS_PER_GPU = 8
_START_S = Span(30, 180)
"""For a pool's workers to start, and to load their model."""
_HOUR_S = 3600


def division_of(graph: Graph, todo: Sequence[Unit], cluster: Cluster) -> dict[str, Any]:
    """The `hardware` of a plan's estimate, as JSON. Raises InputError if a worker could not fit a node."""
    assert cluster.hardware is not None
    card, node_gpus = parse_hardware(cluster.hardware)
    nodes = [Amount(_CPUS_PER_GPU * gpus, gpus) for gpus in node_gpus]
    pools = [(spec, spec.amount_on(nodes)) for spec in group_into_pools(graph, todo)]
    asked = "staged" if cluster.schedule == "inline" else cluster.schedule
    schedule = choose_schedule(asked, nodes, [(spec.name, amount) for spec, amount in pools])
    workers = []
    wall_s = Span(0, 0)
    for spec, amount in pools:
        if amount.gpus:
            most = min(len(spec.keys), spec.resources.max_workers or len(spec.keys))
            [count] = divide(nodes, [Demand(spec.name, amount, least=0, most=most)])
            workers.append({"worker": spec.name, "gpus_each": amount.gpus, "most_at_once": count})
            wall_s = wall_s.plus(_pool_seconds(graph, spec, amount, count))
    return {
        "card": card.name,
        "memory_bytes": round(card.memory_gib * 2**30),
        "gpus": sum(node_gpus),
        "nodes": len(nodes),
        "schedule": schedule,
        "workers": workers,
        "hours": list(wall_s.times(1 / _HOUR_S)),
    }


def _pool_seconds(graph: Graph, spec: PoolSpec, amount: Amount, workers: int) -> Span:
    """The time that a pool needs with all the GPUs to itself. Trials go in whole waves, and blocks spread evenly."""
    seconds = {key: span for key in spec.keys if (span := worker_seconds(graph, graph.units[key]))}
    total_s = reduce(Span.plus, seconds.values(), Span(0, 0))
    runs = [span for key, span in seconds.items() if graph.jobs[key].needs.trains]
    busy_workers = workers * min(amount.gpus, 1)  # those that share a GPU share its rate
    spread_s = total_s.times(1 / busy_workers)
    if not runs or amount.gpus < 1:
        return spread_s.plus(_START_S)
    waves = math.ceil(len(runs) / workers)
    in_waves_s = reduce(Span.plus, runs).times(waves / len(runs))
    longest_s = Span(*map(max, zip(*runs, strict=True)))
    return Span(*map(max, spread_s, in_waves_s, longest_s)).plus(_START_S)
