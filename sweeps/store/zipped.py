"""Reading a results folder that is in a zip file, as `sweeps bundle` writes it."""

import zipfile
import zlib
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from sweeps.core import InputError, first_line
from sweeps.data.files.size_limits import MOST_EXPANSION, MOST_TEXT_BYTES
from sweeps.primitives.runtime import scratch_folder


def is_zipped(location: str) -> bool:
    return location.endswith(".zip") and Path(location).expanduser().is_file()


def unzipped(location: str) -> Path:
    """A copy of the folder within the file, which lasts as long as this process."""
    file = Path(location).expanduser().resolve()
    try:
        scratch = Path(_extracted(file, file.stat().st_mtime_ns).name).resolve()
    except (zipfile.BadZipFile, zlib.error, OSError, RuntimeError, EOFError) as error:
        raise InputError(f"{location} cannot be unzipped: {first_line(error)}") from None
    marker = next(iter([*scratch.glob("format.json"), *scratch.glob("*/format.json")]), None)
    if marker is None:
        raise InputError(f"{location} holds no results folder.")
    return marker.parent


@cache
def _extracted(file: Path, _modified_ns: int) -> TemporaryDirectory[str]:
    """`extractall` makes no links, and keeps every name within its folder."""
    with zipfile.ZipFile(file) as archive:
        size_bytes = sum(member.file_size for member in archive.infolist())
        if size_bytes > max(MOST_EXPANSION * file.stat().st_size, MOST_TEXT_BYTES):
            raise InputError(f"{file} would grow more than {MOST_EXPANSION}-fold, the limit. Unzip it yourself.")
        scratch = scratch_folder()
        archive.extractall(scratch.name)
    return scratch
