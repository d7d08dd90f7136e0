"""The runner that computes units on Ray: a local Ray, or the cluster at RAY_ADDRESS.

Ray is imported inside the methods, so that a run with nothing to compute never loads it.
"""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from sweeps.core import Hardware
from sweeps.planning.units.graph import Graph
from sweeps.runner.devices import Amount, choose_schedule, share_of_device
from sweeps.runner.pools import Pool, PoolContext, PoolSpec
from sweeps.runner.runner import Runner
from sweeps.runner.scheduler import Placement
from sweeps.store import Folder, Unit


class RayRunner(Runner):
    """Starts or joins Ray when it is first needed, and leaves it when the `with` block ends."""

    _is_connected = False

    @cached_property
    def _address(self) -> str | None:
        address = os.environ.get("RAY_ADDRESS")
        return None if address == "local" else address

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

    def _place(self, specs: Sequence[PoolSpec], context: PoolContext) -> Placement:
        from sweeps.runner.ray_cluster import ask_autoscaler, wait_for_room

        cluster = self._cluster
        nodes = self.nodes()
        pools = [self._pool_for(spec, nodes, context) for spec in specs]
        needs = [(pool.name, pool.per_worker) for pool in pools]
        if cluster.autoscaling:
            wait_for_room(needs, cluster.wait_s, self._observer.note)
        streaming = choose_schedule(cluster.schedule, self.nodes(), needs) == "streaming"
        manner = "streaming" if streaming else "in stages"
        return Placement(
            pools=pools,
            streaming=streaming,
            nodes=self.nodes,
            description=f"Running on {self.where}, {manner}.",
            ask_autoscaler=ask_autoscaler if cluster.autoscaling else None,
        )

    def _pool_for(self, spec: PoolSpec, nodes: Sequence[Amount], context: PoolContext) -> Pool:
        from sweeps.runner.actors import ActorPool
        from sweeps.runner.trials import TrialPool

        per_worker = spec.amount_on(nodes)
        if spec.service:
            is_one_node = len(nodes) == 1 and not self._cluster.autoscaling
            return ActorPool(spec, per_worker, context, is_one_node=is_one_node)
        memory_bytes = 0.0
        if spec.knows_memory:
            memory_bytes = share_of_device(per_worker, nodes) * self.hardware().memory_bytes
        return TrialPool(spec, per_worker, context, memory_bytes)

    def _provide_models(self, graph: Graph, todo: Sequence[Unit]) -> None:
        """The nodes of a cluster download Hub models themselves, but must see the models that are folders."""
        if not self._address:
            super()._provide_models(graph, todo)
            return
        models = (graph.jobs[unit.key].needs.model for unit in todo)
        folders = {model.name for model in models if model and Path(model.name).is_absolute()}
        self.check_reach(self._folder, sorted(folders))
