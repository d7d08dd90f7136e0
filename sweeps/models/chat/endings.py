"""How a template ends the assistant's turn, found by rendering small conversations."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from sweeps.models.chat.special_tokens import SpecialTokens
from sweeps.models.chat.template import CALLING, PROBE, QUESTION, RESULT, TOOL, ChatTemplate
from sweeps.primitives.errors import InputError
from sweeps.primitives.records import Message


@dataclass(frozen=True)
class Endings:
    reply: str
    """The token that ends a reply. It is not always the tokenizer's end token."""
    call: str
    """The token that ends a turn with tool calls."""
    trailer: str
    """What the template puts behind the last turn, and the model does not write."""

    @classmethod
    def of(cls, template: ChatTemplate, specials: SpecialTokens, declared: Collection[str], eos: str | None) -> Self:
        """`declared` holds the tokens at which the model's own config says to stop."""
        exchange = [QUESTION, Message(role="assistant", content=PROBE)]
        at_end = template.render(exchange, open_reply=False).rpartition(PROBE)[2]
        in_middle = template.render([*exchange, QUESTION], open_reply=True).rpartition(PROBE)[2]
        following = specials.found_in(in_middle)
        if closing := _closing_token(at_end, in_middle, specials, declared):
            reply, trailer = closing, at_end.partition(closing)[2]
        elif following and not in_middle[: following[0].start()].strip():  # GLM stops by opening the next turn
            reply, trailer = following[0][0], at_end
        elif eos:
            reply, trailer = eos, at_end[len(at_end.rstrip()) :]
        else:
            raise InputError(f"the model {template.model_name} has no token that ends a reply.")
        call = reply
        if template.call_style != "plain_text":
            with suppress(InputError):
                call = _call_ending(template, specials, reply, is_written=bool(closing))
        return cls(reply, call, trailer)

    def ended(self, written: str, *, has_calls: bool) -> str:
        """The rendering of a last turn, up to and with the token at which the model stops."""
        written = written.removesuffix(self.trailer)
        reply, is_ended, after = written.rpartition(self.reply)
        if is_ended and self.trailer.strip() and after.strip() and (after in self.trailer or self.trailer in after):
            written = reply + self.reply  # the template always opens another turn, and not always in the same way
        if written.rstrip().endswith((self.reply, self.call)):
            return written.rstrip()
        return written + (self.call if has_calls else self.reply)


def _closing_token(at_end: str, in_middle: str, specials: SpecialTokens, declared: Collection[str]) -> str | None:
    """Of several special tokens in a row, the one that really stops the model."""
    found = specials.found_in(at_end)
    if not found:
        return None
    always_there = [match for match in found if in_middle.startswith(at_end[: match.end()])]
    for match in always_there:
        if match[0] in declared:
            return match[0]
    if len(always_there) == len(found) and not specials.removed_from(at_end).strip():
        return found[-1][0]
    return found[0][0]


def _call_ending(template: ChatTemplate, specials: SpecialTokens, reply: str, *, is_written: bool) -> str:
    at_end = template.render([QUESTION, CALLING], [TOOL], open_reply=False).rpartition(PROBE)[2].rstrip()
    found = specials.found_in(at_end)
    if reply in at_end:
        return reply
    if is_written:
        return found[-1][0] if found and found[-1].end() == len(at_end) else reply
    answered = template.render([QUESTION, CALLING, RESULT], [TOOL], open_reply=True).rpartition(PROBE)[2]
    following = specials.found_in(answered.removeprefix(at_end))
    return following[0][0] if following else reply
