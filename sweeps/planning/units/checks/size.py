"""Refusing a sweep with too many units, or with GPUs that would stand idle."""

import math
from collections.abc import Sequence
from functools import partial

from sweeps.config import Sweep
from sweeps.core import InputError, Item, Settings
from sweeps.planning.units.blocks import CLUSTERS_PER_BLOCK
from sweeps.planning.units.builder import PlanBuilder
from sweeps.planning.units.evaluation import suite_items
from sweeps.user_code.code import is_built_in

MOST_UNITS = 2_000_000
MOST_VERDICTS = 100_000_000


def check_size(builder: PlanBuilder, sweep: Sweep) -> None:
    """Raise InputError for a sweep past the limits. It only counts, so it is quick for any size."""
    units = 0.0
    verdicts = 0.0
    for candidate in sweep.candidates:
        setup = candidate.setup
        runs = setup.repeats.seeds if setup.trains else 1
        checkpoints = runs * (1 + len(setup.trainer.traits.earlier_steps) if setup.trainer else 1)
        units += runs + checkpoints * len(setup.measures)
        for name, suite in setup.suites.items():
            items = suite_items(builder, name, suite)
            clusters = builder.once(("clusters", name, suite), partial(_count_clusters, items))
            used = min(clusters, suite.limit or clusters)
            contexts = sweep.contexts if sweep.contexts and sweep.contexts.covers(name) else None
            sizes = list(map(contexts.size, contexts.names)) if contexts else [1]
            generations = checkpoints * setup.repeats.generations
            passes = setup.repeats.judge_passes * max(len(setup.all_judges), 1)
            units += generations * len(sizes) * math.ceil(used / CLUSTERS_PER_BLOCK) * (1 + passes)
            verdicts += generations * passes * sum(sizes) * len(items) * used / clusters
    for what, count, most in (("units", units, MOST_UNITS), ("rows of verdicts", verdicts, MOST_VERDICTS)):
        if count > most:
            raise InputError(
                f"this sweep has {count:,.0f} {what}, and the limit is {most:,}. Lower repeats, or a suite's limit."
            )


def _count_clusters(items: Sequence[Item]) -> int:
    return len({item.cluster_id for item in items})


def check_gpus_are_used(settings: object, name: str = "") -> None:
    """Raise InputError for a built-in component, at any depth, that asks for more GPUs than it can use."""
    if isinstance(settings, Settings) and (resources := getattr(settings, "resources", None)):
        usable = getattr(settings, "usable_gpus", 1)
        if is_built_in(type(settings)) and (resources.gpus or 0) > usable:
            hint = "Set tensor_parallel to split the model." if hasattr(settings, "tensor_parallel") else ""
            raise InputError(
                f"{name}resources.gpus is {resources.gpus:g}, and {type(settings).__name__} would use only {usable}. "
                f"Leave it unset, and other workers get the rest. {hint}".strip()
            )
    if isinstance(settings, Settings | dict):
        for key, member in dict(settings).items():
            check_gpus_are_used(member, f"{name}{key}.")
