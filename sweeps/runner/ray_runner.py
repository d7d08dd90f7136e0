"""The runner that computes units on Ray: a local Ray, or the cluster at RAY_ADDRESS.

Ray is imported inside the methods, so that a run with nothing to compute never loads it.
"""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from sweeps.config.cluster import Callbacks
from sweeps.core import Hardware
from sweeps.planning.units.graph import Graph
from sweeps.runner.devices import Amount, amount_for, choose_schedule, shared_amount
from sweeps.runner.pools import Pool, PoolContext, PoolSpec
from sweeps.runner.runner import Runner
from sweeps.runner.scheduler import Placement
from sweeps.runner.tracking import Tracker
from sweeps.store import Folder, Unit


class RayRunner(Runner):
    """Starts or joins Ray when it is first needed, and leaves it when the `with` block ends."""

    _is_connected = False

    @cached_property
    def _address(self) -> str | None:
        return None if os.environ.get("RAY_ADDRESS") == "local" else os.environ.get("RAY_ADDRESS")

    @property
    def where(self) -> str:
        return f"the Ray cluster at {self._address}" if self._address else "a local Ray"

    def nodes(self) -> list[Amount]:
        """The CPUs and GPUs of each living node. The first call connects to Ray."""
        from sweeps.runner.ray_cluster import connected, nodes

        if not self._is_connected:
            self.enter_context(connected(self._cluster, self._address))
            self._is_connected = True
        return nodes()

    def hardware(self) -> Hardware:
        if self._hardware is None and self._address:
            from sweeps.runner.ray_cluster import wait_for_room, worker_hardware

            self.nodes()
            if self._cluster.autoscaling and self._cluster.gpus:  # or `auto` choices would be made for the head's CPU
                wait_for_room([("the sweep", Amount(0, 1))], self._cluster.wait_s, self._observer.note)
            self._hardware = worker_hardware(self._cluster.wait_s)
        return super().hardware()

    def check_reach(self, folder: Folder, model_folders: Sequence[str]) -> None:
        """Raise InputError unless every node sees this results folder and these model folders."""
        from sweeps.runner.ray_cluster import check_reach

        self.nodes()
        check_reach(folder, model_folders)

    def track(self, callbacks: Callbacks, experiment: str) -> None:
        if self._tracker is None:
            self.nodes()  # W&B's callback has actors, so it must end before Ray does
            self._tracker = Tracker(callbacks, experiment, self._observer.warning)
            self.callback(self._tracker.close)

    def _place(self, specs: Sequence[PoolSpec], context: PoolContext) -> Placement:
        from sweeps.runner.actors import ActorPool
        from sweeps.runner.ray_cluster import ask_autoscaler, wait_for_room
        from sweeps.runner.trials import TrialPool

        nodes, cluster = self.nodes(), self._cluster
        pools: list[Pool] = []
        for spec in specs:
            each = amount_for(spec.resources, nodes)
            if spec.service:
                pools.append(ActorPool(spec, each, context, is_one_node=len(nodes) == 1 and not cluster.autoscaling))
            else:
                if each.gpus and spec.resources.gpus is None:
                    each = shared_amount(each, nodes, len(spec.keys), spec.runs_per_gpu)
                fraction = min(each.gpus, 1) or each.cpus / max(each.cpus, *(node.cpus for node in nodes), 1e-9)
                memory_bytes = fraction * self.hardware().memory_bytes if spec.knows_memory else 0
                pools.append(TrialPool(spec, each, context, memory_bytes))
        needs = [(pool.name, pool.each) for pool in pools]
        if cluster.autoscaling:
            wait_for_room(needs, cluster.wait_s, self._observer.note)
        streaming = choose_schedule(cluster.schedule, self.nodes(), needs) == "streaming"
        description = f"Running on {self.where}, {'streaming' if streaming else 'in stages'}."
        return Placement(pools, streaming, self.nodes, description, ask_autoscaler if cluster.autoscaling else None)

    def _provide_models(self, graph: Graph, todo: Sequence[Unit]) -> None:
        """The nodes of a cluster download Hub models themselves, but must see the models that are folders."""
        if self._address:
            names = {model.name for unit in todo if (model := graph.jobs[unit.key].needs.model)}
            self.check_reach(self._folder, sorted(name for name in names if Path(name).is_absolute()))
        else:
            super()._provide_models(graph, todo)
