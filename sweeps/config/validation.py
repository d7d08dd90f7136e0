"""Validating plain data as settings: the secrets in them, and one sentence about what is wrong."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import SecretStr, ValidationError

from sweeps.config.overrides import value_text
from sweeps.core import InputError, Settings, suggest
from sweeps.data.files.locations import refuse_credentials
from sweeps.data.tables.table_file import place_tables
from sweeps.primitives import secrets
from sweeps.stats.inference.composites import KINDS

_OUR_NAMES = {
    "trainer.lr": ("learning_rate",),
    "trainer.rank": ("r", "lora_r", "lora_rank"),
    "trainer.alpha": ("lora_alpha",),
    "trainer.dropout": ("lora_dropout",),
    "trainer.target_modules": ("lora_target_modules", "lora_target_linear"),
    "trainer.epochs": ("num_train_epochs", "num_epochs"),
    "trainer.steps": ("max_steps",),
    "trainer.batch_size": ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "trainer.max_tokens": ("max_length", "max_seq_length", "sequence_len"),
    "trainer.warmup_share": ("warmup_ratio", "warmup_steps"),
    "trainer.decay_share": ("lr_scheduler_type", "lr_scheduler"),
    "trainer.betas": ("adam_beta1", "adam_beta2"),
    "trainer.loss": ("loss_type", "rl"),
    "trainer.beta": ("rl_beta", "dpo_beta"),
    "model.name": ("model_name_or_path", "base_model"),
    "model.revision": ("model_revision", "revision_of_model"),
    "model.precision": ("bf16", "fp16", "dtype", "torch_dtype"),
    "data.groups.NAME.path": ("dataset_name", "datasets", "train_dataset"),
    "start_from": ("lora_model_dir",),
    "out": ("output_dir",),
    "callbacks": ("report_to", "wandb_project"),
}


_DIFFERENCES = {
    "trainer.batch_size": "It counts the rows of a whole step, over all devices and micro-batches.",
    "trainer.warmup_share": "It is a fraction of all steps.",
}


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


def our_name_for(theirs: str, parent: str, valid: Collection[str]) -> str | None:
    """A sentence that offers our setting for TRL's or Axolotl's. `valid` holds the settings under the key `parent`."""
    ours = next((ours for ours, names in _OUR_NAMES.items() if theirs in names), None)
    if ours is None:
        return None
    section, _, leaf = ours.rpartition(".")
    is_here = parent.rpartition(".")[2] == section
    if is_here and leaf not in valid:
        return None
    return f"Did you mean {f'{parent}.{leaf}' if is_here and parent else ours}? {_DIFFERENCES.get(ours, '')}".strip()
