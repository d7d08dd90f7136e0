"""What the user's components and the local models really were while a unit was computed."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from sweeps.core import Model
from sweeps.models.model import ModelChangedError, unchanged
from sweeps.store import Reads
from sweeps.user_code import watching
from sweeps.user_code.code import count_package_as_own
from sweeps.user_code.inputs import PresentInputs, joined, reads_of, remember
from sweeps.user_code.kept_edits import KeptEdits
from sweeps.user_code.plug_ins import PlugIn, models_in


class Observation:
    """Collects one unit's reads. `earlier` holds the accesses of its engine's start."""

    def __init__(
        self, plug_ins: Sequence[PlugIn], models: Iterable[Model], ours: Sequence[str], earlier: watching.Watch
    ) -> None:
        self._plug_ins = plug_ins
        self.models = list({*models, *models_in([plug_in.component for plug_in in plug_ins])})
        self._ours = ours
        self._watches = [earlier]
        self.resumed: Reads = {}
        """What an interrupted try had read, whose snapshot this one goes on from."""
        for plug_in in plug_ins:
            count_package_as_own(type(plug_in.component).__module__)

    def follow(self, watch: watching.Watch) -> None:
        self._watches.append(watch)

    def reads(self) -> Reads:
        """What each plug-in has read so far."""
        reads: Reads = {}
        with watching.unwatched():
            for plug_in in self._plug_ins:
                accesses = self._accesses_of(plug_in)
                entries = reads_of(plug_in, accesses, self._ours, self.models)
                reads[plug_in.role] = joined(entries, self.resumed.get(plug_in.role, {}))
                remember(plug_in, accesses, self._ours)
        return {role: entries for role, entries in reads.items() if entries}

    def are_current(self, reads: Mapping[str, Mapping[str, str]]) -> bool:
        if not self._plug_ins:
            return True
        present = PresentInputs(KeptEdits())
        return not any(present.changed(plug_in, reads.get(plug_in.role, {})) for plug_in in self._plug_ins)

    def _accesses_of(self, plug_in: PlugIn) -> watching.Accesses:
        """What it accessed itself, and what cannot be told to be another's."""
        all_classes = {type(plug_in.component) for plug_in in self._plug_ins}
        accesses = watching.Accesses()
        for watch in self._watches:
            for classes, accessed in list(watch.items()):
                if type(plug_in.component) in classes or all_classes.isdisjoint(classes):
                    accesses.update(accessed)
        return accesses


@contextmanager
def watched(models: Iterable[Model]) -> Iterator[watching.Watch]:
    """Collect what is accessed, and raise ModelChangedError if a model was not as planned all the while."""
    try:
        with unchanged(models), watching.watch() as watch:
            yield watch
    except ModelChangedError:
        if weights := sys.modules.get("sweeps.core.weights"):  # it may have kept the wrong weights for the next unit
            weights.unload_networks()
        raise
