"""A training run on its way: what it has written so far, and the state from which it can go on.

    unfinished/KEY-INPUTS/TIME/snapshot.json

A snapshot is no result. It is deleted when a newer one or the unit itself is there.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from sweeps.primitives.hashing import digest_file
from sweeps.store.attempts import Attempt, Reads, digest_outputs, inputs_digest
from sweeps.store.folder import Folder, LinkError, unique_name
from sweeps.store.run_record import Unit

UNFINISHED = "unfinished"
_LIST = "snapshot.json"


class Snapshots:
    def __init__(self, folder: Folder, unit: Unit, inputs: Mapping[str, Attempt]) -> None:
        self._folder = folder
        self._path = f"{UNFINISHED}/{unit.key}-{inputs_digest(unit, inputs)}"

    def save(self, outputs: Path, reads: Reads) -> None:
        """`reads` is what the user's components have read so far."""
        older = self._folder.names(self._path)
        place = f"{self._path}/{unique_name()}"
        files = digest_outputs(outputs)
        with suppress(FileNotFoundError):  # another run has saved or finished the same unit, and deleted this folder
            for file in files:
                self._folder.upload(outputs / file, f"{place}/{file}")
            self._folder.write(f"{place}/{_LIST}", json.dumps({"files": files, "reads": reads}))
        for name in older:
            self._delete(f"{self._path}/{name}")

    def restore(self, outputs: Path, are_current: Callable[[Reads], bool]) -> Reads:
        """Fill an empty folder from the newest snapshot that is whole and current, if any. Returns its `reads`."""
        for name in reversed(self._folder.names(self._path)):
            place = f"{self._path}/{name}"
            try:
                listed = json.loads(self._folder.read(f"{place}/{_LIST}"))
                reads: Reads = listed["reads"]
                if are_current(reads):
                    self._download(place, listed["files"], outputs)
                    return reads
            except (FileNotFoundError, LinkError, ValueError, AttributeError, KeyError, TypeError):
                shutil.rmtree(outputs)
                outputs.mkdir()
        return {}

    def _download(self, place: str, files: Mapping[str, str], outputs: Path) -> None:
        for file, checksum in files.items():
            target = (outputs / file).resolve()
            if not target.is_relative_to(outputs.resolve()):
                raise ValueError(file)
            self._folder.download(f"{place}/{file}", target)
            if digest_file(target) != checksum:
                raise ValueError(file)

    def discard(self) -> None:
        self._delete(self._path)

    def _delete(self, path: str) -> None:
        with suppress(OSError):  # another run may be writing there; `sweeps clean` removes what is left
            self._folder.delete(path)
