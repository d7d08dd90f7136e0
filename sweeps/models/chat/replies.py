"""The text of a reply, from the tokens that a model wrote."""

from collections.abc import Sequence

from sweeps.models.chat.plain_tools import with_tool_calls
from sweeps.models.chat.special_tokens import SpecialTokens
from sweeps.models.chat.template import REASONING_KEYS
from sweeps.models.tokenizer import Tokenizer
from sweeps.primitives.reasoning import THINK, Markers, joined_reply, split_reply


class ReplyDecoder:
    """Decodes a reply to text without special tokens, with any reasoning in `<think>` marks."""

    def __init__(self, tokenizer: Tokenizer, specials: SpecialTokens, markers: Markers, opens_reasoning: bool) -> None:
        self._tokenizer, self._specials = tokenizer, specials
        self._markers, self._opens_reasoning = markers, opens_reasoning
        self.keeps_text = markers is THINK and THINK.closing not in specials.texts
        """Whether the model's own marks are those that are stored."""
        self.has_parser = bool(getattr(tokenizer, "response_template", None))

    def text(self, prompt: Sequence[int], written: Sequence[int], stop_token: Sequence[int]) -> str:
        """The text of a reply's tokens. `stop_token` is empty if the reply was cut off."""
        by_markers = self._by_markers(written)
        parsed = self._parsed(prompt, [*written, *stop_token]) if self.has_parser else None
        if parsed is None or parsed == split_reply(by_markers):
            return by_markers
        return joined_reply(*parsed)

    def _by_markers(self, written: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(written, skip_special_tokens=self.keeps_text)
        if self._opens_reasoning and self._markers.closing not in text:  # or its reasoning would pass for an answer
            text = self._markers.opening + text
        if self.keeps_text:
            return text
        return joined_reply(*map(self._specials.removed_from, self._markers.split(text)))

    def _parsed(self, prompt: Sequence[int], tokens: Sequence[int]) -> tuple[str, str] | None:
        """The reasoning and the answer, by the tokenizer's own parser. None where it can make nothing of the reply."""
        try:
            message = self._tokenizer.parse_response(self._tokenizer.decode(tokens), prefix=list(prompt))
            answer = with_tool_calls(message.get("content") or "", message.get("tool_calls") or [])
        except Exception:  # such as a tool call that was cut off
            return None
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
        parts = self._specials.removed_from(reasoning).strip(), self._specials.removed_from(answer).strip()
        return parts if any(parts) else None
