"""Instructions about the marks that give a reply its shape."""

import json
import re

from evaluators.suites.ifeval.instruction import Count, Instruction, Text
from evaluators.suites.ifeval.splitting import parts_between

_POSTSCRIPTS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}
"""The two usual markers may be spaced out, as in `P. S.`."""


class Placeholders(Instruction):
    """At least this many `[placeholders]`."""

    num_placeholders: Count

    def followed_by(self, text: str) -> bool:
        return len(re.findall(r"\[[^\]\n]*\]", text)) >= self.num_placeholders


class Postscript(Instruction):
    """The marker may stand anywhere in the reply."""

    postscript_marker: Text

    def followed_by(self, text: str) -> bool:
        marker = _POSTSCRIPTS.get(self.postscript_marker, re.escape(self.postscript_marker))
        return bool(re.search(marker, text, re.IGNORECASE))


class Bullets(Instruction):
    """Exactly this many lines open with a dash or a single asterisk. A `---` rule is one of them."""

    num_bullets: Count

    def followed_by(self, text: str) -> bool:
        return sum(bool(re.match(r"\s*(-|\*(?!\*))", line)) for line in text.split("\n")) == self.num_bullets


class Highlights(Instruction):
    """At least this many spans in `*single*` or `**double**` asterisks."""

    num_highlights: Count

    def followed_by(self, text: str) -> bool:
        spans = [span for mark in (r"\*", r"\*\*") for span in re.findall(rf"{mark}([^*\n]*){mark}", text)]
        return sum(bool(span.strip()) for span in spans) >= self.num_highlights


class Sections(Instruction):
    """At least this many numbered headings, such as `Section 1`, in the letter case that is given."""

    section_spliter: Text
    num_sections: Count

    def followed_by(self, text: str) -> bool:
        return len(re.findall(rf"{re.escape(self.section_spliter)}\s?\d", text)) >= self.num_sections


class Title(Instruction):
    """A `<<title>>` that is not blank."""

    def followed_by(self, text: str) -> bool:
        return any(title.lstrip("<").rstrip(">").strip() for title in re.findall("<<(.+)>>", text))


class Json(Instruction):
    """The whole reply is JSON, perhaps in a code fence."""

    def followed_by(self, text: str) -> bool:
        try:
            json.loads(re.sub(r"\A```(json|Json|JSON)?|```\Z", "", text.strip()).strip())
        except (ValueError, RecursionError):  # a model stuck on "[" nests deeper than the parser can go
            return False
        return True


class Quoted(Instruction):
    """Straight double quotes around the whole reply."""

    def followed_by(self, text: str) -> bool:
        return bool(re.fullmatch('".*"', text.strip(), re.DOTALL))


class TwoAnswers(Instruction):
    """Two answers that differ, with six asterisks between them."""

    def followed_by(self, text: str) -> bool:
        answers = parts_between("*" * 6, text)
        return len(answers) == 2 and all(answers) and answers[0] != answers[1]
