"""Where files come from: this machine, the project's starter sets, Hugging Face or the web."""

import re
import urllib.request
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from sweeps.core.errors import InputError, first_line, suggest

_PACKAGE = Path(__file__).parents[1]
BUILT_IN_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Inside the package when installed from a wheel, and beside it in a checkout."""

_HUB_FILE = re.compile(r"hf://(?P<data>datasets/)?(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<file>.+)")
_CREDENTIAL = re.compile(r"token|secret|password|credential|signature|^sig$|key$", re.IGNORECASE)
_TIMEOUT_S = 60


def refuse_credentials(location: str) -> None:
    """The config is stored with the results, so an address in it may hold no secret."""
    if "://" in location:
        url = urlsplit(location)
        if "@" in url.netloc or any(_CREDENTIAL.search(name) for name, _ in parse_qsl(url.query)):
            raise InputError(
                f"an address at {url.hostname} holds a credential, and the config is stored with the results. "
                "Use a local copy of the file, or an address whose credentials come from the environment."
            )


def is_local(location: str) -> bool:
    return "://" not in location


def read_bytes(location: str) -> bytes:
    refuse_credentials(location)
    scheme, _, rest = location.partition("://")
    if is_local(location):
        return _read_file(Path(location).expanduser())
    if scheme == "starter":
        return _read_file(BUILT_IN_CONF / "starter" / rest)
    if scheme == "hf":
        return _read_file(_download_from_hub(location))
    if scheme in ("https", "http"):
        try:
            with urllib.request.urlopen(location, timeout=_TIMEOUT_S) as response:
                return bytes(response.read())
        except Exception as error:
            raise InputError(f"cannot download {location}: {first_line(error)}") from error
    raise InputError(f"cannot read {location}: give a path, or an address that starts with hf:// or https://.")


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        beside = [file.name for file in path.parent.glob(f"*{path.suffix}") if file.is_file()]
        raise InputError(f"{path} does not exist. {suggest(path.name, beside) if beside else ''}".strip()) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error


def _download_from_hub(location: str) -> Path:
    from huggingface_hub import hf_hub_download

    match = _HUB_FILE.fullmatch(location)
    if not match:
        raise InputError(f"{location} must name one file, as in hf://datasets/OWNER/NAME[@REVISION]/FILE.")
    kind = "dataset" if match["data"] else "model"
    try:
        return Path(hf_hub_download(match["repo"], match["file"], repo_type=kind, revision=match["revision"]))
    except Exception as error:
        raise InputError(f"cannot download {location}: {first_line(error)}") from error
