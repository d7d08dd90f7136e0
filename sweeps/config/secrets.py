"""Finding the secrets in a config, before anything is stored or printed."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import SecretStr

from sweeps.core import Settings
from sweeps.data.files.locations import refuse_credentials
from sweeps.primitives import secrets

_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")
_OF_USERS_DATA = {"contexts", "gates", "composites", "columns", "where"}
"""The keys below which a name such as `password` is a factor's or a column's."""
_OF_NAMED_PARTS = {"suites", "judges", "measures", "groups", "candidates"}
"""The keys directly below which a name is one that the user chose."""


def remember_from_environment(unresolved: Any) -> None:
    """Remember what each `${oc.env:NAME}` stands for, where the variable or its setting is named like a secret."""
    for setting, text in _texts(unresolved, ""):
        for variable in _VARIABLE.findall(str(text)):
            value = os.environ.get(variable, "")
            if secrets.is_secret_variable(variable, value) or secrets.is_secret_variable(setting, value):
                secrets.remember(value, variable, setting)


def variables_in(unresolved: Any) -> Iterator[str]:
    """The NAME of each `${oc.env:NAME}`."""
    for _, text in _texts(unresolved, ""):
        yield from _VARIABLE.findall(str(text))


def remember_in_settings(settings: Settings | Mapping[str, Any]) -> None:
    """Remember every SecretStr, and the value of every setting such as `api_key`."""
    for setting, text in _texts(settings, ""):
        if isinstance(text, SecretStr):
            secrets.remember_setting(text.get_secret_value(), setting)
        elif not _VARIABLE.search(text) and _is_secret(setting, text):
            secrets.remember_setting(text, setting)


def refuse_addresses_with_credentials(settings: Mapping[str, Any]) -> None:
    for _, text in _texts(settings, ""):
        if isinstance(text, str) and " " not in text:
            refuse_credentials(text)


def _is_secret(setting: str, text: str) -> bool:
    """By its own name, or by that of the mapping that holds it, as in `api_keys.team`."""
    grandparent, parent, name = ["", "", *setting.split(".")][-3:]
    if _OF_USERS_DATA.intersection(setting.split(".")) or text.startswith("${"):
        return False
    if secrets.is_secret_setting(name, text):
        return True
    return grandparent not in _OF_NAMED_PARTS and secrets.is_secret_setting(parent, text)


def _texts(value: Any, setting: str) -> Iterator[tuple[str, str | SecretStr]]:
    """Each text below a value, with its dotted key. A whole number may be a PIN, so it counts."""
    if isinstance(value, str | SecretStr):
        yield setting, value
    elif type(value) is int and setting.endswith("password"):
        yield setting, str(value)
    elif isinstance(value, Settings | Mapping):
        for name, member in dict(value).items():
            yield from _texts(member, f"{setting}.{name}".lstrip("."))
    elif isinstance(value, list | tuple | set | frozenset):
        for member in value:
            yield from _texts(member, setting)
