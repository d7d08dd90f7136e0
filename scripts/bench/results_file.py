"""The one file that a benchmark's owner can send us. It says nothing of who they are or where their files lie."""

import getpass
import json
import re
import site
import socket
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from scripts.bench.harness import ROOT, Figures
from sweeps.primitives.secrets import redacted_message
from sweeps.store.environment import environment

_OTHER_LIBRARIES = ("triton", "trl", "liger-kernel", "flash-attn", "eai-sparsify", "sae-lens")
_PLACEHOLDERS = {
    r"\b[a-z][a-z0-9+]*://[^\s\"']+": "<address>",
    r"(?<![\w>)\]])~?/[^\s\"',:;)\]]+": "<path>",
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b": "<address>",
    r"\b(?:GPU|MIG)-[0-9a-f-]{36}": "<gpu>",
}


def write_results(path: Path, device: Figures, rows: Sequence[Figures]) -> None:
    made_with = environment()
    for name in _OTHER_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            made_with["versions"][name] = metadata.version(name)
    content = {"device": device, **made_with, "rows": anonymous(list(rows))}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")


def anonymous(value: Any) -> Any:
    """Plain data with no secret, path, address, host name or user name in its texts."""
    if isinstance(value, dict):
        return {name: anonymous(member) for name, member in value.items()}
    if isinstance(value, list):
        return [anonymous(member) for member in value]
    if not isinstance(value, str):
        return value
    text = redacted_message(value)
    for folder in _code_folders():  # so that a traceback keeps the names of its modules
        text = text.replace(f"{folder}/", "")
    for folder in (Path.home(), Path.cwd(), tempfile.gettempdir()):  # their names may hold spaces
        text = text.replace(f"{folder}/", "/folder/") if str(folder) != "/" else text
    for pattern, placeholder in _PLACEHOLDERS.items():
        text = re.sub(pattern, placeholder, text)
    short_host = socket.gethostname().partition(".")[0]
    text = re.sub(rf"\b{re.escape(short_host)}\b(?:\.[\w-]+)*", "<host>", text, flags=re.IGNORECASE)
    with suppress(KeyError, OSError):  # a container's user may have no name
        text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "<user>", text)
    return text


def _code_folders() -> list[str]:
    """The longest first, since a venv may lie in the repository."""
    folders = {str(ROOT), sys.prefix, sysconfig.get_path("stdlib"), *site.getsitepackages()}
    return sorted(folders, key=len, reverse=True)
