"""Validating plain data as settings, with one sentence about one config key for what is wrong."""

from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sweeps.config.secrets import refuse_addresses_with_credentials, remember_in_settings
from sweeps.core import InputError, Settings, suggest
from sweeps.data.tables.table_file import place_tables
from sweeps.primitives.names import value_text
from sweeps.primitives.secrets import redacted
from sweeps.stats.inference.composites import KINDS

S = TypeVar("S", bound=Settings)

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
"""What users of TRL and Axolotl would type for each of our settings."""
_DIFFERENCES = {
    "trainer.batch_size": "It counts the rows of a whole step, over all devices and micro-batches.",
    "trainer.warmup_share": "It is a fraction of all steps.",
}


def validate(schema: type[S], given: dict[str, Any], other_keys: Iterable[str] = ()) -> S:
    """`other_keys` are valid at the top level too, and are offered for a mistyped one."""
    refuse_addresses_with_credentials(given)
    try:
        settings = schema.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
    else:
        place_tables(settings)
        remember_in_settings(settings)
        return settings
    # Outside the `except`, so that no traceback shows pydantic's error, which quotes values.
    remember_in_settings(given)
    raise InputError(_explanation(problem, given, other_keys))


def _explanation(problem: ErrorDetails, given: dict[str, Any], other_keys: Iterable[str]) -> str:
    kind = problem["type"]
    key = _config_key(problem["loc"], given, absent=kind == "missing")
    context = problem.get("ctx", {})
    if kind == "unknown_setting":
        return _unknown_setting(key, context, other_keys)
    if kind == "missing":
        return f"{key} is required."
    if kind.startswith("union_tag"):
        return f"{key}.kind must be {KINDS}."
    if kind == "value_error":
        reason = str(context["error"]).rstrip(".")
        sentence = reason if reason.endswith("?") else f"{reason}."
        return f"{key}: {sentence}" if key else sentence

    rule = "must hold settings of its own" if kind == "model_type" else problem["msg"]
    rule = rule.replace("Input should", "must").replace(", unable to parse string as", ", and this is not")
    value = redacted({key: problem["input"]})[key]
    shown = repr(value) if isinstance(value, str) else value_text(value)
    return f"{key} is {shown}: {rule[0].lower()}{rule[1:]}."


def _unknown_setting(parent: str, context: dict[str, Any], other_keys: Iterable[str]) -> str:
    name = context["key"]
    valid = context["valid"]
    our_name = _offer_our_name(name, parent, valid)
    if not parent:
        return f"{name} is not a setting. {our_name or suggest(name, [*valid, *other_keys])}"
    offer = our_name or suggest(name, valid, f"{parent}.")
    return f"{parent}.{name} is not a setting of {context['owner']}. {offer}"


def _offer_our_name(theirs: str, parent: str, valid: Collection[str]) -> str | None:
    """A sentence that offers our setting for TRL's or Axolotl's. `valid` holds the settings under the key `parent`."""
    ours = next((ours for ours, names in _OUR_NAMES.items() if theirs in names), None)
    if ours is None:
        return None
    section, _, leaf = ours.rpartition(".")
    is_here = parent.rpartition(".")[2] == section
    if is_here and leaf not in valid:
        return None
    offered = f"{parent}.{leaf}" if is_here and parent else ours
    return f"Did you mean {offered}? {_DIFFERENCES.get(ours, '')}".strip()


def _config_key(location: tuple[int | str, ...], given: Any, *, absent: bool) -> str:
    """The dotted key, without the names that pydantic adds for the branches of a union."""
    parts = []
    for part in location:
        is_key = isinstance(given, dict) and part in given
        is_index = isinstance(given, list) and isinstance(part, int)
        if is_key or is_index:
            given = given[part]
            parts.append(str(part))
    if absent:
        parts.append(str(location[-1]))
    return ".".join(parts)
