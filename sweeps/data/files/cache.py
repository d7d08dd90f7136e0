"""Work on data that is done once on a machine, and shared by its seeds, candidates and commands.

An entry is named by all that it depends on, so it is never stale, and it can be deleted between runs.
"""

import os
import shutil
import tempfile
import time
import weakref
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from filelock import FileLock

from sweeps.data.files.locations import home, write_whole
from sweeps.primitives.hashing import digest, digest_file
from sweeps.primitives.runtime import scratch_folder

_RECORDS = "records.bin"
_OFFSETS = "offsets.npy"
_KEPT_UNUSED_S = 30 * 86_400
_QUICKLY_HASHED_BYTES = 1 << 22
_CLOCK_TICK_S = 1.0
"""The coarsest clock of a usual filesystem. A file that is younger could change again and keep its times."""


def cached_folder(kind: str, depends_on: object, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` wrote for this JSON-like value. Of several processes, one fills it and the others wait."""
    root = _root()
    folder = root / f"{kind}-{digest([depends_on, _code_digest()])[:32]}"
    with FileLock(root / f"{folder.name}.lock"):
        if not folder.is_dir():
            _delete_unused(root)
            partial = root / f"{folder.name}.partial"
            shutil.rmtree(partial, ignore_errors=True)  # what a killed process left
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        os.utime(folder)
    return folder


def cached_digest(path: Path) -> str:
    """The SHA-256 of a file. A large one is read once on a machine, and again only after it has been touched."""
    status = path.stat()
    if status.st_size <= _QUICKLY_HASHED_BYTES or time.time() - status.st_ctime < _CLOCK_TICK_S:
        return digest_file(path)
    state = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    entry = _root() / f"digest-{digest(state)[:32]}"
    if not (entry.is_file() and entry.stat().st_size):
        write_whole(entry, digest_file(path).encode())
    return entry.read_text()


def digest_files(paths: Iterable[Path]) -> str:
    """One digest for the names and contents of files, wherever their folder is."""
    return digest({path.name: cached_digest(path) for path in paths})


def _root() -> Path:
    root = home() / "cache"
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    return root if os.access(root, os.W_OK) else Path(_scratch().name)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """A temporary cache, for a home that cannot be written. That only costs time."""
    return scratch_folder()


@cache
def _code_digest() -> str:
    """A digest of the code that fills the cache."""
    package = Path(__file__).parents[2]
    sources = sorted(file for part in ("primitives", "data", "models") for file in (package / part).rglob("*.py"))
    return digest([version("transformers"), version("tokenizers"), *map(digest_file, sources)])


def _delete_unused(root: Path) -> None:
    for entry in root.iterdir():
        with suppress(OSError):
            if entry.is_dir() and time.time() - entry.stat().st_mtime > _KEPT_UNUSED_S:
                shutil.rmtree(entry)
                entry.with_name(f"{entry.name}.lock").unlink()


class RecordFile:
    """Byte strings in one file of a cached folder, read by number. Memory holds eight bytes for each."""

    def __init__(self, folder: Path) -> None:
        self._offsets = np.load(folder / _OFFSETS)
        # Read and not mapped, since every mapped page that is touched counts towards a process's memory.
        self._descriptor = os.open(folder / _RECORDS, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    @staticmethod
    def write(folder: Path, records: Iterable[bytes]) -> None:
        offsets = array("q", [0])
        with (folder / _RECORDS).open("wb") as file:
            for record in records:
                offsets.append(offsets[-1] + file.write(record))
        np.save(folder / _OFFSETS, np.asarray(offsets))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, number: int) -> bytes:
        start = int(self._offsets[number])
        end = int(self._offsets[number + 1])
        return os.pread(self._descriptor, end - start, start)
