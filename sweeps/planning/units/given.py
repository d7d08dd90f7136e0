"""The units of checkpoints that were made elsewhere."""

import glob
from dataclasses import replace
from functools import partial
from pathlib import Path

from sweeps.config import Setup
from sweeps.config.schema import as_list
from sweeps.core import Activations, Adapter, InputError, Model, short_list
from sweeps.jobs.context import Weights
from sweeps.jobs.prepare import MergeAdapter
from sweeps.models.given_checkpoints import AdapterWithTokenizer, check_base, find_runs, opened
from sweeps.models.sae.dictionaries import GivenDictionary
from sweeps.planning.units.builder import PlanBuilder
from sweeps.planning.units.data import Unread, load_data
from sweeps.store import Slot, Step
from sweeps.store.layout import CHECKPOINT


def add_given_units(
    builder: PlanBuilder, setup: Setup, locations: list[str], base: Weights, place: Slot
) -> dict[Step | None, list[Weights]]:
    """Every seed's checkpoint at each step."""
    runs, notes = builder.once(("runs", *locations), partial(find_runs, locations))
    builder.notes += notes
    steps: dict[Step | None, list[Weights]] = {}
    for step in runs[0]:
        steps[step] = []
        location_of: dict[str, str] = {}
        for run in runs:
            location = run[step]
            given = builder.once(("opened", location, setup.model), partial(opened, location, setup.model))
            content = str(given.revision) if isinstance(given, Model) else given.digest
            if content in location_of:
                raise InputError(
                    f"{location_of[content]} and {location} hold the same weights, so they are not two seeds."
                )
            location_of[content] = location
            if isinstance(given, Model):
                steps[step].append(Weights(whole=given))
            else:
                steps[step].append(_adapter(builder, setup, given, base, place))
    return steps


def dictionaries_of(setup: Setup) -> list[GivenDictionary]:
    """The SAE of each seed that `dictionary` names."""
    dictionaries = []
    for location in as_list(setup.dictionary):
        location = location.replace("{layer}", str(getattr(setup.data, "layer", "{layer}")))
        matches = [location] if Path(location).exists() else sorted(glob.glob(location))  # noqa: PTH207
        if not matches:
            raise InputError(f"there is no dictionary at {location}.")
        dictionaries += [GivenDictionary(Path(match)) for match in matches]
    return dictionaries


def add_dictionary_units(builder: PlanBuilder, setup: Setup, place: Slot) -> list[Weights]:
    assert setup.data is not None
    data = load_data(builder, setup.data)
    seeds = []
    seen: dict[str, Path] = {}
    for dictionary in dictionaries_of(setup):
        if dictionary.digest in seen:
            raise InputError(f"{seen[dictionary.digest]} and {dictionary.folder} are equal, so they are not two seeds.")
        seen[dictionary.digest] = dictionary.folder
        if not isinstance(data, Unread):
            builder.notes += dictionary.check_fits(Activations.require(data, "a dictionary"))
        seeds.append(Weights(other=builder.prepare(place, "dictionary", dictionary, CHECKPOINT)))
    return seeds


def _adapter(builder: PlanBuilder, setup: Setup, adapter: Adapter, base: Weights, place: Slot) -> Weights:
    if not (setup.any_base or setup.tuned_base):
        builder.once(("base", adapter, setup.model), partial(check_base, adapter, setup.model))
    saved = AdapterWithTokenizer(adapter)
    differences = []
    if saved.has_tokenizer:
        differences = builder.once(("differences", adapter, setup.model), partial(saved.differences, setup.model))
    if not differences:
        key = builder.prepare(place, "adapter", adapter, CHECKPOINT)
        return replace(base, adapter=key, rank=adapter.rank, given=adapter)
    builder.notes.append(
        f"{adapter.folder} has its own {short_list(differences)}, so it is merged and served with that."
    )
    given = replace(base, adapter=builder.prepare(replace(place, purpose="the adapter"), "adapter", saved, CHECKPOINT))
    settings = builder.graph.keyed(model=setup.model, merged=True)
    return Weights(builder.add(place, settings, given.inputs, MergeAdapter(setup.model, given)))
