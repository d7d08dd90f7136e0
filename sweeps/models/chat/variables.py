"""The variables that a chat template reads, and which of them switches thinking on and off."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

Variables = Mapping[str, Any]

_OURS = {
    *("messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "strftime_now", "start_tokens"),
}
"""The arguments with which a template is applied. No setting may replace them."""
_ABOUT_THINKING = re.compile(r"think|thought|reason|deliberat|reflect|(?:^|_)cot(?:_|$)", re.IGNORECASE)
_NEGATED = re.compile(r"no_?think|(?:^|_)(?:no|non|disable|skip|suppress|without)_", re.IGNORECASE)
_MODES = (("chat", "thinking"), ("disabled", "enabled"), ("off", "on"), ("no_think", "think"))


@dataclass(frozen=True)
class Switch:
    """A variable that turns thinking on and off, with its two values."""

    name: str
    off: Any = False
    on: Any = True

    def set_to(self, thinking: bool) -> dict[str, Any]:
        return {self.name: self.on if thinking else self.off}


USUAL_SWITCH = Switch("enable_thinking")


def names_in(source: str) -> list[str]:
    """The names that a template's code uses, other than attributes. Its variables are among them."""
    from jinja2 import Environment

    tokens = [(kind, text) for _, kind, text in Environment().lex(source) if kind != "whitespace"]
    names = {text for (_, before), (kind, text) in pairwise(tokens) if kind == "name" and before != "."}
    return sorted(names - _OURS)


def find_switch(source: str, prompt_with: Callable[[Variables], str]) -> Switch:
    """The first variable about thinking that changes the prompt. `prompt_with` gives "" if the template fails."""
    for switch in _candidates(source):
        off, on = (prompt_with(switch.set_to(thinking)) for thinking in (False, True))
        is_only_printed = off.replace(str(switch.off), "") == on.replace(str(switch.on), "")
        prints_a_bool = on.count("True") + off.count("False") > off.count("True") + on.count("False")
        if off and on and off != on and not is_only_printed and not prints_a_bool:
            return switch
    return USUAL_SWITCH


def _candidates(source: str) -> Iterator[Switch]:
    yield USUAL_SWITCH
    for name in filter(_ABOUT_THINKING.search, names_in(source)):
        if "budget" in name:
            yield Switch(name, 0, -1)
        elif _NEGATED.search(name):
            yield Switch(name, True, False)
        else:
            yield from (Switch(name, off, on) for off, on in _MODES if re.search(f"""['"]({off}|{on})['"]""", source))
            yield Switch(name)
