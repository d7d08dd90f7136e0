"""Finding the secrets in a config, before anything is stored or printed."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import SecretStr

from sweeps.core import Settings
from sweeps.primitives import secrets

_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")


def remember_from_environment(unresolved: Any) -> None:
    """Remember what `${oc.env:NAME}` stands for, where the variable or its setting is named like a secret."""
    for setting, value in _leaves(unresolved, ""):
        for variable in _VARIABLE.findall(value) if isinstance(value, str) else ():
            if secrets.may_name_a_secret(variable) or secrets.may_name_a_secret(setting):
                secrets.remember(os.environ.get(variable, ""), variable)


def remember_in_settings(settings: Settings | Mapping[str, Any]) -> None:
    """Remember every SecretStr, and the value of every setting such as `api_key`."""
    for setting, value in _leaves(settings, ""):
        variable = re.sub(r"\W", "_", setting).upper()
        if isinstance(value, SecretStr):
            secrets.remember(value.get_secret_value(), variable)
        elif isinstance(value, str) and secrets.surely_names_a_secret(setting) and " " not in value[8:]:
            secrets.remember(value, variable)


def _leaves(value: Any, setting: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Settings | Mapping):
        for name, member in dict(value).items():
            yield from _leaves(member, f"{setting}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _leaves(member, setting)
    else:
        yield setting, value
