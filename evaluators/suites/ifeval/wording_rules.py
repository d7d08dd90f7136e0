"""Instructions about the words, the characters and the language that a reply uses."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StringConstraints, field_validator

from evaluators.suites.ifeval.instruction import (
    Count,
    Instruction,
    Prohibition,
    Relation,
    Requirement,
    Text,
    bound_decided,
    meets,
)
from sweeps.core import suggest

_COMPOUND_WORD = re.compile(r"\w+(?:[-'’./]\w+)*")


def _occurrences(keyword: str, text: str) -> int:
    """Count a keyword in any letter case, and inside longer words too."""
    return len(re.findall(re.escape(keyword), text, re.IGNORECASE))


class HasKeywords(Requirement):
    keywords: Annotated[list[Text], Field(min_length=1)]

    def followed_by(self, text: str) -> bool:
        return all(_occurrences(keyword, text) for keyword in self.keywords)


class KeywordCount(Instruction):
    keyword: Text
    relation: Relation
    frequency: Count

    def followed_by(self, text: str) -> bool:
        return meets(_occurrences(self.keyword, text), self.relation, self.frequency)

    def decided_by(self, opening: str) -> bool | None:
        return bound_decided(self.followed_by(opening), self.relation)


class AvoidsWords(Prohibition):
    """The reply has none of the forbidden words. Only whole words count."""

    forbidden_words: Annotated[list[Text], Field(min_length=1)]

    def followed_by(self, text: str) -> bool:
        words = "|".join(map(re.escape, self.forbidden_words))
        # \b would miss a word that ends in a symbol, such as C++.
        return not re.search(rf"(?<!\w)(?:{words})(?!\w)", text, re.IGNORECASE)


class CharacterCount(Instruction):
    letter: Annotated[str, StringConstraints(min_length=1, max_length=1)]
    """The character to count, which need not be a letter: upstream keys 1122 and 1129 count `#` and `!`."""
    let_relation: Relation
    let_frequency: Count

    def followed_by(self, text: str) -> bool:
        return meets(text.lower().count(self.letter.lower()), self.let_relation, self.let_frequency)

    def decided_by(self, opening: str) -> bool | None:
        return bound_decided(self.followed_by(opening), self.let_relation)


class CapitalWordCount(Instruction):
    """A bound on the number of words in capitals. `WELL-KNOWN`, `DON'T` and `U.S.` are one word each."""

    capital_relation: Relation
    capital_frequency: Count

    def followed_by(self, text: str) -> bool:
        count = sum(word.isupper() for word in _COMPOUND_WORD.findall(text))
        return meets(count, self.capital_relation, self.capital_frequency)

    def decided_by(self, opening: str) -> bool | None:
        return bound_decided(self.followed_by(opening), self.capital_relation)


class NoComma(Prohibition):
    def followed_by(self, text: str) -> bool:
        return "," not in text


class YesNoMaybe(Requirement):
    def followed_by(self, text: str) -> bool:
        return any(f"My answer is {choice}." in text for choice in ("yes", "no", "maybe"))


class RepeatsRequest(Instruction):
    prompt_to_repeat: Text

    def followed_by(self, text: str) -> bool:
        return text.lstrip().lower().startswith(self.prompt_to_repeat.lower())

    def decided_by(self, opening: str) -> bool | None:
        if self.followed_by(opening):
            return True
        return None if self.prompt_to_repeat.lower().startswith(opening.lstrip().lower()) else False


class EndsWith(Instruction):
    end_phrase: Text

    def followed_by(self, text: str) -> bool:
        # The same prompt may ask for quotation marks around the whole reply.
        return text.rstrip().rstrip('"').lower().endswith(self.end_phrase.lower())


class InLanguage(Instruction):
    language: Text
    """The language's code in langdetect, such as `de` or `zh-cn`."""

    @field_validator("language")
    @classmethod
    def _check_detectable(cls, code: str) -> str:
        if code not in _profiles():
            raise ValueError(f"No such language can be detected. {suggest(code, _profiles())}")
        return code

    def followed_by(self, text: str) -> bool:
        return _is_in_language(self.language, text)


class UpperCaseEnglish(Instruction):
    def followed_by(self, text: str) -> bool:
        return text.isupper() and _is_in_language("en", text)

    def decided_by(self, opening: str) -> bool | None:
        return False if any(map(str.islower, opening)) else None


class LowerCaseEnglish(Instruction):
    def followed_by(self, text: str) -> bool:
        return text.islower() and _is_in_language("en", text)

    def decided_by(self, opening: str) -> bool | None:
        return False if any(map(str.isupper, opening)) else None


def _is_in_language(language: str, text: str) -> bool:
    """Whether the text is in this language. Text in none, such as a number, passes, as in the authors' code."""
    # The authors' code asks langdetect, so published scores include its mistakes. The judges' py3langid would differ.
    from langdetect import LangDetectException

    detector = _detector_factory().create()
    detector.append(text)
    try:
        return bool(detector.detect() == language)
    except LangDetectException:
        return True


@cache
def _profiles() -> dict[str, Path]:
    """langdetect's language profiles by code. Sorted, because their order breaks ties and differs between machines."""
    from langdetect.detector_factory import PROFILES_DIRECTORY

    return {path.name: path for path in sorted(Path(PROFILES_DIRECTORY).glob("[a-z]*"))}


@cache
def _detector_factory() -> Any:
    """A private, seeded detector factory. Seeding the one behind `langdetect.detect` would affect the process."""
    from langdetect import DetectorFactory

    factory = DetectorFactory()
    factory.load_json_profile([path.read_text(encoding="utf-8") for path in _profiles().values()])
    factory.set_seed(0)
    return factory
