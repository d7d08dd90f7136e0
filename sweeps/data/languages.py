"""Which language a text is in, for judges. IFEval asks langdetect instead, because its authors' code does."""

from collections.abc import Collection
from functools import cache
from typing import Any

_OPENING_CHARS = 300


def language_of(text: str, expected: Collection[str] = ("en",), odds: float = 30) -> str:
    """The ISO 639 code of the language of a text's opening, or `zxx` for letters that are no language.

    Names and single words say little. So it is the likeliest of the `expected` languages, unless another is `odds`
    times as likely.
    """
    opening = text[:_OPENING_CHARS]
    if not any(map(str.isalpha, opening)):
        return next(iter(expected))
    probabilities: dict[str, float] = dict(_identifier().rank(opening))
    likeliest = max(probabilities, key=probabilities.__getitem__)
    likeliest_expected = max(expected, key=probabilities.__getitem__)
    return likeliest if probabilities[likeliest] > odds * probabilities[likeliest_expected] else likeliest_expected


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
