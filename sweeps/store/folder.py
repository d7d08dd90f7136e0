"""A results folder on any filesystem that pyarrow knows. Paths are relative to its root."""

import contextlib
import errno
import hashlib
import io
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, TypeVar

from pyarrow import ArrowException, fs

from sweeps.core import InputError, first_line
from sweeps.data.files.locations import is_local, refuse_credentials
from sweeps.store.packs import PACKS, FileInfo, Packs
from sweeps.store.zipped import is_zipped, unzipped

T = TypeVar("T")
R = TypeVar("R")

FORMAT = 2
PARTIAL = ".partial"
BUNDLE_NOTE = "ABOUT_THIS_BUNDLE.txt"
_READERS = 16
_MARKER = "format.json"
_COPY_BYTES = 1 << 24
"""The size of one read when copying. On an object store, each read is a request."""


class LinkError(InputError):
    """A path in a results folder leads through a symbolic link."""


def unique_name() -> str:
    """A name that sorts by time and that no other process picks."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{secrets.token_hex(3)}"


def check_format(found: int, location: str) -> None:
    if found > FORMAT:
        raise InputError(f"{location} has format {found}, newer than {FORMAT}. Upgrade steady-sweeps.")


class Folder:
    def __init__(self, location: str) -> None:
        refuse_credentials(location)
        self.location = location
        self._is_zipped = is_local(location) and is_zipped(location)
        if is_local(location):
            self._files = fs.LocalFileSystem()
            self._root = str(unzipped(location) if self._is_zipped else Path(location).expanduser().resolve())
        else:
            try:
                self._files, self._root = fs.FileSystem.from_uri(location.rstrip("/"))
            except (ArrowException, OSError) as error:
                raise InputError(f"cannot open {location}: {first_line(error)}") from error
        self.packs = Packs(
            list_packs=lambda: self.loose_files_below(PACKS),
            open_file=lambda path: self._files.open_input_file(self._full(path)),
        )

    def __reduce__(self) -> tuple[type["Folder"], tuple[str]]:
        """Pickle only the location, so that each process opens the folder with its own credentials."""
        return Folder, (self.absolute,)

    @property
    def absolute(self) -> str:
        return self._root if is_local(self.location) else self.location

    def exists(self) -> bool:
        try:
            return bool(self._files.get_file_info(self._root).type != fs.FileType.NotFound)
        except OSError as error:
            raise InputError(f"cannot reach {self.location}: {first_line(error)}") from error

    def has_marker(self) -> bool:
        """Whether it says that it is a results folder. Any other folder is no error."""
        return _MARKER in self.names("")

    def holds_results(self) -> bool:
        """Whether it holds results. Raises InputError for other files, or for a format that is too new."""
        return self.format() is not None

    def format(self) -> int | None:
        """The format of its results, or None if it is empty. Raises as `holds_results` does."""
        if self.exists() and self._files.get_file_info(self._root).is_file:
            raise InputError(f"{self.location} is a file, not a results folder.")
        names = [name for name in self.names("") if not name.startswith(".") and not name.endswith(PARTIAL)]
        if not names:
            return None
        if _MARKER not in names and {"runs", "units"} <= set(names):
            raise InputError(f'{self.location}/{_MARKER} is missing. It should read {{"format": {FORMAT}}}.')
        if _MARKER not in names:
            raise InputError(f"{self.location} holds other files and is not a results folder. Name an empty one.")
        try:
            stated = int(json.loads(self.read(_MARKER))["format"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f'{self.location}/{_MARKER} is damaged. It should read {{"format": {FORMAT}}}.') from None
        check_format(stated, self.location)
        return stated

    def create(self) -> None:
        """Mark it as a results folder of the present format."""
        try:
            if self.format() != FORMAT:
                self.write(_MARKER, json.dumps({"format": FORMAT}))
        except OSError as error:
            raise InputError(f"cannot write to {self.location}: {first_line(error)}") from error

    def refuse_bundle(self) -> None:
        if BUNDLE_NOTE in self.names(""):
            raise InputError(
                f"{self.location} is a bundle, which lacks what a run would go on from. "
                f"Repeat it with: sweeps run --from {self.location} out=DIR"
            )

    def names(self, path: str) -> list[str]:
        """What lies directly in `path`, sorted."""
        if self._is_local:
            try:
                return sorted(entry.name for entry in Path(self._full(path)).iterdir())
            except (FileNotFoundError, NotADirectoryError):
                return []
        return sorted(info.base_name for info in self._list(path, recursive=False))

    def files_below(self, *paths: str) -> dict[str, FileInfo]:
        """Every file under these paths, loose or packed."""
        loose = {}
        for path in paths:  # first, since a file that is being packed is in its pack before it stops being loose
            loose.update(self.loose_files_below(path))
        prefixes = tuple(f"{path}/" for path in paths)
        return loose | {name: info for name, info in self.packs.files().items() if name.startswith(prefixes)}

    def loose_files_below(self, path: str) -> dict[str, FileInfo]:
        """The files under `path`, from one listing. A link to a file is no file, and a link to a folder an error."""
        if self._is_local:
            self._full(path)
            return dict(self._walk(path))
        start = len(self._full(""))
        files = (info for info in self._list(path, recursive=True) if info.is_file)
        return {info.path[start:].lstrip("/"): FileInfo(info.size, info.mtime_ns or 0) for info in files}

    def damaged_packs(self) -> list[str]:
        """A sentence for each pack that a listing could not open."""
        return [f"{pack} cannot be opened, so the units in it are lost." for pack in sorted(self.packs.damaged)]

    def read(self, path: str) -> bytes:
        """A file, loose or packed."""
        packed = self.packs.read(path, looks_again=False)
        if packed is not None:
            return packed
        try:
            with self._files.open_input_stream(self._full(path), compression=None) as stream:
                return bytes(stream.read())
        except FileNotFoundError:
            packed = self.packs.read(path, looks_again=True)
            if packed is None:
                raise
            return packed

    def map(self, read: Callable[[T], R], items: Sequence[T], *, are_large: bool = False) -> list[R]:
        """`read` for each item. Threads help with requests and with large files, and slow down small local reads."""
        if self._is_local and not are_large:
            return list(map(read, items))
        with ThreadPoolExecutor(_READERS) as readers:
            return list(readers.map(read, items))

    def digest(self, path: str) -> str:
        """The SHA-256 of a file."""
        hashed = hashlib.sha256()
        with self._files.open_input_stream(self._full(path), compression=None) as stream:
            while piece := stream.read(_COPY_BYTES):
                hashed.update(piece)
        return hashed.hexdigest()

    def write(self, path: str, content: str | bytes | IO[bytes]) -> None:
        """Write a file atomically: readers see all of it or none of it."""
        if isinstance(content, str):
            content = content.encode()
        source = io.BytesIO(content) if isinstance(content, bytes) else content
        parent, _, name = path.rpartition("/")
        target = f"{self._created(parent)}/{name}"  # a link of that name is replaced, and not written through
        partial = target if self._is_object_store else f"{target}.{secrets.token_hex(3)}{PARTIAL}"
        try:
            with self._files.open_output_stream(partial, compression=None) as stream:
                shutil.copyfileobj(source, stream, _COPY_BYTES)
        except OSError:
            if partial != target:
                with contextlib.suppress(OSError):
                    self._files.delete_file(partial)
            raise
        if partial != target:
            self._files.move(partial, target)

    def delete_file(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.delete_file(self._full(path))

    def delete_empty_folders(self, attempt: str) -> None:
        """Delete an attempt's folder and its unit's, if they are empty."""
        if self._is_local:
            with contextlib.suppress(OSError):
                Path(self._full(attempt)).rmdir()
                Path(self._full(attempt)).parent.rmdir()
        elif self._is_object_store:
            # pyarrow leaves an object that stands for the folder of each file that it deletes.
            unit = attempt.rpartition("/")[0]
            if not self.loose_files_below(unit):
                self.delete(unit)

    def delete(self, path: str) -> None:
        """Delete a file, or a folder with all that is in it."""
        with contextlib.suppress(FileNotFoundError):
            full = self._full(path)
            if self._files.get_file_info(full).is_file:
                self._files.delete_file(full)
            elif self._is_local:
                shutil.rmtree(full)
            else:
                self._files.delete_dir(full)

    def delete_if_empty(self) -> None:
        if self._is_local:
            with contextlib.suppress(OSError):
                Path(self._root).rmdir()

    def download(self, path: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._files.open_input_stream(self._full(path), None) as stream, target.open("wb") as file:
            shutil.copyfileobj(stream, file, _COPY_BYTES)

    def upload(self, source: Path, path: str) -> None:
        self._created(path.rpartition("/")[0])
        with source.open("rb") as file, self._files.open_output_stream(self._full(path), None) as stream:
            shutil.copyfileobj(file, stream, _COPY_BYTES)

    def local_copy(self, path: str, scratch: Path) -> Path:
        """The folder at `path` on this machine: itself if it is here, and otherwise a download under `scratch`."""
        if self._is_local:
            return Path(self._full(path))
        for name in self.loose_files_below(path):
            self.download(name, scratch / name)
        return scratch / path

    def _walk(self, path: str) -> Iterator[tuple[str, FileInfo]]:
        """The files under a local folder. pyarrow's own listing would follow links."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(f"{self._root}/{path}") as entries:
            for entry in entries:
                name = f"{path}/{entry.name}".lstrip("/")
                if entry.is_dir() and entry.is_symlink():
                    raise self._link_error(name)
                if entry.is_dir():
                    yield from self._walk(name)
                elif entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):  # it was renamed or removed in mid-listing
                        status = entry.stat()
                        yield name, FileInfo(status.st_size, status.st_mtime_ns)

    def _list(self, path: str, *, recursive: bool) -> list[fs.FileInfo]:
        try:
            selector = fs.FileSelector(self._full(path), allow_not_found=True, recursive=recursive)
            return list(self._files.get_file_info(selector))
        except OSError as error:
            raise InputError(f"cannot list {self.location}: {first_line(error)}") from error

    def _full(self, path: str) -> str:
        """The path on the filesystem. Raises LinkError if it leads through a link, or out of the folder."""
        full = f"{self._root}/{path}" if path else self._root
        if self._is_local and os.path.realpath(full) != full:
            raise self._link_error(path)
        return full

    def _link_error(self, path: str) -> LinkError:
        return LinkError(
            f"{self.location}/{path} leads through a symbolic link, and no link in a results folder is followed. "
            "Put the files themselves there. To keep results on another disk, move or link the whole folder."
        )

    def _created(self, path: str) -> str:
        if self._is_zipped:
            raise OSError(errno.EROFS, f"{self.location} can only be read, until it is unzipped")
        full = self._full(path)
        if not self._is_object_store:
            self._files.create_dir(full)
        return full

    @property
    def _is_local(self) -> bool:
        return isinstance(self._files, fs.LocalFileSystem)

    @property
    def _is_object_store(self) -> bool:
        """Whether it is on S3 or GCS, where a write is atomic and needs no folder."""
        return self._files.type_name in ("s3", "gcs")
