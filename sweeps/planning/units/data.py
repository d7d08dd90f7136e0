"""The units that put data sets in the store."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sweeps.core import ComputedSource, DataSet, InputError, Measure, Model, Source, Trainer
from sweeps.jobs.prepare import Compute
from sweeps.planning.units.builder import PlanBuilder
from sweeps.store import Slot
from sweeps.store.layout import DATA


@dataclass(frozen=True)
class Unread:
    """Stands for a data set that cannot be downloaded."""

    digest: str

    def write(self, folder: Path) -> None:
        raise InputError("a plan with guesses in it cannot be run.")


def load_data(builder: PlanBuilder, source: Source) -> DataSet:
    return builder.once(("data", source), source.load, lambda: Unread(builder.identity(source)))


def fitted_trainer(builder: PlanBuilder, trainer: Trainer, model: Model, data: DataSet) -> Trainer:
    """The trainer with the settings that depend on its data."""
    fitted_to = trainer.traits.fitted_to
    if fitted_to is None:
        return trainer

    def fit() -> Trainer:
        try:
            return fitted_to(model, data)
        except InputError:  # the checks of its unit say why
            return trainer

    return builder.once(("fitted", trainer, model, data.digest), fit)


def add_data_warnings(builder: PlanBuilder, user: Trainer | Measure, model: Model, data: DataSet) -> None:
    """Record what a trainer or a measure will not use of its data."""
    data_warnings = user.traits.data_warnings if isinstance(user, Trainer) else user.data_warnings
    if data_warnings is None:
        return

    def add() -> None:
        with suppress(InputError):  # the checks of its unit say why
            builder.warnings += data_warnings(model, data)

    builder.once(("warnings", user, model, data.digest), add)


def add_data_units(builder: PlanBuilder, source: Source, data: DataSet, place: Slot) -> str:
    """Add the units that store a source's data set, and return the last one's key. `data` is what it loaded."""
    if not isinstance(source, ComputedSource):
        return builder.prepare(place, "data", data, DATA, source)
    loading = replace(place, purpose=place.purpose or "loading the data")
    inputs = {"loaded": builder.prepare(loading, "data", data, DATA, source)}
    return builder.add(place, builder.graph.keyed(data=source), inputs, Compute(source), made_by=[source])


def add_truth_unit(builder: PlanBuilder, source: Source, place: Slot) -> str | None:
    truth = builder.once(("truth", source), source.truth)
    if not truth:
        return None
    return builder.prepare(replace(place, purpose="the truth"), "truth", truth, DATA, source)
