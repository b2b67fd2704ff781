"""Telling a unit from algebra at the end of an answer: `5 cm` has a unit, but `2ab` and `1 + t` do not."""

import re
import string

# Each entry lists the spellings of one unit. A plural in -s or -es needs no spelling of its own.
_UNITS = """
    mm millimeter, cm centimeter, dm decimeter, m meter, km kilometer, nm nanometer, in inch, ft foot feet, yd yard,
    mi mile, acre, ha hectare, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ton tonne, ml mL milliliter,
    L l liter, gal gallon, cup, pint, quart, ms millisecond, s sec second, min minute, h hr hour, day, week, month,
    yr year, am AM, pm PM, degree deg, rad radian, C Celsius, F Fahrenheit, K kelvin, dollar USD, cent, euro, yen,
    N newton, kN, J joule, kJ, W watt, kW, kWh, V volt, ohm, Hz hertz, kHz, Pa pascal, kPa, atm, mol mole, eV,
    cal calorie, kcal, KB kB, MB, GB, north, south, east, west
"""
_NAMES = {spelling: entry.split()[0] for entry in _UNITS.split(",") for spelling in entry.split()}
_NAMES |= {"mph": "mi/h", "kph": "km/h", "kmph": "km/h", "cc": "cm^3"}
_SIGNS = {"°": "degree", "$": "dollar", "€": "euro", "£": "lb", "¥": "yen"}
_NO_UNIT = re.compile(
    r"(i|e|pi|sin|cos|tan|log|exp|sqrt|squared|cubed|factorial|percent|infinity|not|plus|minus|times)\b|[\d,]|$"
)
"""Words that change the value before them. math-verify has already turned `and` and `or` into commas."""

_TEXT = re.compile(r"\\(?:text|mbox)\s*\{([^{}]*)\}")
_SPACE = re.compile(r"\\[,;: ]|\\quad|~")
_DEGREE = re.compile(r"\^\s*(\\circ|\{\\circ\})|\\degree")
_WORD = r"[A-Za-z]+(?:\^\d|\^\{\d\}|[²³])?"
WORDS = rf"{_WORD}(?:(?: ?/ ?| +){_WORD}){{0,3}}"
"""A pattern for what may be a unit, such as `km/h` or `square feet`."""
_ENDING = re.compile(rf"(?P<value>.*?(?:[\d}})°]|\\pi\b))(?P<gap>\s*)(?P<words>{WORDS})\.?", re.DOTALL)
_TEXT_ENDING = re.compile(r"(?P<value>.*?(?:[\d})°]|\\pi))\s*(?P<words>\\(?:text|mbox).*\}(?:\^\d)?)\.?", re.DOTALL)
_IN_BASE = re.compile(r"(?P<digits>\d+)_\{?(?P<base>\d+)\}?")


def split_unit(latex: str) -> tuple[str, str | None]:
    """Split an answer into its value and its unit, in one spelling. The unit is None if there is none."""
    text = _DEGREE.sub("°", _SPACE.sub(" ", latex)).strip()
    if (ending := _TEXT_ENDING.fullmatch(text)) and not _NO_UNIT.match(words := _without_markup(ending["words"])):
        return ending["value"].removesuffix("°"), _spelling(words)
    text = _without_markup(text)
    if number := _IN_BASE.fullmatch(text):
        return number["digits"], f"base {number['base']}"
    if text[:1] in _SIGNS:
        return split_unit(text[1:])[0], _SIGNS[text[0]]
    if text.endswith("°"):
        return text[:-1], "degree"
    ending = _ENDING.fullmatch(text)
    if ending and _is_unit(ending["value"], ending["words"], spaced=bool(ending["gap"])):
        return ending["value"].removesuffix("°"), _spelling(ending["words"])
    return latex, None


def _without_markup(latex: str) -> str:
    return re.sub(r"\s+", " ", _TEXT.sub(r"\1", latex)).strip()


def _is_unit(value: str, words: str, *, spaced: bool) -> bool:
    """For letters that are not set as text, and so may be variables."""
    if not known_unit(words):
        return spaced and _is_word(words.split()[0]) and not _NO_UNIT.match(words)
    if value.endswith("°"):
        return True
    letters = re.sub(r"[^A-Za-z]", "", words)
    # These are also common variables: `3 m` is a length, but `3m` is a product.
    if len(letters) == 1 or letters in ("mg", "ms", "ha"):
        return spaced and bool(re.fullmatch(r"-?[\d.,]+", value))
    return True


def _is_word(letters: str) -> bool:
    """Whether letters read as a word, as `clips` does, and not as variables, as `ab` and `abc` do."""
    has_vowel = bool(re.search("[aeiou]", letters))
    return letters.isalpha() and len(letters) > 2 and has_vowel and letters not in string.ascii_lowercase


def known_unit(words: str) -> str | None:
    """One spelling for a unit of measure: `square metres` and `m^{2}` both give `m^2`. None for other words."""
    words = re.sub(r"[{}]", "", words).replace("²", "^2").replace("³", "^3")
    words = re.sub(r"(?:square|sq) (\w+)|(\w+) squared", r"\1\2^2", words)
    words = re.sub(r"(?:cubic|cu) (\w+)|(\w+) cubed", r"\1\2^3", words)
    words = re.sub(r"^degrees? ", "", words)
    parts = []
    for part in re.split(r" ?/ ?| per ", words):
        word, caret, power = part.partition("^")
        word = word.replace("metre", "meter").replace("litre", "liter")
        spellings = [word, word.removesuffix("s"), word.removesuffix("es")] if len(word) > 2 else [word]
        name = next((_NAMES[spelling] for spelling in spellings if spelling in _NAMES), None)
        if name is None:
            return None
        parts.append(name + caret + power)
    return "/".join(parts)


def _spelling(words: str) -> str:
    """The same text for the same unit. Other words lose their endings, so that `box` equals `boxes`."""
    return known_unit(words) or re.sub(r"(ies|es|s|e|y)\b", "", words.lower().strip("()."))
