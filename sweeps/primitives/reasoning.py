"""How model families mark their reasoning, and splitting a reply by those marks."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Markers:
    """What one family writes around its reasoning."""

    opening: str
    closing: str
    answer_header: str = ""
    """What the model writes before every answer, in a family that sends each part on a channel of its own."""

    def split(self, text: str) -> tuple[str, str]:
        """A reply's reasoning and its answer. Reasoning that was cut off leaves no answer."""
        text = text.strip()
        if self.answer_header:
            return self._split_channels(text)
        # The opening may be missing, since some templates write it in the prompt.
        reasoning, is_closed, answer = text.rpartition(self.closing)
        answer = answer.strip()
        if answer.startswith(self.opening):  # it was cut off while it reasoned
            if not is_closed:
                reasoning = answer
            answer = ""
        return reasoning.removeprefix(self.opening).strip(), answer

    def _split_channels(self, text: str) -> tuple[str, str]:
        reasoning = ""
        if text.startswith(self.opening):
            reasoning, _, text = text.removeprefix(self.opening).partition(self.closing)
        answer = text.rpartition(self.answer_header)[2]
        return reasoning.strip(), answer.strip()

    def are_in(self, text: str) -> bool:
        return text.lstrip().startswith(self.opening) or (self.answer_header or self.closing) in text


THINK = Markers("<think>", "</think>")
HARMONY = Markers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")
KNOWN_MARKERS = (
    THINK,  # DeepSeek, Qwen, GLM, Nemotron, OLMo and most others
    HARMONY,  # gpt-oss
    Markers("<|channel>thought", "<channel|>"),  # Gemma 4
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<seed:think>", "</seed:think>"),  # Seed-OSS
    Markers("◁think▷", "◁/think▷"),  # Kimi
)
_HARMONY_WITHOUT_SPECIAL_TOKENS = re.compile(r"\s*analysis(?=\S)(.*)assistantfinal(.*)", re.DOTALL)
_IN_WORDS = (
    Markers("Here is my thought process:", "Here is my response:"),  # Granite 3.2
    Markers("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    Markers("Thinking...\n", "...done thinking."),  # as Ollama prints it
)

_TOKEN = r"<[|\uff5c][\w▁/: -]{1,40}[|\uff5c]>|◁[\w/]{1,40}▷"
_MARK = re.compile(rf"{_TOKEN}|</?[A-Za-z][\w:-]{{0,40}}>|\[/?[A-Z][A-Z_ ]{{2,40}}\]")
"""A special token, a tag, or capitals in square brackets."""
_NAMES_REASONING = re.compile(
    r"think(?!er)|thought|reasoning|scratch_?pad|monologue|(?<![a-z])(?:inner|cot)(?![a-z])", re.IGNORECASE
)
_NAMES_AN_END = re.compile(r"/|(?<![a-z])(?:end|stop|close|suffix)", re.IGNORECASE)
_NAMES_THE_ANSWER = re.compile(
    r"(?:<[|\uff5c]|◁|\[(?:BEGIN|START|END)[ _]).*(?:response|answer|solution|final)", re.IGNORECASE
)
_NAMES_A_TURN = re.compile(
    r"im_|eo[tsm]|endoftext|end.of.|header|user|assistant|system|tool|call|python|pad|\|end\|", re.IGNORECASE
)
_ORDINARY_TAG = re.compile(
    r"<(?:p|b|i|em|strong|div|span|h\d|ul|ol|pre|code|table|title|html|head|style|script|answer|tool_calls?)>"
)


@dataclass(frozen=True)
class UnknownMarks:
    """Marks of no known family, as an answer has them."""

    text: str
    are_tokens: bool
    """Whether they have the shape of special tokens, and not of tags that a person might ask for."""


def split_reply(text: str) -> tuple[str, str]:
    """The reasoning and the answer of a reply in the marks of a known family, or in marks that are named for it."""
    for markers in KNOWN_MARKERS:
        if markers.are_in(text):
            reasoning, answer = markers.split(text)
            if markers is HARMONY:
                answer = answer.removesuffix("<|return|>")
            return reasoning, answer
    if match := _HARMONY_WITHOUT_SPECIAL_TOKENS.fullmatch(text):
        return match[1].strip(), match[2].strip()
    reasoning, answer = _split_by_names(text.strip())
    for markers in _IN_WORDS:
        if answer.startswith(markers.opening):
            return markers.split(answer)
    return reasoning, answer


def unknown_marks(answer: str) -> UnknownMarks | None:
    """Marks that part an answer into two texts, of which the first may be reasoning."""
    marks = list(_MARK.finditer(answer))
    inside = [mark[0] for mark in marks if mark.start() > 0 and mark.end() < len(answer)]
    if not inside:
        return None
    opening = marks[0][0] if marks[0].start() == 0 else ""
    for mark in inside:
        if re.fullmatch(_TOKEN, mark) and not _NAMES_A_TURN.search(mark):
            return UnknownMarks(f"{opening} {mark}".strip(), are_tokens=True)
    if opening and not _ORDINARY_TAG.fullmatch(opening):
        name = re.sub(r"\W|BEGIN|START", "", opening).strip("_")
        for mark in inside:
            if _NAMES_AN_END.search(mark) and name in re.sub(r"\W", "", mark):
                return UnknownMarks(f"{opening} {mark}", are_tokens=False)
    return None


def _split_by_names(text: str) -> tuple[str, str]:
    """Split at marks whose names say what they hold, such as `<|START_THINKING|>`, `<thought>` or `[BEGIN ANSWER]`."""
    marks = list(_MARK.finditer(text))
    reasoning_marks = [mark for mark in marks if _NAMES_REASONING.search(mark[0])]
    openings = [mark for mark in reasoning_marks if not _NAMES_AN_END.search(mark[0])]
    closings = [mark for mark in reasoning_marks if _NAMES_AN_END.search(mark[0])]
    answer_marks = [mark for mark in marks if _NAMES_THE_ANSWER.match(mark[0])]
    answer_starts = [mark for mark in answer_marks if not _NAMES_AN_END.search(mark[0])]
    is_opened = bool(openings) and openings[0].start() == 0
    if openings and not is_opened:  # the answer speaks of such marks
        closings = []
    start = openings[0].end() if is_opened else 0
    ends = closings or answer_starts
    if not ends and is_opened:  # some families close with the mark that they open with
        ends = [mark for mark in openings[1:] if mark[0] == openings[0][0]]
    if not ends:
        is_cut_off = is_opened and not text.startswith("[")  # or it is a heading
        if is_cut_off:
            return text[start:].strip(), ""
        return "", text
    answer = text[ends[-1].end() :]
    for mark in dict.fromkeys(mark[0] for mark in answer_marks):
        answer = answer.replace(mark, "")
    return text[start : ends[-1].start()].strip(), answer.strip()


def joined_reply(reasoning: str, answer: str) -> str:
    """A reply as it is stored, with its reasoning in `<think>` marks whatever the family."""
    return f"{THINK.opening}{reasoning}{THINK.closing}{answer}" if reasoning else answer
