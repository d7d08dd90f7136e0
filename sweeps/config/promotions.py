"""A promotion record and a checkpoint, as a sweep that runs the record's gates on it."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from sweeps.config.compose import changed
from sweeps.config.overrides import last_value, single_changes, unescaped
from sweeps.config.schema import Candidate, Outline, Setup, Sweep
from sweeps.config.validation import validate
from sweeps.contexts import Contexts
from sweeps.core import InputError, Item
from sweeps.primitives.secrets import redacted, remember_setting

_RUNNING = ("out", "cluster", "engine", "model")
"""The keys that may be changed. Anything else would make it another gate."""
_CHECKPOINT = "checkpoint"


def load_gating(
    evaluation: dict[str, Any],
    outline: dict[str, Any],
    gated: Collection[str],
    items: dict[str, list[Item]],
    arguments: Sequence[str],
) -> Sweep:
    """`outline` holds the record's contexts and gates, and `gated` the suites and measures that they read."""
    changes = single_changes(arguments)
    checkpoint = unescaped(last_value(changes, _CHECKPOINT))
    if not checkpoint:
        raise InputError("name the checkpoint with checkpoint=PATH: a model, or an adapter of the record's model.")
    changes = [change for change in changes if change.key != _CHECKPOINT]
    for change in changes:
        if _was_secret(evaluation, change.path):
            secrets = change.value if isinstance(change.value, list) else [change.value]
            for secret in secrets:
                remember_setting(str(secret), change.path)
        elif change.section not in _RUNNING or change.path in ("engine", "model"):
            raise InputError(
                f"{change.path} would make it another gate. Only out, cluster.*, engine.* and model.* may change."
            )

    has_new_base = any(change.path == "model.name" for change in changes)
    settings = evaluation | _of_checkpoint(evaluation, checkpoint, has_new_base=has_new_base)
    settings["measures"] = {name: measure for name, measure in evaluation["measures"].items() if name in gated}
    settings["suites"] = {name: suite for name, suite in evaluation["suites"].items() if name in items}
    of_sweep = [change for change in changes if change.section in Outline.model_fields]
    of_setup = [change for change in changes if change not in of_sweep]
    whole = validate(Outline, changed(outline, of_sweep))
    setup = validate(Setup, changed(settings, of_setup))
    return Sweep(
        experiment="gate",
        arguments=redacted(list(arguments)),
        out=whole.out or "results/gate",
        objective=None,
        composites={},
        cluster=whole.cluster,
        candidates=[Candidate(_CHECKPOINT, {}, None, setup)],
        notes=[],
        contexts=_gated_contexts(whole, items),
        gates=whole.gates,
        items=items,
    )


def _of_checkpoint(evaluation: dict[str, Any], checkpoint: str, *, has_new_base: bool) -> dict[str, Any]:
    """The settings that put the checkpoint in place of the record's training."""
    if not evaluation["model"]["name"]:
        raise InputError("this record's checkpoints are not language models, so its gates need the sweep itself.")
    is_adapter = (Path(checkpoint).expanduser() / "adapter_config.json").exists()
    if is_adapter and evaluation.get("tuned_base") and not has_new_base:
        raise InputError(f"{checkpoint} is an adapter, and the record's base was tuned. Give it as model.name=FOLDER.")
    if has_new_base and not is_adapter:
        raise InputError(f"{checkpoint} is no adapter, so it is the model itself. Leave out model.name.")
    model = dict(evaluation["model"])
    if not is_adapter:
        model["name"] = checkpoint
    if has_new_base or not is_adapter:
        model["revision"] = None
    no_training = dict.fromkeys(("tuned_base", "trainer", "data", "start_from"))
    return no_training | {"model": model, "adapter": checkpoint if is_adapter else None}


def _gated_contexts(outline: Outline, suites: Collection[str]) -> Contexts | None:
    """The record's contexts, cut down to those that its gates read."""
    gates = outline.gates.values()
    if not (outline.contexts and any(gate.context for gate in gates)):
        return None
    used = {gate.context for gate in gates} | {gate.training_context for gate in gates}
    named = {name: levels for name, levels in outline.contexts.named.items() if name in used}
    in_contexts = tuple(name for name in outline.contexts.suites if name in suites)
    return outline.contexts.model_copy(update={"named": named, "gaps": [], "suites": in_contexts, "cues": None})


def _was_secret(settings: Any, path: str) -> bool:
    """Whether the record left out this setting's value, so that it has to be given again."""
    for key in path.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    values = settings if isinstance(settings, list) else [settings]
    return any(isinstance(value, str) and (value.startswith(("${oc.env:", "*****"))) for value in values)
