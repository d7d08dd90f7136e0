"""Making an exported adapter or whole model usable: its base, its tokenizer, and the settings that it was run with."""

import json
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sweeps.core import Decoding, InputError, Model
from sweeps.models.adapters import CONFIG_FILE
from sweeps.models.chat.plain_call import PlainCall, copy_tokenizer, tokenizer_files
from sweeps.models.model import content_revision
from sweeps.results.checkpoints import StoredCheckpoint
from sweeps.store import Unit

TUNED_BASE = "base"
"""The folder, within an export, of a base that the sweep itself tuned."""
SETTINGS_FILE = "inference.json"


@dataclass(frozen=True)
class Usage:
    model: Model
    """The model that training began with, and the settings of its prompts."""
    decoding: Decoding
    is_adapter: bool
    on_tuned_base: bool
    names_own_base: bool = False
    """Whether the adapter's config has the path of its local base."""
    has_tokenizer: bool = False
    call: PlainCall | None = None
    config: dict[str, Any] = field(default_factory=dict)
    """The model's config.json."""
    lacking: str = ""
    """A sentence on what could not be had."""

    @property
    def is_on_hub(self) -> bool:
        return bool(self.model.name) and not Path(self.model.name).is_absolute()


def make_usable(checkpoint: StoredCheckpoint, setup: dict[str, Any], folder: Path) -> Usage | None:
    """Complete the copy of a checkpoint in `folder`. Returns None if it is no language model."""
    is_adapter = (folder / CONFIG_FILE).exists()
    is_whole = (folder / "config.json").exists() and any(folder.glob("model*.safetensors"))
    try:
        model = Model.model_validate(setup.get("model"))
        decoding = Decoding.model_validate(setup.get("decoding") or {})
    except ValidationError:
        return None
    if not (is_adapter or is_whole):
        return None
    on_tuned_base = is_adapter and checkpoint.candidate.on_tuned_base
    if on_tuned_base:
        _copy_tuned_base(checkpoint, folder)
    made_for = json.loads((folder / CONFIG_FILE).read_bytes()).get("base_model_name_or_path") if is_adapter else None
    model = _first_model(checkpoint, model, None if on_tuned_base else made_for)
    usage = Usage(model, decoding, is_adapter, on_tuned_base, names_own_base=made_for == model.name)
    try:
        if is_adapter:
            source = folder / TUNED_BASE if on_tuned_base else _files_of(model)
            copy_tokenizer(source, folder)
        else:
            source = folder
        call = PlainCall.of(model.model_copy(update={"name": str(source)}))
        usage = replace(usage, call=call, config=json.loads((source / "config.json").read_bytes()))
    except InputError as error:
        lacking = "its stop tokens" if tokenizer_files(folder) else "the base's tokenizer, template and stop tokens"
        usage = replace(usage, lacking=f"The export lacks {lacking}: {error}")
    _write_settings(usage, folder)
    return replace(usage, has_tokenizer=bool(tokenizer_files(folder)))


def _units_of(checkpoint: StoredCheckpoint) -> list[Unit]:
    """The unit that holds the checkpoint, and then those that evaluated it."""
    key = checkpoint.candidate.key_at(checkpoint.seed, checkpoint.step)
    record = checkpoint.results.record
    own = {slot.key for slot in record.slots if slot.candidate == checkpoint.candidate.name and slot.suite}
    return [unit for unit in record.units if unit.key == key or (unit.key in own and key in unit.inputs.values())]


def _copy_tuned_base(checkpoint: StoredCheckpoint, folder: Path) -> None:
    inputs = [key for unit in _units_of(checkpoint) for role, key in unit.inputs.items() if role.startswith("model")]
    name = f"the base under {checkpoint.candidate.name}"
    if not inputs or inputs[0] not in checkpoint.results.done:
        raise InputError(f"{name} is not in the results folder. Run the sweep again, which computes it anew.")
    base = replace(checkpoint.candidate, checkpoints=inputs[:1], steps=[], given=[])
    shutil.rmtree(folder / TUNED_BASE, ignore_errors=True)
    StoredCheckpoint(checkpoint.results, base, 0, None).copy_to(folder / TUNED_BASE)
    if not checkpoint.results.record.gates:  # a promotion record holds the checksum of the file as it was
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        config |= {"base_model_name_or_path": f"./{TUNED_BASE}", "revision": None}
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _first_model(checkpoint: StoredCheckpoint, configured: Model, made_for: str | None) -> Model:
    """The config's model, unless `start_from` gave a whole one. Only an adapter's own config has the name of that."""
    settings = checkpoint.results.record.settings[_units_of(checkpoint)[0].settings]
    revision = settings.get("model.revision", configured.revision)
    if revision == configured.revision:
        return configured
    return configured.model_copy(update={"name": made_for or "", "revision": revision})


def _files_of(model: Model) -> Path:
    """The folder of a base's small files. Raises InputError unless they are those that the sweep used."""
    if not Path(model.name).is_absolute():
        return model.folder(weights=False)
    folder = Path(model.name)
    if not (folder / "config.json").is_file():
        raise InputError(f"the model's folder, {folder.name}, is not where it was.")
    if content_revision(folder) != model.revision:
        raise InputError(f"the files in the model's folder, {folder.name}, have changed since the sweep.")
    return folder


def _write_settings(usage: Usage, folder: Path) -> None:
    """They go into no file that transformers reads, since `adapter=` would take such an export for another model."""
    model = usage.model
    settings = {
        "precision": model.precision,
        "system_prompt": model.system_prompt,
        "thinking": model.thinking,
        "chat_template_kwargs": usage.call.arguments if usage.call else model.chat_template_kwargs,
        "stop_token_ids": list(usage.call.stop_tokens) if usage.call else None,
        "decoding": usage.decoding.to_config(),
    }
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", "utf-8")
