"""What past releases got wrong for some models and rows. A unit that met one of these faults is not carried over.

923743a mended the first eight, and put their names under `corrections` in the settings of the units that met them.

| name | what was wrong |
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
"""

import json
from collections.abc import Iterable
from functools import cached_property

from sweeps.core import ChatFormat, Example, InputError, Message, Model, TokenSequence
from sweeps.models.chat.format import text_config
from sweeps.models.chat.template import PROBE, QUESTION, REASONING_KEYS, USUAL_SWITCH
from sweeps.primitives.reasoning import KNOWN_MARKERS, THINK

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class ModelFaults(ChatFormat):
    """Sets a model's chat format against the way in which past releases rendered it."""

    @cached_property
    def of_model(self) -> frozenset[str]:
        """The faults that some unit of this model can have."""
        if self._model.plain_text:  # 0.1.0 had no such setting, and no template is used
            return frozenset()
        return frozenset(self._of_template() | self._of_switch() | _of_architecture(self._model))

    def of_rows(self, rows: Iterable[Example]) -> set[str]:
        """The faults of a loss over these rows."""
        found = set(self.of_model & {"prompt", "thinking"})
        for row in rows:
            if self._has_markup(row) or (row.rejected and self._has_markup(_rejected_side(row))):
                found.add("markup")
            if any(map(_has_reasoning, (*row.conversation, *row.rejected))):
                found |= self.of_model & {"reasoned_rows"}
            is_doubtful = "completion" in self.of_model or ("reasoning" in self.of_model and _closes(row.response))
            if is_doubtful and "completion" not in found and not self._is_as_released(row):
                found |= self.of_model & {"completion", "reasoning"}
        return found

    def _of_template(self) -> set[str]:
        found = set()
        if not self._is_as_released(Example([QUESTION], "No.", "")):
            found.add("completion")
        if self._turns.knows_reasoning:
            found.add("reasoning")
        parser = json.dumps(self._tokenizer.response_template) if self._replies.has_parser else ""
        parses_other_marks = any(f'"{key}"' in parser for key in REASONING_KEYS) and THINK.closing not in parser
        other_stops = self.stop_tokens - {self._released_end_token, *self._declared_ends}
        if not self._replies.keeps_text or parses_other_marks or other_stops:
            found.add("reply")
        if self._turns.lead_in:
            found.add("choices")
        if self._template.loses_text:
            found.add("prompt")
        return found

    def _of_switch(self) -> set[str]:
        template = self._template
        if template.switch == USUAL_SWITCH:
            return set()
        then = USUAL_SWITCH.set_to(self._model.thinking)
        now = then | template.switch.set_to(self._model.thinking)
        return {"reasoned_rows" if template.prompt_with(then) == template.prompt_with(now) else "thinking"}

    def _has_markup(self, example: Example) -> bool:
        """Whether a row has chat markup that is now followed or refused, and was trained as text."""
        if not example.messages or example.markup_is_text:
            return False
        try:
            bare = self._rendered.without_end_tokens(example)
        except InputError:
            return True
        return self._rendered.is_rendered(example) or bare.conversation != example.conversation

    def _is_as_released(self, example: Example) -> bool:
        """Whether 0.1.0 trained the same tokens. It put the bare response and an end token after the prompt."""
        if not example.messages:
            return False
        completion = [*self._specials.encode_literally(example.response), self._released_end_token]
        try:
            return self.sequences(example)[0] == [TokenSequence.of(self.prompt(example.messages), completion)]
        except InputError:
            return False

    @cached_property
    def _released_end_token(self) -> int:
        answered = self._template.render([QUESTION, Message(role="assistant", content=PROBE)], open_reply=False)
        closing = self._specials.found_in(answered.rpartition(PROBE)[2])
        return int(self._specials.encode(closing[0][0])[0] if closing else self._tokenizer.eos_token_id or 0)


def _of_architecture(model: Model) -> set[str]:
    found = set()
    config = text_config(model)
    if getattr(config, "attn_logit_softcapping", None):
        found.add("attention")
    if any(getattr(config, name, None) for name in _EXPERT_COUNTS):
        found.add("experts")
    if "vision_config" in json.loads((model.folder(weights=False) / "config.json").read_bytes()):
        found.add("adapter_names")
    return found


def _rejected_side(row: Example) -> Example:
    return row if row.markup_is_text else Example.of(row.rejected, row.group)


def _has_reasoning(turn: Message) -> bool:
    return "reasoning" in turn or _closes(turn["content"])


def _closes(text: str) -> bool:
    return any(markers.closing in text for markers in KNOWN_MARKERS)
