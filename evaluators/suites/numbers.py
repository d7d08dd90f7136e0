"""The final number of a text, as a value. What is not one plain number, such as `2\\sqrt{3}` or `4t`, has none."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Unit:
    dimension: str
    size: Fraction
    """In the dimension's base unit."""


_SIZES = {
    "length": {
        "mm millimeter millimetre": "0.001",
        "cm centimeter centimetre": "0.01",
        "m meter metre": "1",
        "km kilometer kilometre": "1000",
        "inch inches": "0.0254",
        "ft foot feet": "0.3048",
        "yd yard": "0.9144",
        "mi mile": "1609.344",
    },
    "mass": {
        "mg milligram": "0.001",
        "g gram": "1",
        "kg kilogram": "1000",
        "oz ounce": "28.349523125",
        "lb pound": "453.59237",
    },
    "time": {
        "ms": "0.001",
        "s sec second": "1",
        "min minute": "60",
        "h hr hour": "3600",
        "day": "86400",
        "week": "604800",
    },
    "months": {"month": "1", "yr year": "12"},
    "volume": {"ml milliliter millilitre": "0.001", "l L liter litre": "1", "gal gallon": "3.785411784"},
    "money": {"cent": "0.01", "dollar": "1"},
    "share": {"% percent": "0.01"},
}


def _units_by_spelling() -> dict[str, Unit]:
    units: dict[str, Unit] = {}
    for dimension, sizes in _SIZES.items():
        for names, size in sizes.items():
            spellings = names.split()
            plurals = [f"{name}s" for name in spellings if len(name) > 1]
            units |= dict.fromkeys(spellings + plurals, Unit(dimension, Fraction(size)))
    return units


UNITS = _units_by_spelling()
"""By their spelling, which is in lower case unless it is one letter."""

OTHER_UNITS = {"st", "nd", "rd", "th", "am", "pm", "in", "mph", "kph", "kmh", "rpm", "usd", "eur", "gbp", "mol", "cal"}
OTHER_UNITS |= {"kcal", "kb", "mb", "gb", "tb", "hz", "kw", "kwh", "kj", "pa", "kpa", "nm", "J", "N", "V", "W"}
"""What else may stand directly behind a number and is no variable. These are not converted."""

POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "万": 4, "million": 6, "亿": 8, "billion": 9, "trillion": 12}


_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,3}(?:[ ]\d{3})+(?![\d/])|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(
    rf"""
    (?P<minus> (?<![A-Za-z\d)}}%])-[$€£]? | \b[Nn]egative[ ] )?     # after a word, - is a hyphen or a subtraction
    (?: (?<![\d,.]) (?P<whole>\d{{1,3}}(?:,\d{{3}})+|\d+) (?:[ ]and[ ]|[ ]) (?=\d+[ ]?/[ ]?\d) )?     # the 2 of 2 1/2
    (?P<above>{_DECIMAL})
    (?: [eE](?P<e>[+-]?\d\d?)(?!\d) | [ ]?[×x*][ ]?10[ ]?\^[ ]?[{{(]?(?P<ten>[+-]?\d\d?)(?!\d)[}})]? )?
    (?: [ ]?/[ ]?(?P<below>-?(?:{_DECIMAL})) )?
    (?P<half>[ ]and[ ]a[ ]half)?
    """,
    re.VERBOSE,
)

_ARGUMENT = r"(?:\{ ?(-?[\d.,]+) ?\}|(\d))"
_FRACTION = re.compile(rf"\\[dtc]?frac ?{_ARGUMENT} ?{_ARGUMENT}")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u202f\u2009\u00a0]|')(?=\d{3}(?!\d))")
_TEXT = re.compile(r"\\(?:text\w*|math(?:rm|bf|it)|mbox|operatorname) ?\{([^{}]*)\}")
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle|q?quad)(?![a-z])|\\[,;:! ()\[\]]|~|\*\*(?!\d)|(?<![\d)])\*\*")
_DEGREES = re.compile(r"\^ ?(?:\{\\circ\}|\\circ)|\\degree")
_SUPERSCRIPTS = re.compile("[⁻⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SPELLINGS = {
    "−": "-",
    "–": "-",
    "\N{FRACTION SLASH}": "/",
    "\\$": "$",
    "\\%": "%",
    "\\times": "×",
    "\\cdots": "…",
    "\\cdot": "×",
    "\\approx": "≈",
}
_WIDE_PUNCTUATION = re.compile("[\N{FULLWIDTH COMMA}\N{FULLWIDTH COLON}]")
_SIGN_APART = re.compile(r"(?:(?<=[{=$(])|(?<=[{=$(] )|(?<=is )|\A)- +(?=[\d.])")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_LAST_LINE = re.compile(r"####(?! *(?:\d+[.)] +)?[^\W\d])(.+)")
"""GSM8K's mark. A Markdown heading has the same marks, and then words."""

_NEARBY_CHARS = 40
_ENDS_A_NAME = re.compile(r"(?:[A-Za-z]{2}|(?<![\d.)} ])[A-Za-z]|(?<!\d) [A-Za-z])_?\{?\Z")
"""Before the digits of `CO2` or `x_1`."""
_UNIT_TO_A_POWER = re.compile(r"(?<![A-Za-z])([kcm]?m|s|ft|in|yd|mi|[A-Za-z]{4,}) ?\^ ?(?:\{-?[123]\}|-?[123](?!\d))")
_OPERATOR_BEFORE = re.compile(
    r"""
    (?: [\^√∛±×÷+/≤≥≠] | [\d)]_ | \d[ ]?\* | (?:[\d)]|\b[a-z])[ ]?-
      | \}\{                                                                # a denominator
      | \\(?!boxed|to\b|[Rr]ightarrow|implies)[A-Za-z]+(?:\[\d\])?          # a command such as \sqrt
      | \b(?:sqrt|log|ln|sin|cos|tan|exp)
    ) [ ]?[{(]*\Z
    | (?: (?<!\d,[ ])(?<!\d)\d+, | \d[:.] )\Z                               # 2,5 or 3:30 or 1.2.3
    """,
    re.VERBOSE,
)
_OPERATOR_AFTER = re.compile(
    r"""
    [)}]*[ ]? (?: [\^√π±×÷+] | _[{\d] | \*[a-z(]
      | \}\{                                                                # a numerator
      | /[ ]?(?:[\d(\\π√]|[a-cefi-kn-rt-z]\b)                               # but not a rate such as 5/h or 5/day
      | \\(?!end|n\b)[A-Za-z] | \([a-z\d][-+)]
    ) | \.\\[a-z]                                                           # 0.\overline{3}
    """,
    re.VERBOSE,
)
_SCALE = re.compile(rf" ?({'|'.join(POWERS_OF_TEN)})(?![a-z])", re.IGNORECASE | re.ASCII)
_WORD_AFTER = re.compile(
    r"\$?(?P<gap>[ -]?)(?P<word>%|[a-z]-[a-z]{2,}|[A-Za-z\u03b1-\u03c9]+)(?P<compound> ?[\^/]| per | squared| cubed)?"
)
_ALGEBRA = re.compile(
    r"[\\^√π∞±×÷+<>≤≥≠|]|\d!"
    r"|(?<![\w'’/.])(?:[b-z] ?-(?![a-z]{2})|[b-fh-kn-z] ?/|- ?[a-z]\b)|\b(?:less|more|greater) than"
)
"""What makes a marked answer more than its number, wherever in it this stands."""


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    unit: Unit | None = None
    scale: str = ""
    """A word such as "million" that stood behind the number. `value` includes it."""

    def answers(self, question: str, reference: "Quantity") -> bool:
        """Where the question counts in millions, the reference may leave that word out."""
        is_in_asked_scale = bool(self.scale) and self.scale in question.lower()
        if is_in_asked_scale and self.value == reference.value * 10 ** POWERS_OF_TEN[self.scale]:
            return True
        return self.agrees_with(reference)

    def agrees_with(self, other: "Quantity") -> bool:
        """Units count only where both name one. A percentage also equals its bare fraction."""
        if self.unit and other.unit:
            return self.unit.dimension == other.unit.dimension and self._in_base_unit == other._in_base_unit
        if UNITS["%"] in (self.unit, other.unit) and self._in_base_unit == other._in_base_unit:
            return True
        return self.value == other.value

    @property
    def _in_base_unit(self) -> Fraction:
        return self.value * self.unit.size if self.unit else self.value


def final_quantity(text: str) -> Quantity | None:
    """The number in the last `\\boxed{}` or after the last `####`. Without those, the last number."""
    text = _plain(text)
    marked = _marked(text)
    if marked is not None:
        return _only(marked)
    numbers = _numbers(text)
    if not numbers or (len(numbers) > 1 and _are_one_quantity(*numbers[-2:])):
        return None
    return _quantity(numbers[-1])


def final_number(text: str) -> Fraction | None:
    quantity = final_quantity(text)
    return quantity.value if quantity else None


def sole_quantity(text: str) -> Quantity | None:
    """A reference's number: one that is marked, or else the only one. In `4m` the letter could be a variable."""
    text = _plain(text)
    answer = _marked(text) or text.rpartition("=")[2]
    return None if re.search(r"\d[a-z]\b", answer) else _only(answer)


def _plain(text: str) -> str:
    """The text with LaTeX's and Unicode's ways to write a number in plain characters."""
    text = _THOUSANDS.sub(",", text)
    text = _SUPERSCRIPTS.sub(lambda match: f"^{match[0]}", text)
    text = _VULGAR_FRACTION.sub(lambda match: f" {match[0]}", text)
    text = unicodedata.normalize("NFKC", _WIDE_PUNCTUATION.sub(r"\g<0> ", text))
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    text = _LAYOUT.sub(" ", _DEGREES.sub("°", text))
    text = _TEXT.sub(lambda match: match[1] if match[1][:1] in "-.0123456789" else f" {match[1]}", text)
    text = re.sub("[ \t]+", " ", text)
    text = _FRACTION.sub(_with_slash, text)
    text = _SIGN_APART.sub("-", text)
    text = re.sub(" +", " ", text)
    return _UNIT_TO_A_POWER.sub(r"\1 squared ", text)


def _with_slash(fraction: re.Match[str]) -> str:
    """`\\frac{1}{2}` as `1/2`. A space keeps it apart from a whole number before it."""
    gap = "" if _before(fraction).endswith("-") else " "
    return f"{gap}{fraction[1] or fraction[2]}/{fraction[3] or fraction[4]}"


def _marked(text: str) -> str | None:
    """What the last mark holds, after any equals sign. It is empty for a box that was cut off."""
    marks = sorted([*_BOX.finditer(text), *_LAST_LINE.finditer(text)], key=re.Match.start)
    if not marks:
        return None
    last = marks[-1]
    inside = last[1] if last.re is _LAST_LINE else _up_to_closing_brace(text[last.end() :])
    return re.split("[=≈]", inside)[-1]


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()]
    return ""


def _numbers(text: str) -> list[re.Match[str]]:
    return [number for number in _NUMBER.finditer(text) if not _ENDS_A_NAME.search(_before(number))]


def _only(text: str) -> Quantity | None:
    numbers = _numbers(text)
    if len(numbers) != 1 or _ALGEBRA.search(_NUMBER.sub("0", text)):
        return None
    return _quantity(numbers[0])


def _before(number: re.Match[str]) -> str:
    return number.string[max(number.start() - _NEARBY_CHARS, 0) : number.start()]


def _are_one_quantity(first: re.Match[str], second: re.Match[str]) -> bool:
    """Whether they are as in `2 hours and 30 minutes`, whose last number is not the answer."""
    if not re.fullmatch(r" ?[A-Za-z]+\.?,?(?: and)? ", first.string[first.end() : second.start()]):
        return False
    larger = _unit(first)
    smaller = _unit(second)
    return bool(larger and smaller and larger.dimension == smaller.dimension and larger.size > smaller.size)


def _unit(number: re.Match[str]) -> Unit | None:
    quantity = _quantity(number)
    return quantity.unit if quantity else None


def _quantity(number: re.Match[str]) -> Quantity | None:
    """The number with its scale and its unit. None if it is only a part of an expression."""
    after = number.string[number.end() : number.end() + _NEARBY_CHARS]
    value = _value(number)
    if value is None or _OPERATOR_BEFORE.search(_before(number)) or _OPERATOR_AFTER.match(after):
        return None
    scale = ""
    while scaled := _SCALE.match(after):
        scale = scaled[1].lower()
        value *= 10 ** POWERS_OF_TEN[scale]
        after = after[scaled.end() :]
    word = _WORD_AFTER.match(after)
    if not word:
        return Quantity(value, scale=scale)
    name = word["word"] if len(word["word"]) == 1 else word["word"].lower()
    if name in UNITS:
        return Quantity(value, None if word["compound"] else UNITS[name], scale)
    is_variable = word["gap"] == "" or name == "pi" or (len(name) == 1 and name.islower() and name != "a")
    return None if is_variable and name not in OTHER_UNITS else Quantity(value, scale=scale)


def _value(number: re.Match[str]) -> Fraction | None:
    try:
        whole = _decimal(number["whole"] or "0")
        exponent = int(number["e"] or number["ten"] or 0)
        value = _decimal(number["above"]) / _decimal(number["below"] or "1") * Fraction(10) ** exponent
    except (ZeroDivisionError, ValueError):  # Python reads no more than some thousand digits
        return None
    if number["whole"]:
        if not 0 < value < 1:  # `7 5/2` is no mixed number
            return None
        value += whole
    if number["half"]:
        value += Fraction(1, 2)
    return -value if number["minus"] else value


def _decimal(digits: str) -> Fraction:
    return Fraction(re.sub("[, ]", "", digits))
