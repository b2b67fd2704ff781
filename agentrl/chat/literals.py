"""Read a value in JSON, or in a notation like it, and pass it on as JSON text while it is being written."""

import json
import math
import re
import sys
from collections.abc import Callable
from typing import Any

from agentrl.chat.atoms import either
from agentrl.chat.cursor import Cursor, Emit, Reading, Unreadable, ignore
from agentrl.chat.normalise import well_formed
from agentrl.chat.syntax import Notation

MAX_DEPTH = 100
PYTHON = Notation(python=True)

_NUMBER = r"-?(?:0|[1-9][0-9]{0,999})(?:\.[0-9]{1,999})?(?:[eE][+-]?[0-9]{1,999})?"
_WORDS = {"true": "true", "false": "false", "null": "null"}
_PYTHON_WORDS = _WORDS | {"True": "true", "False": "false", "None": "null"}
_ESCAPE = r'\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]'
_PYTHON_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|[0-3]?[0-7]{1,2}|['av\n])"
_BARE_KEY = r"[^\s:,{}\[\]<\"'][^\n:,{}\[\]<]{0,199}"


def json_string(text: str) -> str:
    return json.dumps(well_formed(text), ensure_ascii=False)


def string_pieces(emit: Emit) -> Emit:
    """Takes pieces of a string, and passes on each as it is spelled within a JSON string."""
    return lambda piece: emit(json_string(piece)[1:-1])


def literal_value(text: str, notation: Notation = PYTHON) -> Any:
    """The value that all of `text` spells in JSON or Python. Raises Unreadable if it spells none."""
    cursor = Cursor(text, finished=True)
    pieces: list[str] = []
    list(LiteralReader(cursor, notation).value(pieces.append))
    if text[cursor.at :].strip():
        raise Unreadable("text follows the value")
    return json.loads("".join(pieces))


class LiteralReader:
    def __init__(self, cursor: Cursor, notation: Notation) -> None:
        self._cursor = cursor
        self._notation = notation
        self._words = _PYTHON_WORDS if notation.python else _WORDS
        self._quotes = either(re.escape(notation.quote), "'''|\"\"\"|'" if notation.python else "", '"')
        self._start = either(self._quotes, r"[\[{(]" if notation.python else r"[\[{]", _NUMBER, *self._words)

    def value(self, emit: Emit, depth: int = 0) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise Unreadable(f"its values are nested more than {MAX_DEPTH} deep")
        start = yield from self._expect(self._start, "a value")
        if start == "{":
            yield from self._object(emit, depth)
        elif start in ("[", "("):
            yield from self._list(start, emit, depth)
        elif start in self._words:
            emit(self._words[start])
        elif start[-1].isdigit():
            emit(_number(start, self._notation))
        else:
            emit('"')
            yield from self._string(start, string_pieces(emit))
            emit('"')

    def whole_value(self) -> Reading[Any]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return json.loads("".join(pieces))

    def members(self, read_value: Callable[[str], Reading[None]]) -> Reading[None]:
        """Read an object whose `{` has been taken. `read_value` gets each key, and reads what follows it."""
        keys: set[str] = set()
        while (yield from self._has_more("}", len(keys))):
            key = yield from self._key()
            if key in keys:
                raise Unreadable(f"it gives {key!r:.80} twice")
            keys.add(key)
            yield from self._expect(":", "a colon")
            yield from read_value(key)

    def take(self, pattern: str) -> Reading[str]:
        """Step over any spaces, and over `pattern` if it comes next. Returns the text that matched."""
        yield from self._cursor.until(r"\S", ignore)
        found = yield from self._cursor.take(pattern)
        return found[0] if found else ""

    def _expect(self, pattern: str, what: str) -> Reading[str]:
        if found := (yield from self.take(pattern)):
            return found
        ended = self._cursor.at == len(self._cursor.text)
        raise Unreadable("it is not closed properly" if ended else f"{what} is missing or misspelled")

    def _has_more(self, closer: str, count: int) -> Reading[bool]:
        """Step over the comma before another item, or over the closing bracket."""
        if (yield from self.take(re.escape(closer))):
            return False
        if count:
            yield from self._expect(",", f"a comma or {closer}")
            return not (self._notation.python and (yield from self.take(re.escape(closer))))
        return True

    def _object(self, emit: Emit, depth: int) -> Reading[None]:
        separator = ""

        def member(key: str) -> Reading[None]:
            nonlocal separator
            emit(f"{separator}{json_string(key)}: ")
            separator = ", "
            yield from self.value(emit, depth + 1)

        emit("{")
        yield from self.members(member)
        emit("}")

    def _list(self, opener: str, emit: Emit, depth: int) -> Reading[None]:
        emit("[")
        count = 0
        while (yield from self._has_more("]" if opener == "[" else ")", count)):
            emit(", " if count else "")
            yield from self.value(emit, depth + 1)
            count += 1
            if opener == "(" and count == 1 and (yield from self.take(r"\)")):
                raise Unreadable("one value in round brackets is not a list")
        emit("]")

    def _key(self) -> Reading[str]:
        if quote := (yield from self.take(self._quotes)):
            pieces: list[str] = []
            yield from self._string(quote, pieces.append)
            return well_formed("".join(pieces))
        return (yield from self._expect(_BARE_KEY if self._notation.quote else either(), "a key")).strip()

    def _string(self, quote: str, emit: Emit) -> Reading[None]:
        """Read a string whose opening quote has been taken."""
        escapes = "" if quote == self._notation.quote else r"\\" if self._notation.python else r"[\\\x00-\x1f]"
        while found := (yield from self._cursor.until(either(re.escape(quote), escapes), emit)):
            if found[0] == quote:
                self._cursor.at = found.end()
                return
            emit((yield from self._escape()))
        raise Unreadable("it is not closed properly")

    def _escape(self) -> Reading[str]:
        if found := (yield from self._cursor.take(_ESCAPE)):
            return json.loads(f'"{found[0]}"')
        if not self._notation.python:
            raise Unreadable("a string has a line break, or an escape, that JSON does not allow")
        if found := (yield from self._cursor.take(_PYTHON_ESCAPE)):
            return found[0].encode().decode("unicode_escape")
        self._cursor.at += 1
        return "\\"  # Python keeps a backslash that escapes nothing, as in '\d'.


def _number(text: str, notation: Notation) -> str:
    number = json.loads(text)
    if isinstance(number, float) and math.isinf(number):
        if not notation.saturates:
            raise Unreadable(f"the number {text:.80} is too large")
        number = math.copysign(sys.float_info.max, number)
    return json.dumps(number)
