"""What a migration has carried over from a folder's earlier format. No file of that format is changed or moved.

carried_over.json
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter

from sweeps.store.attempts import Attempt
from sweeps.store.folder import Folder, LinkError
from sweeps.store.run_record import RunRecord, checked, with_checksum
from sweeps.store.searches import Point

FILE = "carried_over.json"


@dataclass(frozen=True)
class CarriedOver:
    attempts: list[Attempt] = field(default_factory=list)
    """The earlier attempts that were computed rightly, under the keys that their units have now."""
    records: dict[str, RunRecord] = field(default_factory=dict)
    """The plans of the last earlier runs in those keys, by each run's path."""
    streams: dict[str, int] = field(default_factory=dict)
    """The seed that each of their random streams had, by its name."""
    points: list[Point] = field(default_factory=list)
    """What searches had suggested, in order."""
    left_behind: dict[str, str] = field(default_factory=dict)
    """Why a unit's earlier attempts were wrong, by its present key."""

    def use_in(self, folder: Folder) -> None:
        """Have this process read the folder as if these had been saved."""
        _IN_USE[folder] = self

    def save(self, folder: Folder) -> None:
        folder.write(FILE, with_checksum(_CARRIED_OVER.dump_json(self)))


_CARRIED_OVER = TypeAdapter(CarriedOver)
_IN_USE: WeakKeyDictionary[Folder, CarriedOver] = WeakKeyDictionary()


def read_carried_over(folder: Folder) -> CarriedOver | None:
    """None if the folder has no such file, or a damaged one."""
    try:
        return _CARRIED_OVER.validate_json(checked(folder.read(FILE)))
    except (FileNotFoundError, LinkError, ValueError):
        return None


def carried_over(folder: Folder) -> CarriedOver:
    if folder not in _IN_USE:
        _IN_USE[folder] = read_carried_over(folder) or CarriedOver()
    return _IN_USE[folder]
