"""A training run on its way: what it has written so far, and the state from which it can go on.

    unfinished/KEY-INPUTS/TIME/snapshot.json

A snapshot is no result. It is deleted when a newer one or the unit itself is there.
"""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sweeps.primitives.hashing import digest_file
from sweeps.store.attempts import Attempt, digest_outputs, inputs_digest
from sweeps.store.folder import Folder, LinkError, unique_name
from sweeps.store.records import Unit

UNFINISHED = "unfinished"
_LIST = "snapshot.json"


class Snapshots:
    def __init__(self, folder: Folder, unit: Unit, inputs: Mapping[str, Attempt]) -> None:
        self._folder = folder
        self._path = f"{UNFINISHED}/{unit.key}-{inputs_digest(unit, inputs)}"

    def save(self, outputs: Path) -> None:
        older, name, files = self._folder.names(self._path), unique_name(), digest_outputs(outputs)
        with suppress(FileNotFoundError):  # another run has saved or finished the same unit, and deleted this folder
            for file in files:
                self._folder.upload(outputs / file, f"{self._path}/{name}/{file}")
            self._folder.write(f"{self._path}/{name}/{_LIST}", json.dumps(files))
        for old in older:
            self._delete(f"{self._path}/{old}")

    def restore(self, outputs: Path) -> None:
        """Fill an empty folder from the newest snapshot that is whole, if there is one."""
        for name in reversed(self._folder.names(self._path)):
            try:
                for file, checksum in json.loads(self._folder.read(f"{self._path}/{name}/{_LIST}")).items():
                    if not (target := (outputs / file).resolve()).is_relative_to(outputs.resolve()):
                        raise ValueError(file)
                    self._folder.download(f"{self._path}/{name}/{file}", target)
                    if digest_file(target) != checksum:
                        raise ValueError(file)
                return
            except (FileNotFoundError, LinkError, ValueError, AttributeError):
                shutil.rmtree(outputs)
                outputs.mkdir()

    def discard(self) -> None:
        self._delete(self._path)

    def _delete(self, path: str) -> None:
        with suppress(OSError):  # another run may be writing there; `sweeps clean` removes what is left
            self._folder.delete(path)
