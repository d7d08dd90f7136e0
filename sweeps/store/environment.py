"""The versions, the device and the commit that a run or a unit was made with."""

import os
import platform
import subprocess
import sys
from functools import cache
from importlib import metadata
from typing import Any

from sweeps.primitives.secrets import child_environment

SERVED = "served as "
"""What precedes a hosted model's name among a unit's facts."""
MODEL_LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "vllm")
_LIBRARIES = ("steady-sweeps", "torch", "transformers", "peft", "ray", "vllm", "hydra-core", "numpy", "pyarrow")


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _LIBRARIES}
    describe = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
    try:
        git = subprocess.run(describe, capture_output=True, text=True, check=True, timeout=10, env=child_environment())
        commit = git.stdout.strip()
    except (OSError, subprocess.SubprocessError):
        commit = None
    return {"git_commit": commit, "versions": versions}


def made_with(*, on_device: bool) -> dict[str, str]:
    """What a unit that this process has just computed was made with. Libraries that it never loaded do not count."""
    names = ["steady-sweeps", *(name for name in MODEL_LIBRARIES if on_device and name in sys.modules)]
    facts = {name: version for name in names if (version := _version(name))}
    if on_device:
        torch = sys.modules.get("torch")
        has_gpu = torch and os.environ.get("CUDA_VISIBLE_DEVICES") != "" and torch.cuda.is_available()
        facts["device"] = torch.cuda.get_device_name() if torch and has_gpu else "CPU"
    return facts


@cache
def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
