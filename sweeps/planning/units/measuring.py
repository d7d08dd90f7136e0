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
    seeds = setup.repeats.seeds if setup.trains else len(dictionaries_of(setup)) or 1
    kept = {}
    for name, measure in setup.measures.items():
        data = load_data(builder, _source(setup, measure))
        if reason := measure.skips(data, seeds):
            builder.notes.append(f"measures.{name} is left out: {reason}.")
        else:
            kept[name] = measure
    return kept


def add_measure_units(builder: PlanBuilder, setup: Setup, seeds: Sequence[Weights], place: Slot) -> None:
    """Add the units of the measure that `place` names: one for each seed's checkpoint, or one for them all."""
    measure = setup.measures[str(place.suite)]
    source = _source(setup, measure)
    data = load_data(builder, source)
    data_inputs = _add_data_of(builder, source, place)
    # The data counts by its content, as an input, and not by the settings that read it.
    without_data = {name: value for name, value in measure.to_config(keyed_only=True).items() if name != "data"}
    _, base_setup, base_weights = builder.baselines[place.candidate]
    base = (base_setup.serving(base_weights.whole).model, base_weights) if measure.compares else None
    read_model = (source.reads if isinstance(source, ComputedSource) else None) or NO_MODEL

    def add(checkpoints: Sequence[Weights], seed: int | None) -> None:
        model = (checkpoints[0].whole or setup.model) if setup.concerns_model else read_model
        settings = builder.graph.keyed(measure=without_data, model=model, **seeds[0].keyed)
        if base:
            settings |= builder.graph.keyed(base=base[0])
        job = TakeMeasure(measure, model, checkpoints, base)
        key = builder.add(replace(place, seed=seed), settings, data_inputs | job.inputs, job, made_by=[measure])
        if not isinstance(data, Unread):
            signature = (builder.identity(measure), builder.identity(model), data_inputs["data"])
            add_data_warnings(builder, measure, model, data)
            builder.graph.require_check(key, signature, partial(measure.check, model, data))
            offer_trial_estimate(builder.graph, key, signature, measure, model, data)
        require_adapter_checks(builder, key, setup, checkpoints[0])

    if measure.across_seeds:
        add(seeds, None)
        return
    has_seeds = setup.trains or len(seeds) > 1
    for seed, weights in enumerate(seeds):
        add([weights], seed if has_seeds else None)


def _add_data_of(builder: PlanBuilder, source: Source, place: Slot) -> dict[str, str]:
    """Add the units of a measure's data and of its truth, and return their keys by role."""
    if isinstance(source, Recipe):
        _, setup, weights = builder.baselines[place.candidate]
        probing = Slot(place.candidate, purpose=place.suite)
        inputs = {"data": add_recipe_units(builder, setup, source, weights, probing, leak_check=False)}
    else:
        inputs = {"data": add_data_units(builder, source, load_data(builder, source), place)}
    if truth := add_truth_unit(builder, source, place):
        inputs["truth"] = truth
    return inputs


def _source(setup: Setup, measure: Measure) -> Source:
    source = measure.data or setup.data
    assert source is not None  # the config's validation has seen to it
    return source
