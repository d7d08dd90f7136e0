"""Reviews the units of format 1: which were computed rightly, and what their settings are without past spellings."""

import json
import re
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from sweeps.core import Engine, Examples, InputError, Judge, Model, Reply, Settings, TokenizedRows
from sweeps.data.files.cache import digest_files
from sweeps.migrations.faults import ModelFaults
from sweeps.migrations.plug_ins import class_of
from sweeps.models.model import content_revision
from sweeps.primitives.errors import UnreachableError
from sweeps.store import Attempt, DamagedError, Listing, Unit
from sweeps.store.keys import KeyedSettings
from sweeps.store.layout import REFERENCE, REPLIES
from sweeps.user_code.plug_ins import models_in

_MARKERS = ("corrections", "cuts", "reads_filter_causes", "compares_group", "reads_quantities", "threshold_lr")
"""What was put among the settings only so that a wrong unit of an earlier release would not be found again."""
_DEFAULT_MAX_TOKENS = 1024
_LEAST_THRESHOLD_LR = 3e-3
_HASHED_BY_FIRST_RELEASE = ("*.json", "*.jinja", "*.model", "*.txt", "model*.safetensors")
_ATTENTION_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj")
_MENDED_SINCE_923743A = {"thinking", "reasoned_rows", "markup"}
_WRONG_MODEL = "an earlier release ran this model, or read these rows, wrongly"


class Review:
    def __init__(self, setups: Sequence[Settings], configs: Iterable[Any]) -> None:
        """`setups` are the present sweep's, and `configs` the earlier runs'. They say where the models are."""
        self._asked_max_tokens = _max_tokens_in(setups)
        self._asked_of_tuned_bases = _max_tokens_in(getattr(setup, "tuned_base", None) for setup in setups)
        self._names: dict[str, str] = {}
        """Each model's repo or folder, by its revision."""
        self._revisions: dict[str, str] = {}
        """0.1.0 also hashed stray files beside a model. This gives the present revision for such a one."""
        named = [(model.name, model.revision) for model in models_in(setups)]
        for name, revision in dict.fromkeys([*named, *(pair for config in configs for pair in _models_in(config))]):
            self._locate(name, revision)
        self._faults_of_rows = cache(_faults_of_rows)
        self._needed_tokens = cache(_needed_tokens)

    def settings(self, unit: Unit, earlier: KeyedSettings, data: Path | None) -> KeyedSettings:
        """A unit's settings as a plan would key them now. `data` is the folder of its examples, if it has any."""
        settings = {}
        for name, value in earlier.items():
            if name.rpartition(".")[2] not in _MARKERS:
                settings[name] = self._revisions.get(value, value) if name.endswith(".revision") else value
        asked = self._asked_of_tuned_bases if unit.name.endswith("tuning the base") else self._asked_max_tokens
        if data and self._has_default_max_tokens(settings, data, asked):
            settings.pop("trainer.max_tokens", None)
            if "reference.max_tokens" in settings:
                settings["reference.max_tokens"] = None
        return settings

    def fault(self, unit: Unit, earlier: KeyedSettings, data: Path | None, is_first_release: bool) -> str | None:
        """Why a unit's attempts cannot be carried over, if they cannot."""
        if _kept_filtered_replies(earlier):
            return "an earlier release kept replies that the server's filter had cut"
        if _ignored_stop_strings(earlier):
            return "an earlier release kept the text after a stop string that the server had ignored"
        if "trainer.betas" in earlier and "trainer.loss" in earlier and REFERENCE not in unit.inputs:
            return f"an earlier release trained SFT in place of {earlier['trainer.loss']}"
        is_jump_relu = _is_a(earlier.get("trainer._target_"), "JumpReluSae")
        if is_jump_relu and earlier["trainer.lr"] < _LEAST_THRESHOLD_LR and "trainer.threshold_lr" not in earlier:
            return "an earlier release moved this SAE's thresholds too slowly"
        try:
            faults = self._model_faults(unit, earlier, data)
        except UnreachableError:
            return "its model was not there to check when the folder was migrated"
        except InputError:  # it has no chat format, as a classifier has none
            return None
        if not is_first_release:
            faults &= _MENDED_SINCE_923743A
        return _WRONG_MODEL if faults - set(earlier.get("corrections", ())) else None

    def _model_faults(self, unit: Unit, settings: KeyedSettings, data: Path | None) -> set[str]:
        if unit.kind in ("generate", "judge"):
            return self._generation_faults(unit, settings)
        model = self._model(settings, "model.") or self._model(settings, "data.model.")
        if model is None or "merged" in settings:
            return set()
        faults = set(_faults_of(model).of_model & {"attention"})
        if data:
            faults |= self._faults_of_rows(model, data)
        targets = settings.get("trainer.target_modules") or ["all-linear"]
        if "trainer.rank" in settings and not all(target.endswith(_ATTENTION_LAYERS) for target in targets):
            faults |= _faults_of(model).of_model & {"experts"}
        return faults

    def _generation_faults(self, unit: Unit, settings: KeyedSettings) -> set[str]:
        owner = "judge." if unit.kind == "judge" else ""
        engine = cast(type[Engine] | None, class_of(settings.get(f"{owner}engine._target_")))
        model = self._model(settings, f"{owner}model.") if engine and engine.local else None
        if not (engine and model):
            return set()
        possible = {"reply", "prompt", "attention", "thinking"}
        if unit.kind == "judge" or "decoding.choices" in settings:
            possible.add("choices")
        if "adapter" in unit.inputs and engine.name == "vllm":
            possible.add("adapter_names")
        return possible & _faults_of(model).of_model

    def _has_default_max_tokens(self, settings: KeyedSettings, data: Path, asked: Container[int | None]) -> bool:
        """Whether `max_tokens` was only the default of its day, and cut nothing. The default is now no limit."""
        limit = settings.get("trainer.max_tokens") or settings.get("reference.max_tokens")
        if not limit or limit in asked:
            return False
        trainer = class_of(settings.get("trainer._target_"))
        if trainer and trainer.model_fields["max_tokens"].default is not None:
            return False
        with suppress(InputError):
            if model := self._model(settings, "model."):
                return bool(limit == max(self._needed_tokens(model, data), _DEFAULT_MAX_TOKENS))
        return False

    def _model(self, settings: KeyedSettings, prefix: str) -> Model | None:
        """The model in a unit's settings. Raises UnreachableError if its files are nowhere to be found."""
        revision = settings.get(f"{prefix}revision")
        if revision is None:
            return None
        revision = self._revisions.get(revision, revision)
        if revision not in self._names:
            raise UnreachableError(revision)
        fields = {name: settings[prefix + name] for name in Model.model_fields if prefix + name in settings}
        variables = f"{prefix}chat_template_kwargs."
        kwargs = {name.removeprefix(variables): value for name, value in settings.items() if name.startswith(variables)}
        return Model(**fields | {"name": self._names[revision], "revision": revision, "chat_template_kwargs": kwargs})

    def _locate(self, name: str, revision: str | None) -> None:
        folder = Path(name).expanduser().absolute()
        if name and (folder / "config.json").is_file():
            present = content_revision(folder)
            self._names[present] = str(folder)
            with_strays = digest_files(file for pattern in _HASHED_BY_FIRST_RELEASE for file in folder.glob(pattern))
            self._revisions[with_strays] = present
        elif re.fullmatch("[0-9a-f]{40}", revision or ""):
            self._names[str(revision)] = name


def flaw_of_scores(settings: KeyedSettings, replies: Sequence[Attempt], listing: Listing) -> str:
    """Why a judge pass must be scored again from its stored verdicts, or an empty string. It read these `replies`."""
    if _is_a(settings.get("suite._target_"), "CustomSuite"):
        has_group = re.compile(settings.get("suite.pattern", "")).groups > 0
        if has_group and "suite.compares_group" not in settings:
            return "an earlier release ignored the reference beside a pattern's group"
        if settings.get("suite.scoring") == "number" and "suite.reads_quantities" not in settings:
            return "an earlier release misread mixed numbers and units"
    rows = []
    for attempt in replies:
        with suppress(DamagedError):
            rows += attempt.table(listing.folder, attempt.manifest(listing.folder), REPLIES).to_pylist()
    if "suite._target_" in settings and any(map(_may_be_cut_off, rows)):
        return "an earlier release scored cut-off replies as if they were whole"
    if _is_a(settings.get("judge._target_"), "OfflineJudge") or _is_a(settings.get("judge._target_"), "HybridJudge"):
        judge = cast(type[Judge], class_of("evaluators.judges.offline.OfflineJudge"))()
        answers = (Reply(row["response"], row["finish_reason"], 0, 0).answer for row in rows)
        if not all(judge.can_read(answer) for answer in answers if answer):
            return "an earlier release gave verdicts on replies that the judge cannot read"
    return ""


def was_edited_meanwhile(attempt: Attempt, listing: Listing) -> bool:
    """Whether 923743a saw a plug-in's file change while it made the attempt."""
    with suppress(DamagedError, ValueError, AttributeError):
        return bool(json.loads(attempt.manifest_json(listing.folder)).get("edited"))
    return False


def _may_be_cut_off(row: Mapping[str, Any]) -> bool:
    """An Inspect task keeps the endings of its earlier turns among the details."""
    return row["finish_reason"] == "length" or bool(re.search('"stop_reason": ?"max_tokens"', row.get("details") or ""))


def _kept_filtered_replies(settings: KeyedSettings) -> bool:
    for name, address in settings.items():
        is_gemini = name.endswith("engine.base_url") and str(urlsplit(address).hostname).endswith(".googleapis.com")
        if is_gemini and name.replace("base_url", "reads_filter_causes") not in settings:
            return True
    return False


def _ignored_stop_strings(settings: KeyedSettings) -> bool:
    has_stops = "decoding.stop" in settings or _is_a(settings.get("suite._target_"), "LmEvalSuite")
    is_hosted = _is_a(settings.get("engine._target_"), "OpenAIEngine")
    return is_hosted and has_stops and "stop" not in settings.get("corrections", ())


def _is_a(target: str | None, built_in_class: str) -> bool:
    cls = class_of(target) if target else None
    return cls is not None and any(base.__name__ == built_in_class for base in cls.__mro__)


def _max_tokens_in(setups: Iterable[Settings | None]) -> set[int | None]:
    trainers = (getattr(setup, "trainer", None) for setup in setups)
    return {getattr(trainer, "max_tokens", None) for trainer in trainers}


def _faults_of(model: Model) -> ModelFaults:
    return _remembered_faults(model.model_copy(update={"system_prompt": None, "context_tokens": None}))


_remembered_faults = cache(ModelFaults)


def _faults_of_rows(model: Model, data: Path) -> frozenset[str]:
    return frozenset(_faults_of(model).of_rows(Examples.stream(data).rows))


def _needed_tokens(model: Model, data: Path) -> int:
    return TokenizedRows(Examples.stream(data), model, sys.maxsize).needed_tokens


def _models_in(config: Any) -> Iterator[tuple[str, str | None]]:
    if isinstance(config, dict) and {"name", "revision", "precision"} <= config.keys():
        yield config["name"], config["revision"]
    elif isinstance(config, dict | list):
        members = config.values() if isinstance(config, dict) else config
        for member in members:
            yield from _models_in(member)
