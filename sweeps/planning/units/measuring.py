"""The units that measure checkpoints without generating replies."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sweeps.config import Setup
from sweeps.core import ComputedSource, Measure, Recipe, Source
from sweeps.jobs.context import Weights
from sweeps.jobs.measure import TakeMeasure
from sweeps.models.model import NO_MODEL
from sweeps.planning.units.builder import PlanBuilder
from sweeps.planning.units.data import Unread, add_data_units, add_data_warnings, add_truth_unit, load_data
from sweeps.planning.units.evaluation import require_adapter_checks
from sweeps.planning.units.given import dictionaries_of
from sweeps.planning.units.memory import offer_trial_estimate
from sweeps.planning.units.training import add_recipe_units
from sweeps.store import Slot


def measures_of(builder: PlanBuilder, setup: Setup) -> dict[str, Measure]:
    """The candidate's measures, without those that have nothing to measure."""
    kept, seeds = {}, setup.repeats.seeds if setup.trains else len(dictionaries_of(setup)) or 1
    for name, measure in setup.measures.items():
        data = load_data(builder, _source(setup, measure))
        if reason := measure.skips(data, seeds):
            builder.notes.append(f"measures.{name} is left out: {reason}.")
        else:
            kept[name] = measure
    return kept


def add_measure_units(builder: PlanBuilder, setup: Setup, seeds: Sequence[Weights], place: Slot) -> None:
    """Add the units of the measure that `place` names: one for each seed's checkpoint, or one for them all."""
    settings = setup.measures[str(place.suite)]
    source = _source(setup, settings)
    data = load_data(builder, source)
    _, base_setup, base = builder.baselines[place.candidate]
    if isinstance(source, Recipe):
        shared = {
            "data": add_recipe_units(
                builder, base_setup, source, base, Slot(place.candidate, purpose=place.suite), leak_check=False
            )
        }
    else:
        shared = {"data": add_data_units(builder, source, data, place)}
    if truth := add_truth_unit(builder, source, place):
        shared["truth"] = truth
    read = source.reads if isinstance(source, ComputedSource) else None
    # The data counts by its content, as an input, and not by the settings that read it.
    but_data = {key: value for key, value in settings.to_config(keyed_only=True).items() if key != "data"}
    against = (base_setup.serving(base.whole).model, base) if settings.compares else None

    def add(checkpoints: Sequence[Weights], seed: int | None) -> None:
        model = (checkpoints[0].whole or setup.model) if setup.concerns_model else read or NO_MODEL
        parts = {"model": builder.keyed_model(model, settings, data), **({"base": against[0]} if against else {})}
        keyed = builder.graph.keyed(measure=but_data, **parts, **seeds[0].keyed)
        job = TakeMeasure(settings, model, checkpoints, against)
        key = builder.add(replace(place, seed=seed), keyed, shared | job.inputs, job, made_by=[settings])
        if not isinstance(data, Unread):
            add_data_warnings(builder, settings, model, data)
            builder.graph.require_check(key, (keyed, shared["data"]), partial(settings.check, model, data))
            offer_trial_estimate(builder.graph, key, (keyed, shared["data"]), settings, model, data)
        require_adapter_checks(builder, key, setup, checkpoints[0])

    if settings.across_seeds:
        add(seeds, None)
    else:
        for seed, weights in enumerate(seeds):
            add([weights], seed if setup.trains or seeds[1:] else None)


def _source(setup: Setup, measure: Measure) -> Source:
    source = measure.data or setup.data
    assert source is not None  # the config's validation has seen to it
    return source
