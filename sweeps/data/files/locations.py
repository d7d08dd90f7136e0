"""Where files come from: this machine, the project's starter sets, Hugging Face or the web."""

import contextlib
import hashlib
import os
import re
import urllib.request
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO
from urllib.parse import parse_qsl, urlsplit

from sweeps.data.files import size_limits
from sweeps.primitives.errors import InputError, UnreachableError
from sweeps.primitives.text import first_line, suggest

_PACKAGE = Path(__file__).parents[2]
BUILT_IN_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Our conf folder: inside the package when installed from a wheel, and beside it in a checkout."""

STARTER = "starter://"
PIN = "#sha256="
_HUB_FILE = re.compile(r"hf://(?P<data>datasets/)?(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<file>.+)")
_CREDENTIAL = re.compile(r"token|secret|password|credential|signature|^sig$|key$", re.IGNORECASE)
_TIMEOUT_S = 60
_downloads: ContextVar[dict[str, bytes | UnreachableError]] = ContextVar("downloads")


def refuse_credentials(location: str) -> None:
    """Raise InputError for an address that holds a secret, since the config is stored with the results."""
    if "://" in location:
        try:
            url = urlsplit(location)
        except ValueError:  # such as a pattern that matches addresses
            return
        if "@" in url.netloc or any(_CREDENTIAL.search(name) for name, _ in parse_qsl(url.query)):
            raise InputError(
                f"an address at {url.hostname} holds a credential, and the config is stored with the results. "
                "Use a local copy of the file, or an address whose credentials come from the environment."
            )


def is_local(location: str) -> bool:
    return "://" not in location


def starter_path(location: str) -> Path:
    return BUILT_IN_CONF / "starter" / location.removeprefix(STARTER)


def home() -> Path:
    """Where downloads and judges' audits are kept."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SWEEPS_HOME") or cache / "steady-sweeps")


def write_whole(path: Path, content: bytes) -> None:
    """Write a file atomically: readers see all of it or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def read_bytes(location: str, most_bytes: int = size_limits.MOST_LOADED_BYTES) -> bytes:
    """The content of a file or an address. With `#sha256=DIGEST`, it is verified and downloaded only once."""
    refuse_credentials(location)
    if is_local(location):
        return _read_file(Path(location).expanduser(), most_bytes)
    address, pinned, checksum = location.partition(PIN)
    if not pinned:
        return _download(address)
    if not re.fullmatch("[0-9a-f]{64}", checksum):
        raise InputError(f"{location}: a SHA-256 has 64 hexadecimal digits, in lower case.")
    kept = home() / "downloads" / checksum
    if kept.is_file():
        content = kept.read_bytes()
        if hashlib.sha256(content).hexdigest() == checksum:
            return content
    content = _download(address)
    actual = hashlib.sha256(content).hexdigest()
    if actual != checksum:
        raise InputError(f"{address} has changed: its SHA-256 is {actual}, not {checksum}. Give a path to a copy.")
    with contextlib.suppress(OSError):  # a home that cannot be written only costs another download
        write_whole(kept, content)
    return content


@contextlib.contextmanager
def downloading_once() -> Iterator[None]:
    """Within this block each address is asked once, so that all its readers get the same content, or the same error."""
    token = _downloads.set({})
    try:
        yield
    finally:
        _downloads.reset(token)


def _download(address: str) -> bytes:
    known = _downloads.get({})
    if address not in known:
        try:
            known[address] = _fetch(address)
        except UnreachableError as error:
            known[address] = error
    outcome = known[address]
    if isinstance(outcome, UnreachableError):
        raise outcome
    return outcome


def _fetch(address: str) -> bytes:
    scheme = address.partition("://")[0]
    if address.startswith(STARTER):
        return _read_file(starter_path(address))
    if scheme == "hf":
        return _read_file(download_from_hub(address))
    if scheme in ("https", "http"):
        try:
            with urllib.request.urlopen(address, timeout=_TIMEOUT_S) as response:
                size_limits.check_bytes(response.length or 0, size_limits.MOST_LOADED_BYTES, "it")
                return bytes(response.read())
        except Exception as error:
            raise _unreachable(address, error) from error
    raise InputError(f"cannot read {address}: give a path, or an address that starts with hf:// or https://.")


def _unreachable(address: str, error: Exception) -> UnreachableError:
    return UnreachableError(f"cannot download {address} ({first_line(error)}). A path to a copy would do too.")


def open_file(path: Path, most_bytes: int = size_limits.MOST_STREAMED_BYTES) -> BinaryIO:
    try:
        size_limits.check_bytes(path.stat().st_size, most_bytes, str(path))
        if path.is_char_device():
            raise InputError(f"{path} is a device, and not a file.")
        return path.open("rb")
    except FileNotFoundError:
        beside = [file.name for file in path.parent.glob(f"*{path.suffix}") if file.is_file()]
        suggestion = f" {suggest(path.name, beside)}" if beside else ""
        raise InputError(f"{path} does not exist.{suggestion}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error


def _read_file(path: Path, most_bytes: int = size_limits.MOST_LOADED_BYTES) -> bytes:
    with open_file(path, most_bytes) as file:
        return file.read()


def download_from_hub(location: str) -> Path:
    from huggingface_hub import hf_hub_download

    match = _HUB_FILE.fullmatch(location)
    if not match:
        raise InputError(f"{location} must name one file, as in hf://datasets/OWNER/NAME[@REVISION]/FILE.")
    kind = "dataset" if match["data"] else "model"
    try:
        return Path(hf_hub_download(match["repo"], match["file"], repo_type=kind, revision=match["revision"]))
    except Exception as error:
        raise _unreachable(location, error) from error
