"""The marks that chat templates write around turns, for telling text that was rendered already."""

import re

_END = (
    r"<\|(?:im_end|eo[mst](?:_id)?|end|end_?of_?(?:text|turn)(?:_token)?|return|(?:role|assistant)_end)\|>"
    r"|<\uff5cend\u2581of\u2581sentence\uff5c>|</s>|<(?:seed:)?eos>|<end_of_(?:turn|sentence)>|<turn\|>"
    r"|\[\|endofturn\|\]|\[e~\["
)
_OTHER = (
    r"<\|[\w.-]{1,40}\|?>|<\uff5c[^<>\s]{1,40}\uff5c>|\[\|\w{1,40}\|\]|<s>|<(?:seed:)?bos>|<start_of_turn>"
    r"|<beginning_of_sentence>|\[/?(?:INST|SYSTEM_PROMPT)\]|<</?SYS>>|\[gMASK\]|<sop>|<(?:SPECIAL|extra_id)_\d+>"
    r"|\]~!?b[\[\]]"
)
MARK = re.compile(f"{_END}|{_OTHER}", re.IGNORECASE)
"""A mark of any family."""
_ASSISTANT = r"(?:assistant|model|chatbot)"
_REPLY_HEADER = (
    rf"(?:(?:{MARK.pattern})\s*{_ASSISTANT}(?:\s*(?:{MARK.pattern}))?|<[|\uff5c]{_ASSISTANT}\w*[|\uff5c]>|\[/INST\])"
)
_AT_PROMPT_END = re.compile(rf"(?:{_REPLY_HEADER}|{_END})(?:\s|</?think>)*\Z", re.IGNORECASE)
_AT_REPLY_START = re.compile(rf"\s*{_REPLY_HEADER}", re.IGNORECASE)
_AT_REPLY_END = re.compile(rf"(?:{_END})\Z", re.IGNORECASE)
_ASKS_IN_WORDS = re.compile(r"(?:^|\n)(?:### )?(?:Human|User|USER|Instruction):| USER:")
_ANSWERS_IN_WORDS = re.compile(r"\s(?:Assistant|ASSISTANT|### Response):\Z")
_WITH_ROLE = re.compile(rf"(?:{MARK.pattern})(?:(?:system|user|{_ASSISTANT})\b)?", re.IGNORECASE)
_TAIL_CHARS = 120


def mark_of_prompt(prompt: str) -> str | None:
    """The mark which shows that a prompt has been through a chat template. One in the middle of a text does not."""
    prompt = prompt.strip()
    tail = prompt[-_TAIL_CHARS:]
    opening = MARK.match(prompt)
    if opening and MARK.search(prompt, opening.end()) and not is_struck_through(prompt):
        return opening[0]
    ending = _AT_PROMPT_END.search(tail)
    if ending and not is_struck_through(prompt):
        return ending[0].strip()
    ending_in_words = _ANSWERS_IN_WORDS.search(tail)
    if ending_in_words and _ASKS_IN_WORDS.search(prompt):
        return ending_in_words[0].strip()
    return None


def mark_of_reply(reply: str) -> str | None:
    """The assistant's header at a reply's start, or the end token at its end."""
    reply = reply.strip()
    mark = _AT_REPLY_START.match(reply) or _AT_REPLY_END.search(reply[-_TAIL_CHARS:])
    return mark[0] if mark and not is_struck_through(reply) else None


def without_marks(text: str) -> str:
    """A text without its marks, and without the roles that follow them."""
    return _WITH_ROLE.sub(" ", text)


def is_struck_through(text: str) -> bool:
    """Whether all its marks are pairs of HTML's `<s>` and `</s>`."""
    marks = MARK.findall(text)
    return marks == ["<s>", "</s>"] * (len(marks) // 2)
