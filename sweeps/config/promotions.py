"""A promotion record and a checkpoint, as a sweep that runs the record's gates on it."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from sweeps.config.compose import changed
from sweeps.config.overrides import single_changes
from sweeps.config.schema import Candidate, Outline, Setup, Sweep
from sweeps.config.validation import validate
from sweeps.core import InputError, Item
from sweeps.primitives.secrets import redacted, remember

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
    checkpoint = next((str(change.value) for change in reversed(changes) if change.key == _CHECKPOINT), None)
    changes = [change for change in changes if change.key != _CHECKPOINT]
    if not checkpoint:
        raise InputError("name the checkpoint with checkpoint=PATH: a model, or an adapter of the record's model.")
    for change in changes:
        if _is_secret(evaluation, change.path):
            continue
        if change.section not in _RUNNING or change.path in ("engine", "model"):
            raise InputError(
                f"{change.path} would make it another gate. Only out, cluster.*, engine.* and model.* may change."
            )
    if not evaluation["model"]["name"]:
        raise InputError("this record's checkpoints are not language models, so its gates need the sweep itself.")

    is_adapter = (Path(checkpoint).expanduser() / "adapter_config.json").exists()
    new_base = any(change.path == "model.name" for change in changes)
    if is_adapter and evaluation.get("tuned_base") and not new_base:
        raise InputError(f"{checkpoint} is an adapter, and the record's base was tuned. Give it as model.name=FOLDER.")
    if new_base and not is_adapter:
        raise InputError(f"{checkpoint} is no adapter, so it is the model itself. Leave out model.name.")
    model = evaluation["model"] | ({} if is_adapter else {"name": checkpoint})
    settings = evaluation | {
        "model": model | ({"revision": None} if new_base or not is_adapter else {}),
        "adapter": checkpoint if is_adapter else None,
        "measures": {name: measure for name, measure in evaluation["measures"].items() if name in gated},
        "suites": {name: suite for name, suite in evaluation["suites"].items() if name in items},
        **dict.fromkeys(("tuned_base", "trainer", "data", "start_from")),
    }
    of_sweep = [change for change in changes if change.section in Outline.model_fields]
    whole = validate(Outline, changed(outline, of_sweep))
    setup = validate(Setup, changed(settings, [change for change in changes if change not in of_sweep]))
    contexts = whole.contexts if any(gate.context for gate in whole.gates.values()) else None
    if contexts:
        used = {name for gate in whole.gates.values() for name in (gate.context, gate.training_context)}
        named = {name: fixed for name, fixed in contexts.named.items() if name in used}
        suites = tuple(name for name in contexts.suites if name in items)
        contexts = contexts.model_copy(update={"named": named, "gaps": [], "suites": suites, "cues": None})
    for change in changes:
        if _is_secret(evaluation, change.path):
            remember(str(change.value), re.sub(r"\W", "_", change.path).upper())
    return Sweep(
        experiment="gate",
        arguments=redacted(list(arguments)),
        out=whole.out or "results/gate",
        objective=None,
        composites={},
        cluster=whole.cluster,
        candidates=[Candidate(_CHECKPOINT, {}, None, setup)],
        notes=[],
        contexts=contexts,
        gates=whole.gates,
        items=items,
    )


def _is_secret(settings: Any, path: str) -> bool:
    """Whether the record left out this setting's value, so that it has to be given again."""
    for key in path.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return isinstance(settings, str) and settings.startswith(("${oc.env:", "*****"))
