"""Read and compare final answers with math-verify. This runs in `math_match`'s worker processes.

Left to itself, the library drops whatever looks like a unit, and takes a lone number out of a formula in a sentence.
So it only finds the answer here. The whole formula is then read, and units are compared.
"""

import dataclasses
import itertools
import math
import re
from decimal import Decimal
from typing import Any

import math_verify

from agentrl.errors import TaskError
from agentrl.rewards.units import WORDS, known_unit, split_unit

_DEFAULTS = math_verify.LatexExtractionConfig().normalization_config
_LATEX = math_verify.LatexExtractionConfig(normalization_config=dataclasses.replace(_DEFAULTS, units=False))
_PLAIN = math_verify.ExprExtractionConfig()

_MARKED = re.compile(r"(?:^|\s)####[ \t]*([^\n#]+)\Z")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_COMMAND = re.compile(r"\\[A-Za-z]+(\{[^{}]*\})?")
_PROSE = re.compile(r"\n|[A-Za-z]{2}(:|'s|[,.]? \w)|\w [A-Za-z]{2}|</|^\*\*|[€£¥]")
"""A word beside another word or a number, markup, or money. Letters as in `2xy + z` are a formula."""
_QUANTITY = re.compile(rf"-?\d[\d.,/]* {WORDS}\.?")
_MONEY = re.compile(r"[$€£¥]?-?[\d.,]+")
# In a sentence, a formula is a run of terms that operators join. A lone variable may follow, as in `2 x`.
_WORD = r"(?:[A-Za-z]{3,}|(?i:is|it|of|to|in|at|as|be|by|so|or|if|on|an|we))(?![\w(])"
_TERM = rf"(?<![A-Za-z])(?!{_WORD})(?:(?!-{_WORD})[^\s=*<>]|(?<=[\w)])\*+(?=[\w(]))+"
_OPERATOR = r"(?:[-+*/^<>≤≥≠÷\u00d7]|times|sin|cos|tan|ln|log)"
_VARIABLE = r"(?:[b-z]|[a-c]{2}|[x-z]{2}|pi|π)\b(?![-'/]|\.\w)"
_FORMULA = re.compile(rf"{_TERM}(?: {_OPERATOR} {_TERM}| {_VARIABLE}| \d+/\d+| (?=\\){_TERM})*")
_OR = re.compile(r"(?P<unit> [A-Za-z]+)??,? \(?or (?:maybe |perhaps |possibly )?(?:[a-z] ?= ?)?", re.IGNORECASE)
_PAIR = re.compile(r"-?\d[\d.,/ ]* (and|to) -?\d[\d./]*")
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "dozen": 12}
_SCALED = re.compile(rf"(\d[\d,]*(?:\.\d+)?)(?:\\?\s|\\text\{{\s*)+({'|'.join(_SCALES)})\b")
_SYMBOLS = {"π": r"\pi ", "\u00d7": "*", " times ": "*", "÷": "/", "²": "^2", "³": "^3", "**": "^"}


@dataclasses.dataclass(frozen=True)
class Answer:
    whole: list[Any]
    """As math-verify gives it, with any letters at its end read as variables."""
    value: list[Any]
    """The same without its unit."""
    unit: str | None


def matches(references: list[str], given: str) -> bool:
    """Whether the final answer of `given` equals that of any reference."""
    expected = [_read(reference) for reference in references]
    if not all(answer.value for answer in expected):
        raise TaskError(f"math-verify finds no answer in the reference {references!r:.200}")
    found = _read(given)
    return any(_same(answer, found) for answer in expected)


def _same(expected: Answer, found: Answer) -> bool:
    if expected.unit and found.unit:
        return expected.unit == found.unit and _equal(expected.value, found.value)
    return _equal(expected.value, found.value) or _equal(expected.whole, found.whole)


def _equal(expected: list[Any], found: list[Any]) -> bool:
    # The library rounds to six places, at which all small numbers are equal. Keep four digits of those.
    numbers = [each for each in expected + found if getattr(each, "is_number", False)]
    sizes = [abs(each.evalf()) for each in numbers]
    places = [3 - math.floor(math.log10(max(size, 1e-300))) for size in sizes if size.is_Float and 0 < size < 1]
    return math_verify.verify(expected, found, float_rounding=max([6, *places]), timeout_seconds=None)


def _read(text: str) -> Answer:
    text = text.replace("\N{MINUS SIGN}", "-")
    text = _delimited(_SCALED.sub(_in_digits, text))
    found = _parse(text, _LATEX, _PLAIN)
    if not found or not isinstance(found[-1], str):
        return Answer(found, found, None)
    if found == _parse(text, _LATEX):
        formula = found[-1]
        after = re.split(r"[$}]|\\[)\]]", text)[-1]
    else:
        formula, after = _formula_around(found[-1], text)
        found = found if _MONEY.fullmatch(formula) else _parse_formula(formula)
    value, unit = split_unit(formula)
    if unit is None:
        return Answer(found, found, _opening_unit(after))
    return Answer(found, _parse_formula(value), unit)


def _parse(text: str, *kinds: Any) -> list[Any]:
    """The answer's value, if it can be read, and then its text."""
    # The library's own timeouts are off: they give a score of 0, and cannot interrupt big-number arithmetic.
    return math_verify.parse(text, kinds, extraction_mode="first_match", parsing_timeout=None)


def _parse_formula(formula: str) -> list[Any]:
    return _parse(_as_latex(formula), _LATEX)


def _in_digits(scaled: re.Match[str]) -> str:
    """`1.5 million` as `1500000`."""
    number = Decimal(scaled[1].replace(",", "")) * _SCALES[scaled[2]]
    return f"{number.normalize():f}" + ("\\text{" if "{" in scaled[0] else "")


def _delimited(text: str) -> str:
    """math-verify reads LaTeX only between delimiters; outside them it would take `2\\sqrt{3}` for 2."""
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    marked = _MARKED.search(text)
    if marked and "\\boxed" not in text:
        text = marked[1].strip()
    if re.search(r"(?<!\\)\$|\\boxed|\\\(|\\\[", text):
        return text
    prose = _PROSE.search(_COMMAND.sub("+", text))
    short = _QUANTITY.fullmatch(text) and (len(text.split()) == 2 or known_unit(text.partition(" ")[2]))
    return text if prose and not (short or _PAIR.fullmatch(text)) else _as_latex(text.rstrip("."))


def _as_latex(formula: str) -> str:
    if _NUMBER.fullmatch(formula):
        return f"${Decimal(formula):f}$"
    formula = formula.strip("*")
    for symbol, latex in _SYMBOLS.items():
        formula = formula.replace(symbol, latex)
    formula = re.sub(r"(?<![\\A-Za-z])pi\b", r"\\pi ", formula)
    formula = re.sub(r"√(\d+|\w)", r"\\sqrt{\1}", formula)
    return f"${formula}$"


def _formula_around(number: str, text: str) -> tuple[str, str]:
    """The whole formula from which the library took a number, and the text after it."""
    taken = re.compile(rf"(?<![\d.]){re.escape(number.strip(' .'))}(?!\.?\d)")
    formulas = [each for each in _FORMULA.finditer(text) if taken.search(each[0].replace(",", ""))]
    if not formulas:
        return number, ""
    # As the library chooses: the first after the word "answer", or else the last.
    label = text.lower().rfind("answer")
    chosen = next((each for each in formulas if each.start() > label >= 0), formulas[-1])
    formula = _trimmed(chosen[0])
    offered = _alternatives(chosen, text)
    if any(not _equal(_parse_formula(formula), _parse_formula(other)) for other in offered if other != formula):
        return ", ".join(offered), ""
    return formula, text[chosen.end() :] if formula == chosen[0] else ""


def _trimmed(formula: str) -> str:
    """Without the sentence's punctuation, or the ending of `5th`."""
    formula = re.sub(r"(?<=\d)(st|nd|rd|th)$", "", formula.rstrip(".,;:!?"))
    return formula.removesuffix(")") if formula.count(")") > formula.count("(") else formula


def _alternatives(chosen: re.Match[str], text: str) -> list[str]:
    """The formulas that `or` joins to the chosen one, and itself. `2 or 3` is both numbers, and equals neither."""
    numbers = [each for each in _FORMULA.finditer(text) if re.search(r"\d", each[0])]
    runs = [numbers[:1]]
    for before, after in itertools.pairwise(numbers):
        link = _OR.fullmatch(text, before.end(), after.start())
        # With another unit it is said again, as in "120 minutes or 2 hours".
        if link and text.startswith(link["unit"] or "", after.end()):
            runs[-1].append(after)
        else:
            runs.append([after])
    return [_trimmed(each[0]) for run in runs if chosen.span() in map(re.Match.span, run) for each in run]


def _opening_unit(text: str) -> str | None:
    """The longest unit of measure that text starts with."""
    words = re.match(rf"\** ?({WORDS})", text)
    if not words:
        return None
    parts = words[1].split()
    units = (known_unit(" ".join(parts[:count])) for count in range(len(parts), 0, -1))
    unit = next(filter(None, units), None)
    return None if parts[0] == "in" else unit  # as in "72 in all"
