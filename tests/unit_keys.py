"""The keys and random streams of the experiments in `fixtures/release-0.1.0.zip`, as a fresh folder has them.

Run in that project, it prints `fixtures/unit_keys.json`.
"""

import json
from pathlib import Path

from sweeps import flow
from sweeps.observer import Observer


def plan_of(experiment):
    return flow.plan([f"experiment={experiment}", f"out=unused/{experiment}"], Observer()).plan


def keys_of(plan):
    """Each unit's key and seed by its place in the table, and the keys under which the judges' audits are kept."""
    keys = {f"audit of {judge.name}": judge.key for judge in plan.record.judges}
    for slot in plan.record.slots:
        unit = plan.graph.units[slot.key]
        job = plan.graph.jobs[slot.key]
        keys[f"{unit.kind} {unit.name} {unit.key}"] = getattr(job, "seed", getattr(job, "stream", None))
    return keys


if __name__ == "__main__":
    experiments = sorted(file.stem for file in Path("conf/experiment").glob("*.yaml"))
    print(json.dumps({name: keys_of(plan_of(name)) for name in experiments}, indent=1))
