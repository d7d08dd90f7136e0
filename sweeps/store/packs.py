"""Packs: zip files that hold the small files of many finished attempts, under the paths that they had.

    packs/FIRST_LAST_RANDOM.zip

FIRST and LAST are the names of its earliest and its latest attempt, so a reader opens only the packs that may hold a
file. Members are not compressed, so each is one ranged read, also on an object store.
"""

import secrets
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import IO, NamedTuple

from pyarrow import NativeFile

PACKS = "packs"
_MOST_OPEN = 128
_LOCAL_HEADER_BYTES = 30
"""The fixed part of the header before each member of a zip file."""


class FileInfo(NamedTuple):
    size: int
    modified_ns: int


class _Member(NamedTuple):
    pack: str
    offset: int
    size: int
    crc: int


class Packs:
    """Reads the packs of one results folder. Each pack's index is read once."""

    def __init__(
        self, list_packs: Callable[[], Mapping[str, FileInfo]], open_file: Callable[[str], NativeFile]
    ) -> None:
        self._list_packs = list_packs
        self._open = lru_cache(_MOST_OPEN)(open_file)
        self._lock = threading.Lock()
        self._indexed: dict[str, FileInfo] = {}
        self._members: dict[str, _Member] = {}
        self._paths_in: dict[str, list[str]] = {}
        self.damaged: set[str] = set()
        """The packs that were looked at, and that cannot be opened."""

    def files(self) -> dict[str, FileInfo]:
        """Every packed file."""
        with self._lock:
            self._index(lambda _: True)
            return {path: FileInfo(member.size, 0) for path, member in self._members.items()}

    def paths_by_pack(self) -> dict[str, list[str]]:
        with self._lock:
            self._index(lambda _: True)
            return dict(self._paths_in)

    def read(self, path: str, *, looks_again: bool) -> bytes | None:
        """A packed file, or None if no pack holds it whole. With `looks_again`, packs that are new count too."""
        if looks_again and (attempt := _attempt_of(path)):
            with self._lock:
                self._index(lambda pack: _may_hold(pack, attempt))
        member = self._members.get(path)
        if member is None:
            return None
        try:
            content = bytes(self._open(member.pack).read_at(member.size, member.offset))
        except FileNotFoundError:
            return None
        return content if zlib.crc32(content) == member.crc else None

    def _index(self, is_wanted: Callable[[str], bool]) -> None:
        packs = {pack: info for pack, info in self._list_packs().items() if pack.endswith(".zip")}
        if any(packs.get(pack) != info for pack, info in self._indexed.items()):
            self._open.cache_clear()
            self._indexed = {}
            self._members = {}
            self._paths_in = {}
            self.damaged = set()
        for pack in sorted(packs.keys() - self._indexed.keys()):
            if is_wanted(pack):
                self._indexed[pack] = packs[pack]
                self._add(pack)

    def _add(self, pack: str) -> None:
        try:
            entries = zipfile.ZipFile(self._open(pack)).infolist()
        except FileNotFoundError:  # `sweeps clean` has just replaced it
            return
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            self.damaged.add(pack)
            return
        entries = [entry for entry in entries if _attempt_of(entry.filename)]
        self._paths_in[pack] = [entry.filename for entry in entries]
        for entry in entries:
            offset = entry.header_offset + _LOCAL_HEADER_BYTES + len(entry.filename.encode())
            self._members[entry.filename] = _Member(pack, offset, entry.file_size, entry.CRC)


def write_pack(file: IO[bytes], members: Iterable[tuple[str, bytes]]) -> str | None:
    """Write a pack of these paths and contents, and return the path that it must get. None if there were none."""
    attempts = set()
    with zipfile.ZipFile(file, "w") as pack:
        for path, content in members:
            pack.writestr(path, content)
            attempts.add(_attempt_of(path))
    return f"{PACKS}/{min(attempts)}_{max(attempts)}_{secrets.token_hex(3)}.zip" if attempts else None


def _attempt_of(path: str) -> str:
    """The name of the attempt in `TOP/KIND/UNIT/ATTEMPT/FILE`. Empty for any other path."""
    parts = path.split("/")
    return parts[3] if len(parts) > 4 and not {"", ".."}.intersection(parts) else ""


def _may_hold(pack: str, attempt: str) -> bool:
    bounds = pack.removeprefix(f"{PACKS}/").split("_")
    return len(bounds) != 3 or bounds[0] <= attempt <= bounds[1]
