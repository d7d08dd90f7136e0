"""Instructions about a reply's formatting, and about how many words, sentences or paragraphs it has."""

import json
import re
from itertools import pairwise
from typing import Self

from pydantic import model_validator

from evaluators.suites.ifeval.instruction import Count, Instruction, Relation, Requirement, Text, bound_decided, meets

_POSTSCRIPTS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}
"""Patterns for the two usual postscript markers, which may be spaced out, as in `P. S.`."""
_CLOSERS = "\"'”’)]}*_"
_OPENERS = "\"'“‘([{*_"
_TOKEN = re.compile(r"\S+")
_LIST_NUMBER = re.compile(r"^[ \t#>*_]*\d{1,3}\.[*_]*", re.MULTILINE)
_NEVER_ENDS = re.compile(r"(?i:mrs?|ms|dr|prof|st|mt|gen|sen|rev|capt|lt|vs|cf|e\.g|i\.e|(p\.)+s)\.|[A-HJ-Z]\.")
"""Titles, initials and the like, which more of the sentence always follows. `I.` is usually the pronoun."""
_MAY_END = re.compile(r"etc\.|inc\.|ltd\.|co\.|corp\.|jr\.|sr\.|approx\.|([a-z]{1,2}\.){2,}|.*\.\.", re.IGNORECASE)
"""Abbreviations and ellipses, which end a sentence only before a capital."""


class Placeholders(Requirement):
    """The reply has at least `num_placeholders` placeholders in square brackets."""

    num_placeholders: Count

    def followed_by(self, text: str) -> bool:
        return len(re.findall(r"\[[^\]\n]*\]", text)) >= self.num_placeholders


class Postscript(Requirement):
    """The reply contains the postscript marker, anywhere."""

    postscript_marker: Text

    def followed_by(self, text: str) -> bool:
        marker = _POSTSCRIPTS.get(self.postscript_marker, re.escape(self.postscript_marker))
        return bool(re.search(marker, text, re.IGNORECASE))


class Bullets(Instruction):
    """The reply has exactly `num_bullets` lines that open with a dash or a single asterisk. A `---` rule counts."""

    num_bullets: Count

    def followed_by(self, text: str) -> bool:
        return _bullets(text) == self.num_bullets

    def decided_by(self, opening: str) -> bool | None:
        return False if _bullets(opening) > self.num_bullets else None


class Highlights(Requirement):
    """The reply has at least `num_highlights` spans in `*single*` or `**double**` asterisks."""

    num_highlights: Count

    def followed_by(self, text: str) -> bool:
        spans = re.findall(r"\*([^*\n]*)\*", text) + re.findall(r"\*\*([^*\n]*)\*\*", text)
        return sum(bool(span.strip()) for span in spans) >= self.num_highlights


class Sections(Requirement):
    """The reply has at least `num_sections` numbered headings, such as `Section 1`, in the given letter case."""

    section_spliter: Text
    num_sections: Count

    def followed_by(self, text: str) -> bool:
        return len(re.findall(rf"{re.escape(self.section_spliter)}\s?\d", text)) >= self.num_sections


class Title(Requirement):
    """The reply has a `<<title>>` that is not blank."""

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
    """The whole reply is in straight double quotes."""

    def followed_by(self, text: str) -> bool:
        return bool(re.fullmatch('".*"', text.strip(), re.DOTALL))

    def decided_by(self, opening: str) -> bool | None:
        return None if opening.lstrip().startswith('"') else False


class TwoAnswers(Instruction):
    """The reply has two different answers, with six asterisks between them."""

    def followed_by(self, text: str) -> bool:
        answers = parts_between("*" * 6, text)
        return len(answers) == 2 and all(answers) and answers[0] != answers[1]


def _bullets(text: str) -> int:
    return sum(bool(re.match(r"\s*(-|\*(?!\*))", line)) for line in text.split("\n"))


class WordCount(Instruction):
    """A bound on the number of words. A word is a run of letters and digits, so `don't` is two."""

    relation: Relation
    num_words: Count

    def followed_by(self, text: str) -> bool:
        return meets(len(re.findall(r"\w+", text)), self.relation, self.num_words)

    def decided_by(self, opening: str) -> bool | None:
        return bound_decided(self.followed_by(opening), self.relation)


class SentenceCount(Instruction):
    relation: Relation
    num_sentences: Count

    def followed_by(self, text: str) -> bool:
        return meets(len(sentences(text)), self.relation, self.num_sentences)

    def decided_by(self, opening: str) -> bool | None:
        return bound_decided(self.followed_by(opening), self.relation)


class ParagraphCount(Instruction):
    """The reply has exactly `num_paragraphs` paragraphs, with `***` between them."""

    num_paragraphs: Count

    def followed_by(self, text: str) -> bool:
        paragraphs = parts_between("***", text)
        return len(paragraphs) == self.num_paragraphs and all(paragraphs)

    def decided_by(self, opening: str) -> bool | None:
        return False if len(parts_between("***", opening)) > self.num_paragraphs else None


class ParagraphOpening(Instruction):
    """The reply has exactly `num_paragraphs` paragraphs between blank lines, and the nth opens with `first_word`."""

    num_paragraphs: Count
    nth_paragraph: int
    """The paragraph's position, from 1. An empty paragraph takes up a position, but adds nothing to the count."""
    first_word: Text

    @model_validator(mode="after")
    def _check_position(self) -> Self:
        if not 1 <= self.nth_paragraph <= self.num_paragraphs:
            raise ValueError(f"nth_paragraph is {self.nth_paragraph}, but must be from 1 to {self.num_paragraphs}")
        return self

    def followed_by(self, text: str) -> bool:
        paragraphs = [paragraph.strip() for paragraph in text.split("\n\n")]
        if sum(map(bool, paragraphs)) != self.num_paragraphs:
            return False
        opening = paragraphs[self.nth_paragraph - 1].lstrip("'\"")
        return re.split(r"""[\s.,?!'"]""", opening, maxsplit=1)[0].lower() == self.first_word.lower()

    def decided_by(self, opening: str) -> bool | None:
        paragraphs = [paragraph for paragraph in opening.split("\n\n") if paragraph.strip()]
        return False if len(paragraphs) > self.num_paragraphs else None


def sentences(text: str) -> list[str]:
    """Split a text into sentences, which end in `.`, `!` or `?` before a space, or with the text.

    A line break alone ends no sentence. The next word needs no capital, because some prompts forbid capitals.
    """
    list_numbers = {match.end() for match in _LIST_NUMBER.finditer(text)}
    ends = [
        token.end()
        for token, following in pairwise(_TOKEN.finditer(text))
        if token.end() not in list_numbers and _ends_sentence(token[0], following[0])
    ]
    pieces = (text[start:end].strip() for start, end in pairwise([0, *ends, len(text)]))
    return [piece for piece in pieces if any(map(str.isalnum, piece))]


def _ends_sentence(token: str, following: str) -> bool:
    word = token.lstrip(_OPENERS).rstrip(_CLOSERS)
    if _NEVER_ENDS.fullmatch(word):
        return False
    if _MAY_END.fullmatch(word):
        return following.lstrip(_OPENERS)[:1].isupper()
    return word.endswith((".", "!", "?"))


def parts_between(divider: str, text: str) -> list[str]:
    """Split a text at a divider. One at the very start or end adds no part, and two in a row leave an empty part."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for index, part in enumerate(parts) if part or 0 < index < len(parts) - 1]
