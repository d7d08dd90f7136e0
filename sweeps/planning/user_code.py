"""Which of the user's code and files each unit depends on."""

from collections.abc import Sequence
from copy import copy

from sweeps.core import Settings, short_list
from sweeps.primitives.hashing import short_digest
from sweeps.store import History, PlugInRecord
from sweeps.user_code import KeptEdits, PlugIn, plug_ins_in


class UserCode:
    """The user's plug-ins as they are now. Each is read once, so all rounds of a search see the same state."""

    def __init__(self, history: History) -> None:
        last = history.last_record
        self._kept, self._adopts_released_units = KeptEdits(), history.is_released
        self._found: dict[int, tuple[Settings, list[PlugIn]]] = {}
        self._by_name: dict[str, PlugIn] = {}
        self.released_code = {} if history.is_released else copy(last.released_code if last else None)
        """Release 0.1.0 recorded no code. Its units count as made by the first code that a later run has seen."""

    def plug_ins(self, *components: Settings | None) -> list[PlugIn]:
        found = []
        for component in filter(None, components):
            if id(component) not in self._found:  # the component is kept too, so that its id stays its own
                plug_ins = [self._by_name.setdefault(plug_in.name, plug_in) for plug_in in plug_ins_in(component)]
                self._found[id(component)] = component, plug_ins
            found += self._found[id(component)][1]
        return found

    def digests(self, plug_ins: Sequence[PlugIn]) -> list[str]:
        return [self._kept.digest_of(plug_in) for plug_in in plug_ins]

    def digest(self, plug_ins: Sequence[PlugIn]) -> str:
        """A unit's `code`. It is empty for built-in components, as it was in release 0.1.0."""
        digests = dict(zip((plug_in.name for plug_in in plug_ins), self.digests(plug_ins), strict=True))
        if self.released_code is not None:
            digests = {name: now for name, now in digests.items() if self.released_code.setdefault(name, now) != now}
        return short_digest(list(digests.values())) if digests else ""

    def mentions(self, name: str, *components: Settings | None) -> bool:
        """Whether the user's code in these components could read the attribute of this name."""
        return any(name in plug_in.code.names or not plug_in.code.files for plug_in in self.plug_ins(*components))

    @property
    def records(self) -> dict[str, PlugInRecord]:
        return {name: PlugInRecord(self._kept.digest_of(each), each.files) for name, each in self._by_name.items()}

    @property
    def notes(self) -> list[str]:
        """Why a table may differ from a fresh folder's."""
        notes = [note for plug_in in self._by_name.values() if (note := self._kept.note_on(plug_in))]
        if unread := [name for name, plug_in in self._by_name.items() if not plug_in.code.files]:
            notes.append(f"{short_list(unread)} is in no file, so an edit goes unnoticed unless its version is raised.")
        if self._adopts_released_units and self._by_name:
            notes.append(
                f"Release 0.1.0 recorded no code, so its units are taken to be made by {short_list(self._by_name)} as "
                "it is now. If that was edited since, raise its version."
            )
        return notes
