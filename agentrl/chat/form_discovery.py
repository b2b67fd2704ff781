"""Find the forms in which a template writes one argument, by having it write a value of each type."""

import html
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from agentrl.chat.atoms import is_tag
from agentrl.chat.cursor import Unreadable
from agentrl.chat.literals import PYTHON, literal_value
from agentrl.chat.syntax import KEY, ArgumentForm, KeyedArguments, Notation
from agentrl.chat.trials import ARGUMENT, AWKWARD

KEY_WORD = "zq7key"
NUMBER = 7319
_SAMPLES: dict[str, tuple[Any, str]] = {
    "integer": (NUMBER, f"{NUMBER}"),
    "number": (NUMBER + 0.5, rf"{NUMBER}\.5"),
    "boolean": (True, "true|True"),
    "null": (None, "null|None"),
    "array": ([NUMBER], rf"\[\s*{NUMBER}\s*\]"),
    "object": ({"a": NUMBER}, rf"\{{[^{{}}]*{NUMBER}\s*\}}"),
}
"""A value of each type but strings, and a pattern for how it may be written."""

Around = tuple[str, str]


def discover_forms(write: Callable[[Any], str]) -> tuple[KeyedArguments, Notation]:
    """`write` gives the template's text for one argument. Raises ValueError if that cannot be understood."""
    others: dict[Around, list[str]] = {}
    for kind, (value, pattern) in _SAMPLES.items():
        if around := _around(write(value), pattern):
            others.setdefault(around, []).append(kind)
    number = _around(write(NUMBER), f"{NUMBER}")
    string = _around(write(ARGUMENT), ARGUMENT)
    if not number or not string:
        raise ValueError("the template does not show an argument's value")
    awkward = write(AWKWARD)
    bare = _around(awkward, re.escape(AWKWARD))
    entities = not bare and AWKWARD in html.unescape(awkward)
    if not bare and not entities and not _is_literal(awkward, number):
        raise ValueError("the template escapes strings in a way of its own")

    forms = []
    if string == number:
        forms.append(_form(string, "text", "string", *others.pop(number)))
    elif bare or entities:
        forms.append(_form(string, "string", "string"))
    else:
        others[number].append("string")
    if bare and bare != string:  # As in CDATA, which is used only where it is needed.
        forms.append(_form(bare, "string", "string"))
    forms += [_form(around, "literal", *kinds) for around, kinds in others.items()]
    quote = string[0].removeprefix(number[0])
    notation = replace(PYTHON, quote=quote) if is_tag(quote) and string[1].startswith(quote) else PYTHON
    item_key = "" if any("array" in form.types for form in forms) else _item_key(write([NUMBER]), number)
    return KeyedArguments(forms=(*forms, *_unmarked(forms)), item_key=item_key, entities=entities), notation


def _around(text: str, value: str) -> Around | None:
    """What `text` has on each side of a value. A mark of its type, which comes first, may be spelled the same."""
    found = re.fullmatch(f"(.*{KEY}.*)(?:{value})(.*)", text, re.DOTALL)
    return (found[1], found[2]) if found else None


def _form(around: Around, value: Literal["text", "string", "literal"], *types: str) -> ArgumentForm:
    return ArgumentForm(before=around[0], after=around[1], value=value, types=types)


def _is_literal(text: str, around: Around) -> bool:
    with suppress(Unreadable):
        return literal_value(text.removeprefix(around[0]).removesuffix(around[1])) == AWKWARD
    return False


def _item_key(text: str, around: Around) -> str:
    before, after = (re.escape(part) for part in around)
    found = re.match(before + before.replace(KEY, r"(\w+)") + f"{NUMBER}" + after.replace(KEY, r"\1"), text)
    return found[1] if found else ""


def _unmarked(forms: list[ArgumentForm]) -> list[ArgumentForm]:
    """Forms that models use too: without the mark of a type, or without quotes that the template puts on any value."""
    first = forms[0]
    if first.value == "string" and (plain := re.sub(r' \w+="\w+"', "", first.before)) != first.before:
        return [ArgumentForm(before=plain, after=first.after, value="text")]
    if first.value == "text" and first.after and first.before.endswith(first.after) and first.after.strip():
        return [ArgumentForm(before=first.before.removesuffix(first.after), after="", value="literal")]
    return []
