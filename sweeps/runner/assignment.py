"""Groups units into pools by what their jobs need."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from sweeps.core import Decoding, Estimate, Resources, Workload
from sweeps.jobs.base import Needs
from sweeps.jobs.context import Service
from sweeps.planning.units.graph import Graph
from sweeps.store import Unit, in_flow_order

_NO_DEVICE = Resources(cpus=0, gpus=0, max_workers=1)
"""The resources of a service without an engine, such as a rule-based judge, which is too quick to need a device."""


@dataclass(frozen=True)
class PoolSpec:
    """Units that the same workers can compute: trials with equal resources, or the jobs of one service."""

    keys: list[str]
    name: str
    """What messages call the pool: "the trainer", or "the judge's vllm engine for Qwen/Qwen3-8B"."""
    role: str
    resources: Resources
    """What one worker holds."""
    service: Service | None
    workload: Workload
    knows_memory: bool
    """Whether any of its jobs has an estimate of its memory."""
    decodings: list[Decoding]
    """The sampling parameters that its jobs will send."""
    runs_per_gpu: int = 1
    """How many of its trials, each in a process of its own, it takes to keep a GPU busy."""


def group_into_pools(graph: Graph, todo: Sequence[Unit]) -> list[PoolSpec]:
    """The pools of these units: trials before services, each in the order of the flow. The driver's units have none."""
    kinds = in_flow_order(unit.kind for unit in todo)
    groups: defaultdict[Hashable, dict[str, Needs]] = defaultdict(dict)
    for unit in sorted(todo, key=lambda unit: kinds.index(unit.kind)):
        needs = graph.jobs[unit.key].needs
        if needs.service or needs.resources:
            groups[needs.service.id if needs.service else needs.resources][unit.key] = needs
    return sorted(
        (_spec_of(needs, graph.estimates) for needs in groups.values()), key=lambda spec: spec.service is not None
    )


def _spec_of(needs: dict[str, Needs], estimates: Mapping[str, Estimate]) -> PoolSpec:
    first = next(iter(needs.values()))
    name, service, resources = f"the {first.role}", first.service, first.resources or _NO_DEVICE
    if service and service.engine and service.model:
        name, resources = service.title(first.role), service.engine.resources
    ranks = {need.weights.adapter: need.weights.rank for need in needs.values() if need.weights.adapter}
    expected = {key: estimates.get(key, Estimate(0, 0)) for key in needs}
    contexts = [estimate.context_tokens for estimate in expected.values()]
    workload = Workload(
        adapters=len(ranks),
        max_rank=max(ranks.values(), default=0),
        deterministic=bool(service and service.deterministic),
        context_tokens=max(contexts) if all(contexts) else 0,
    )
    knows_memory = any(estimate.least_bytes for estimate in expected.values())
    decodings = list(dict.fromkeys(decoding for need in needs.values() for decoding in need.decodings))
    runs_per_gpu = min(1 if need.stack_key else expected[key].runs_per_gpu for key, need in needs.items())
    return PoolSpec(list(needs), name, first.role, resources, service, workload, knows_memory, decodings, runs_per_gpu)
