"""New keys for just those units that an earlier release computed wrongly, so that all its other units stay valid.

| name | what was wrong for the model |
| completion | A response was trained with other tokens than its template writes. |
| reasoning | Reasoning inside a response was trained as part of the answer. |
| reply | A reply was not stopped, or not split, by the family's own tokens. |
| choices | A choice was read where the model begins its reasoning or a channel. |
| prompt | The template left text out of the prompt. |
| attention | Soft-capping was ignored. |
| experts | LoRA adapted fused experts, which no engine loads. |
| adapter_names | vLLM could pass over an adapter of a multimodal checkpoint, and serve the base. |
| thinking | `model.thinking` did not reach a switch with another name than `enable_thinking`. |
| reasoned_rows | Such a switch was left off for rows with reasoning. |
| markup | A row that was rendered already got the template, or the end token, again. |
| stop | Where a server ignored a stop string, the text after it was kept. |
"""

import json
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sweeps.core import ChatFormat, DataSet, Engine, Example, Examples, Feature, InputError, Model, Trainer
from sweeps.data.files.cache import cached_folder
from sweeps.models.chat.format import text_config
from sweeps.planning.units.builder import PlanBuilder
from sweeps.primitives.hashing import digest, digest_file
from sweeps.primitives.reasoning import KNOWN_MARKERS

_EARLIER_MAX_TOKENS = 1024
_ATTENTION_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def generation_corrections(
    builder: PlanBuilder, engine: Engine, model: Model, has_choices: bool, has_adapter: bool = False
) -> dict[str, list[str]]:
    """What to add to the key of a unit that asks an engine."""
    if not engine.local:
        return {}
    relevant = {"reply", "prompt", "attention", "thinking"}
    if has_choices:
        relevant.add("choices")
    if has_adapter and engine.name == "vllm":
        relevant.add("adapter_names")
    return _keyed(builder, model, relevant)


def hosted_corrections(engine: Engine, features: Collection[Feature]) -> dict[str, list[str]]:
    """What to add to the key of a unit that needs these features of a server."""
    return {"corrections": ["stop"]} if engine.name == "openai" and "stop strings" in features else {}


def loss_corrections(
    builder: PlanBuilder, model: Model, data: DataSet, trainer: Trainer | None = None
) -> dict[str, list[str]]:
    """What to add to the key of a unit that runs a model over a data set."""
    if not model.name:
        return {}
    relevant = {"attention"}
    of_rows: frozenset[str] = frozenset()
    if isinstance(data, Examples):
        relevant |= {"prompt", "thinking"}
        errors = _errors_of(builder, model)
        of_rows = builder.once(f"row errors {data.digest} {_identity(model)}", partial(_errors_in, data, model))
        relevant |= of_rows
        if errors & {"completion", "reasoning"}:
            identity = f"as released {data.digest} {_identity(model)}"
            if not builder.once(identity, partial(_was_trained_rightly, data, model, errors)):
                relevant |= {"completion", "reasoning"}
    targets = getattr(trainer, "target_modules", None) or ["all-linear"]
    if trainer and trainer.adapter_rank and not all(target.endswith(_ATTENTION_LAYERS) for target in targets):
        relevant.add("experts")
    names = sorted((relevant & _errors_of(builder, model)) | (of_rows & {"markup"}))
    return {"corrections": names} if names else {}


def cut_corrections(trainer: Trainer, data: DataSet) -> dict[str, list[str]]:
    """What tells a run that is asked to cut a recipe's rows at 1,024 tokens from one that trains them whole.

    The second has the key that both had while that length was the default, since its rows are not known yet.
    """
    is_outline = isinstance(data, Examples) and data.is_outline
    return {"cuts": ["rows"]} if is_outline and trainer.max_example_tokens == _EARLIER_MAX_TOKENS else {}


def was_cut_unasked(trainer: Trainer, notes: Sequence[str]) -> bool:
    """Whether a stored run with these notes cut rows that the trainer would now train whole."""
    cause = f"trainer.max_tokens={_EARLIER_MAX_TOKENS}."
    return trainer.max_example_tokens is None and any(cause in note for note in notes)


def _keyed(builder: PlanBuilder, model: Model, relevant: set[str]) -> dict[str, list[str]]:
    names = sorted(relevant & _errors_of(builder, model))
    return {"corrections": names} if names else {}


def _was_trained_rightly(examples: Examples, model: Model, errors: frozenset[str]) -> bool:
    def is_doubtful(row: Example) -> bool:
        return "completion" in errors or any(markers.closing in row.response for markers in KNOWN_MARKERS)

    def decide() -> bool:
        return all(ChatFormat.of(model)._is_as_released(row) for row in examples.rows if is_doubtful(row))

    return bool(_remembered([_identity(model), examples.digest], decide))


def _errors_in(examples: Examples, model: Model) -> frozenset[str]:
    """`markup` and `reasoned_rows`, if the examples have such rows."""

    def decide() -> list[str]:
        chat, found = ChatFormat.of(model), set()
        for row in examples.rows:
            sides = [row, Example.of(row.rejected, row.group)] if row.rejected and not row.markup_is_text else [row]
            if any(map(chat._has_markup, sides)):
                found.add("markup")
            for turn in (*row.conversation, *row.rejected):
                if "reasoning" in turn or any(markers.closing in turn["content"] for markers in KNOWN_MARKERS):
                    found.add("reasoned_rows")
        return sorted(found)

    try:
        return frozenset(_remembered(["rows", _identity(model), examples.digest], decide))
    except InputError:  # the checks of a unit that needs this model say why
        return frozenset()


def _identity(model: Model) -> str:
    """All of a model that decides how it is rendered, but for its system prompt."""
    return digest([model.revision or model.name, model.thinking, model.plain_text, model.chat_template_kwargs])


def _errors_of(builder: PlanBuilder, model: Model) -> frozenset[str]:
    if model.plain_text:  # that release had no such setting
        return frozenset()
    return builder.once(f"corrections {_identity(model)}", partial(_find_errors, model))


def _find_errors(model: Model) -> frozenset[str]:
    def decide() -> list[str]:
        errors, config = ChatFormat.of(model)._release_errors(), text_config(model)
        if getattr(config, "attn_logit_softcapping", None):
            errors.add("attention")
        if any(getattr(config, name, None) for name in _EXPERT_COUNTS):
            errors.add("experts")
        if "vision_config" in json.loads((model.folder(weights=False) / "config.json").read_bytes()):
            errors.add("adapter_names")
        return sorted(errors)

    try:
        return frozenset(_remembered([_identity(model)], decide))
    except InputError:  # the checks of a unit that needs this model say why
        return frozenset()


def _remembered(question: object, decide: Callable[[], object]) -> Any:
    """Kept in the cache, so that planning a finished sweep loads no tokenizer."""

    def fill(folder: Path) -> None:
        (folder / "answer.json").write_text(json.dumps(decide()))

    folder = cached_folder("corrections", [question, digest_file(Path(__file__))], fill)
    return json.loads((folder / "answer.json").read_bytes())
