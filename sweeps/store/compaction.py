"""Putting finished attempts into packs, so that a large sweep stays within a file system's quota of files.

A pack is written whole before the files in it are deleted, and readers look in both places. So a reader, a worker or
a kill may come at any time.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from sweeps.data.examples import chunks_of
from sweeps.store.attempts import Attempt
from sweeps.store.folder import Folder
from sweeps.store.layout import MANIFESTS, MARKS, PACKED_KINDS, UNITS
from sweeps.store.packs import FileInfo, write_pack

FEWEST_PACKED = 50
"""A run that ends with fewer loose attempts leaves them as they are, since folders are easier to look into."""
MOST_IN_A_PACK = 2000
_MOST_PACK_BYTES = 1 << 28
_READ_AT_ONCE = 256


def pack_attempts(folder: Folder, fewest: int) -> None:
    """Pack the loose attempts that are finished, if there are at least `fewest`."""
    attempts = _loose_attempts(folder)
    if len(attempts) < fewest:
        return
    for batch in _batches(attempts):
        paths = [path for files in batch.values() for path in files]
        _write(folder, paths)
        folder.map(folder.delete_file, paths)
        folder.map(folder.delete_empty_folders, list(batch))


def repack_without(folder: Folder, is_removed: Callable[[str], bool]) -> None:
    """Replace each pack that holds such files by one without them."""
    for pack, paths in folder.packs.paths_by_pack().items():
        kept = [path for path in paths if not is_removed(path)]
        if len(kept) < len(paths):
            _write(folder, kept)
            folder.delete_file(pack)


def _loose_attempts(folder: Folder) -> dict[str, dict[str, FileInfo]]:
    """The files of each finished attempt that is to be packed, the earliest attempt first. Marks stay loose."""
    by_attempt: defaultdict[str, dict[str, FileInfo]] = defaultdict(dict)
    for top in (MANIFESTS, *(f"{UNITS}/{kind}" for kind in PACKED_KINDS)):
        for path, info in folder.loose_files_below(top).items():
            parts = path.split("/")
            if len(parts) > 4 and parts[-1] not in MARKS:
                by_attempt["/".join(parts[:4])][path] = info
    finished = [attempt for attempt, files in by_attempt.items() if any(map(_is_manifest, files))]
    finished.sort(key=lambda attempt: attempt.rpartition("/")[2])
    return {attempt: by_attempt[attempt] for attempt in finished}


def _is_manifest(path: str) -> bool:
    return Attempt.at(f"{UNITS}/{path.partition('/')[2]}") is not None


def _batches(attempts: Mapping[str, dict[str, FileInfo]]) -> Iterator[dict[str, list[str]]]:
    """The files of the attempts of each pack. An attempt's manifest comes last, and so is deleted last."""
    batch: dict[str, list[str]] = {}
    size_bytes = 0
    for attempt, files in attempts.items():
        batch[attempt] = sorted(files, key=_is_manifest)
        size_bytes += sum(info.size for info in files.values())
        if len(batch) == MOST_IN_A_PACK or size_bytes > _MOST_PACK_BYTES:
            yield batch
            batch = {}
            size_bytes = 0
    if batch:
        yield batch


def _write(folder: Folder, paths: Sequence[str]) -> None:
    def read(path: str) -> bytes | None:
        with suppress(FileNotFoundError):  # it is damaged, which its attempt's manifest will show
            return folder.read(path)
        return None

    def members() -> Iterator[tuple[str, bytes]]:
        for chunk in chunks_of(paths, _READ_AT_ONCE):
            for path, content in zip(chunk, folder.map(read, chunk), strict=True):
                if content is not None:
                    yield path, content

    with tempfile.TemporaryFile() as file:
        if pack := write_pack(file, members()):
            file.seek(0)
            folder.write(pack, file)
