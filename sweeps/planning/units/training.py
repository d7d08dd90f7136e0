"""The units that make data sets and checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from sweeps.config import Candidate, Setup
from sweeps.config.schema import as_list
from sweeps.core import (
    Adapter,
    ComputedSource,
    DataSet,
    Examples,
    InputError,
    Item,
    Recipe,
    Source,
    Trainer,
    derive_seed,
    digest,
)
from sweeps.jobs.context import Weights
from sweeps.jobs.grader import Grader
from sweeps.jobs.prepare import Assemble
from sweeps.jobs.train import ComputeReference, Train
from sweeps.planning.units.blocks import blocks_of, placeholder_items
from sweeps.planning.units.builder import PlanBuilder
from sweeps.planning.units.checks.leaks import without_leaked_examples, without_leaked_items
from sweeps.planning.units.data import Unread, add_data_units, add_data_warnings, fitted_trainer, load_data
from sweeps.planning.units.evaluation import add_generate_unit, add_judge_unit, suite_items
from sweeps.planning.units.given import add_dictionary_units, add_outside_units
from sweeps.planning.units.graph import key_of
from sweeps.planning.units.memory import offer_trial_estimate
from sweeps.store import Slot, Step
from sweeps.store.layout import PAUSED, REFERENCE, STREAM


def add_checkpoint_units(builder: PlanBuilder, candidate: Candidate) -> dict[Step | None, list[Weights]]:
    """Add the units that make a candidate's checkpoints. Returns every seed's, at each step that is evaluated."""
    setup, place, base = candidate.setup, Slot(candidate.name), Weights()
    if first := setup.tuned_base:
        slot = replace(place, purpose="tuning the base")
        [base] = _add_training_units(builder, _whole(candidate), first.trainer, first.data, base, slot, [0])
    if setup.dictionary:
        return {None: add_dictionary_units(builder, setup, place)}
    if setup.adapter is not None:
        steps = add_outside_units(builder, setup, as_list(setup.adapter), base, place)
        return {None: [*steps.values()][-1]} if candidate.split == "dev" else steps
    if setup.trainer is None or setup.data is None:
        return {None: [base]}
    seeds = _trained(
        builder, candidate, base, place, range(candidate.first_seed, candidate.first_seed + setup.repeats.seeds)
    )
    traits = setup.trainer.traits
    if not traits.earlier_steps or candidate.split == "dev":
        return {None: seeds}
    steps = {step: [replace(weights, earlier_step=step) for weights in seeds] for step in traits.earlier_steps}
    return steps | {traits.last_step or "last": seeds}


def _whole(candidate: Candidate) -> Setup:
    """Its settings, with whole suites: the leak check must leave the same rows when choosing and when confirming."""
    setup = candidate.setup
    whole = {name: suite.model_copy(update={"split": "all"}) for name, suite in setup.suites.items()}
    return setup.model_copy(update={"suites": whole}) if candidate.split else setup


def _trained(
    builder: PlanBuilder, candidate: Candidate, base: Weights, place: Slot, seeds: Sequence[int]
) -> list[Weights]:
    """The candidate's runs with these seeds, after those of its earlier stages."""
    setup, starts = _whole(candidate), None
    assert setup.trainer is not None
    assert setup.data is not None
    earlier, locations = candidate.earlier, as_list(setup.start_from)
    if earlier and earlier.setup.trains:
        stage = replace(place, purpose=f"the stage {earlier.name}")
        starts = _trained(builder, replace(earlier, split=candidate.split), base, stage, seeds)
        if starts[0].adapter and earlier.setup.trainer:
            layers = partial(earlier.setup.trainer.traits.adapted_layers, setup.model)
            builder.once(
                f"start {earlier.setup.trainer} {setup.trainer}", partial(_check_start, setup, starts[0].rank, layers)
            )
    elif locations:
        locations = as_list(earlier.setup.adapter) if earlier else locations
        found = [*add_outside_units(builder, setup, locations, base, replace(place, purpose="the start")).values()][-1]
        if 1 < len(found) < len(seeds):
            raise InputError(f"start_from gives {len(found)} seeds, and repeats.seeds is {len(seeds)}. Lower that.")
        starts = [found[place % len(found)] for place in range(len(seeds))]
        for adapter in dict.fromkeys(filter(None, (start.given for start in starts))):
            builder.once(f"start {adapter.folder} {setup.trainer}", partial(_check_given_start, setup, adapter))
    return _add_training_units(builder, setup, setup.trainer, setup.data, base, place, seeds, candidate.rungs, starts)


def _check_start(setup: Setup, rank: int, layers: Callable[[], Sequence[str]]) -> None:
    assert setup.trainer is not None
    if not setup.trainer.traits.continues:
        raise InputError(f"{type(setup.trainer).__name__} cannot go on from an adapter. Merge it, and start from that.")
    setup.trainer.traits.check_start(setup.model, rank, layers())


def _check_given_start(setup: Setup, adapter: Adapter) -> None:
    from sweeps.models.adapter_names import adapted_layers

    if not adapter.is_plain:
        raise InputError(f"start_from takes plain LoRA, and {adapter.folder} is more. Merge it, and start from that.")
    adapter.check_fits(setup.model)
    _check_start(setup, adapter.rank, partial(adapted_layers, adapter, setup.model))


def _add_training_units(
    builder: PlanBuilder,
    setup: Setup,
    trainer: Trainer,
    source: Source,
    base: Weights,
    place: Slot,
    seeds: Sequence[int],
    rungs: Sequence[float] = (),
    starts: Sequence[Weights] | None = None,
) -> list[Weights]:
    """`starts` holds the weights that each seed goes on from. Default: `base`."""
    data = load_data(builder, source)
    if isinstance(source, Recipe):
        data_key = add_recipe_units(builder, setup, source, base, place)
    else:
        data = drop_leaked_examples(builder, setup, data)
        data_key = add_data_units(builder, source, data, place)
    streamed = source if isinstance(source, ComputedSource) and source.streams else None
    if streamed and not trainer.traits.reads_streams:
        raise InputError(f"{type(trainer).__name__} cannot read a stream. Give it data that is stored whole.")
    data_inputs = {"data": data_key} | ({STREAM: builder.graph.units[data_key].inputs["loaded"]} if streamed else {})

    def add(slot: Slot, repeat: int, start: Weights) -> str:
        """Add one seed's run. A run in rungs has the whole run's random streams, so it ends with the same weights."""
        model, inputs = start.whole or setup.model, data_inputs | start.inputs
        fitted = fitted_trainer(builder, trainer, model, data)
        add_data_warnings(builder, fitted, model, data)
        keyed = {"model": model}
        repeatable = {"deterministic": True} if setup.deterministic else {}
        settings = builder.graph.keyed(seed=setup.seed, trainer=trainer, **repeatable, **keyed)
        stream = derive_seed(setup.seed, "train", key_of(Train.kind, settings, inputs, repeat))
        if (needed := fitted.traits.reference_settings) is not None:
            of_reference = builder.graph.keyed(reference=dict(needed), **keyed)
            reference, at = ComputeReference(fitted, model, start), Slot(slot.candidate, purpose="the reference")
            inputs = inputs | {REFERENCE: builder.add(at, of_reference, inputs, reference, made_by=[trainer])}
        job = Train(fitted, (streamed and streamed.reads) or model, start, stream, setup.deterministic)
        job = replace(job, streams=bool(streamed))
        before: dict[str, str] = {}
        for begun, rung in pairwise([0, *rungs]) if rungs else [(0, None)]:
            of_rung = builder.graph.extended(settings, rung=rung) if rung else settings
            slot, job = replace(slot, rung=rung), replace(job, rung=rung)
            key = builder.add(slot, of_rung, inputs | before, job, repeat, made_by=[trainer])
            before = {PAUSED: key}
            if not isinstance(data, Unread):
                offer_trial_estimate(builder.graph, key, (settings, data_key), fitted, model, data, (rung or 1) - begun)
        if not isinstance(data, Unread):
            builder.graph.require_check(key, (settings, data_key), partial(fitted.check, model, data))
        return key

    trained, rank = [], trainer.adapter_rank
    for seed, (repeat, start) in enumerate(zip(seeds, starts or [base] * len(seeds), strict=True)):
        key = add(place if place.purpose else replace(place, seed=seed), repeat, start)
        if not trainer.tunes_model:
            trained.append(Weights(other=key))
        else:
            trained.append(Weights(key) if rank is None else replace(start, adapter=key, rank=rank, given=None))
    return trained


def add_recipe_units(
    builder: PlanBuilder, setup: Setup, recipe: Recipe, base: Weights, place: Slot, *, leak_check: bool = True
) -> str:
    """Probe the base, judge its replies, and assemble. Candidates that probe alike share those units."""

    def guess() -> dict[str, list[Item]]:
        return {name: placeholder_items(name, size) for name, size in recipe.probe_sizes().items()}

    probes = builder.once(f"probes {digest(recipe.to_config())}", recipe.probes, guess)
    inputs, blocks = {}, {}
    for name, items in probes.items():
        blocks[name] = blocks_of(_drop_leaked_prompts(builder, setup, items, f"{name} prompt") if leak_check else items)
        for index, block in enumerate(blocks[name]):
            purpose = " ".join(filter(None, [f"{name} probe", place.purpose and f"for {place.purpose}"]))
            slot = replace(place, purpose=purpose, block=index, items=len(block.items))
            replies = inputs[f"{name} {index} replies"] = add_generate_unit(builder, setup, base, block, slot)
            if recipe.judge:
                verdicts = add_judge_unit(builder, setup, Grader(recipe.judge), block, replies, slot)
                inputs[f"{name} {index} verdicts"] = verdicts
    # Its judge and its files count through its inputs.
    settings = {name: value for name, value in recipe.to_config(keyed_only=True).items() if name != "judge"}
    job = Assemble(recipe, {name: [block.items for block in blocks[name]] for name in blocks})
    return builder.add(place, builder.graph.keyed(data=settings), inputs, job, made_by=[recipe])


def drop_leaked_examples(builder: PlanBuilder, setup: Setup, data: DataSet) -> DataSet:
    if not isinstance(data, Examples) or not setup.leak_check or not setup.suites:
        return data
    suites = digest([suite.to_config() for suite in setup.suites.values()])
    identity = f"without leaks {data.digest} {suites}"
    kept, notes = builder.once(identity, lambda: without_leaked_examples(data, _evaluated_prompts(builder, setup)))
    builder.notes += notes
    builder.warnings += notes
    return kept


def _drop_leaked_prompts(builder: PlanBuilder, setup: Setup, items: list[Item], what: str) -> list[Item]:
    if not setup.leak_check or not setup.suites:
        return items
    kept, notes = without_leaked_items(items, _evaluated_prompts(builder, setup), what)
    builder.notes += notes
    builder.warnings += notes
    return kept


def _evaluated_prompts(builder: PlanBuilder, setup: Setup) -> list[list[str]]:
    """The prompts of each suite's whole split, so that a suite's `limit` never changes what is trained on."""
    return [[item.request for item in suite_items(builder, name, suite)] for name, suite in setup.suites.items()]
