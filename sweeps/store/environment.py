"""The versions and the commit that a run was made with."""

import platform
import subprocess
from importlib import metadata
from typing import Any

_LIBRARIES = ("steady-sweeps", "torch", "transformers", "peft", "ray", "vllm", "hydra-core", "numpy", "pyarrow")


def environment() -> dict[str, Any]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    describe = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
    try:
        commit = subprocess.run(describe, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        commit = None
    return {"git_commit": commit, "versions": versions}
