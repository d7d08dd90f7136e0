"""Pydantic's findings, as one sentence about one config key."""

from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import ValidationError

from sweeps.config.habits import our_name_for
from sweeps.config.overrides import value_text
from sweeps.config.secrets import remember_in_settings
from sweeps.core import InputError, Settings, suggest
from sweeps.data.files.locations import refuse_credentials
from sweeps.data.tables.table import place_tables
from sweeps.stats.inference.composites import KINDS

S = TypeVar("S", bound=Settings)


def validate(schema: type[S], given: dict[str, Any], other_keys: Iterable[str] = ()) -> S:
    """`other_keys` are valid at the top level too, and are offered for a mistyped one."""
    _refuse_credentials_in(given)
    try:
        settings = schema.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        remember_in_settings(given)
    else:
        place_tables(settings)
        remember_in_settings(settings)
        return settings
    key = _config_key(problem["loc"], given, absent=problem["type"] == "missing")
    context = problem.get("ctx", {})
    if problem["type"] == "unknown_setting":
        known = our_name_for(context["key"], key, context["valid"])
        if not key:
            offer = known or suggest(context["key"], [*context["valid"], *other_keys])
            raise InputError(f"{context['key']} is not a setting. {offer}")
        offer = known or suggest(context["key"], context["valid"], f"{key}.")
        raise InputError(f"{key}.{context['key']} is not a setting of {context['owner']}. {offer}")
    if problem["type"] == "missing":
        raise InputError(f"{key} is required.")
    if problem["type"].startswith("union_tag"):
        raise InputError(f"{key}.kind must be {KINDS}.")
    if problem["type"] == "value_error":
        raise InputError(f"{key + ': ' if key else ''}{str(context['error']).rstrip('.')}.")
    rule = "must hold settings of its own" if problem["type"] == "model_type" else problem["msg"]
    rule = rule.replace("Input should", "must").replace(", unable to parse string as", ", and this is not")
    shown = repr(problem["input"]) if isinstance(problem["input"], str) else value_text(problem["input"])
    raise InputError(f"{key} is {shown}: {rule[0].lower()}{rule[1:]}.")


def _config_key(location: tuple[int | str, ...], given: Any, *, absent: bool) -> str:
    """The dotted key, without the names that pydantic adds for the branches of a union."""
    parts = []
    for part in location:
        if (isinstance(given, dict) and part in given) or (isinstance(given, list) and isinstance(part, int)):
            given = given[part]  # type: ignore[index]
            parts.append(str(part))
    return ".".join([*parts, str(location[-1])] if absent else parts)


def _refuse_credentials_in(value: Any) -> None:
    if isinstance(value, str) and " " not in value:
        refuse_credentials(value)
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            _refuse_credentials_in(member)
