"""Read arguments that are written one by one: between tags, or as in a Python call.

Bare text has no escapes, so markup within it is taken for text only where no other reading is possible.
"""

import html
import json
import re
from dataclasses import dataclass
from typing import Self

from agentrl.chat.atoms import NEVER, SPACE, TAG, atoms, either, is_tag, pattern_of
from agentrl.chat.cursor import Cursor, Emit, Match, Reading, Unreadable, first_match
from agentrl.chat.literals import MAX_DEPTH, LiteralReader, json_string, string_pieces
from agentrl.chat.syntax import KEY, ArgumentForm, KeyedArguments, Notation
from agentrl.chat.value_schema import ValueSchema


@dataclass(frozen=True, kw_only=True)
class _Form:
    """An `ArgumentForm` as patterns."""

    literal: ArgumentForm
    before: str
    after: str
    opener: str
    """Within bare text, this opens a nested argument, which must be closed before the text can be."""
    opens_with_tag: bool
    """Else it opens with a quote, or with CDATA, within which the other forms' tags are only text."""
    namesake: str
    """A tag of other XML that `after` may close too, as `<parameter>` beside `<parameter=KEY>`."""

    @classmethod
    def of(cls, form: ArgumentForm) -> Self:
        bare = form.value != "literal"
        space_before = form.before[len(form.before.rstrip()) :] if bare else ""
        space_after = form.after[: -len(form.after.lstrip())] if bare else ""
        last = atoms(form.before.rstrip())[-1]
        nests = bool(TAG.search(form.before)) and last != form.after.strip()
        name = re.fullmatch(r"</([^<>]+)>", form.after.strip())
        return cls(
            literal=form,
            before=f"{pattern_of(form.before)}(?:{re.escape(space_before)})?",
            after=f"(?:{re.escape(space_after)})?{pattern_of(form.after)}",
            opener=pattern_of(last if is_tag(last) and last[1:-1] != KEY else form.before) if nests else NEVER,
            opens_with_tag=nests and is_tag(last),
            namesake=rf"<{re.escape(name[1])}[\s>]" if name else NEVER,
        )


class KeyedPatterns:
    def __init__(self, syntax: KeyedArguments, tail: str, after_call: str, next_call: str) -> None:
        """`tail` is the pattern for what follows the last argument, and `after_call` for what must follow that."""
        self.syntax = syntax
        self.forms = [_Form.of(form) for form in sorted(syntax.forms, key=lambda form: -len(form.before))]
        self.any_before = either(*(pattern_of(form.before) for form in syntax.forms))
        self.is_like_python = any(not form.after and form.before.endswith("=") for form in syntax.forms)
        self.between = pattern_of(syntax.between) or (",?" if self.is_like_python else "")
        self.next_argument = f"{SPACE}{self.between}{SPACE}{self.any_before}"
        self.after_value = either(self.next_argument, SPACE + tail + after_call)
        self.any_later_value = either(self.next_argument, tail + next_call + SPACE + self.any_before)
        self.any_opener = either(*(form.opener for form in self.forms))
        self.any_tag = either(*map(pattern_of, TAG.findall(syntax.between + syntax.forms[0].before)))
        self.any_after = either(*(form.after for form in self.forms))


class KeyedReader:
    def __init__(self, cursor: Cursor, patterns: KeyedPatterns, notation: Notation) -> None:
        self._cursor = cursor
        self._patterns = patterns
        self._notation = notation
        self._literals = LiteralReader(cursor, notation)

    def arguments(self, schema: ValueSchema, emit: Emit, depth: int = 0) -> Reading[None]:
        """Read as many arguments as follow, as one JSON object."""
        keys: set[str] = set()
        emit("{")
        while opened := (yield from self._open(is_first=not keys)):
            form, key = opened
            if key in keys:
                raise Unreadable(f"it gives {key!r:.80} twice")
            emit(f"{', ' if keys else ''}{json_string(key)}: ")
            keys.add(key)
            yield from self._value(form, key, schema.member(key), emit, depth, schema.keys)
        emit("}")

    def _open(self, *, is_first: bool) -> Reading[tuple[_Form, str] | None]:
        between = "" if is_first else self._patterns.between + SPACE
        for form in self._patterns.forms:
            if found := (yield from self._cursor.take(SPACE + between + form.before)):
                return form, found["key"]
        return None

    def _value(
        self, form: _Form, key: str, schema: ValueSchema, emit: Emit, depth: int, siblings: set[str]
    ) -> Reading[None]:
        if self._patterns.syntax.item_key and (yield from self._cursor.peek(self._patterns.next_argument)):
            yield from self._nested(schema, emit, depth + 1)
        elif form.literal.value == "literal" or (yield from self._is_quoted(form)):
            yield from self._literals.value(emit)
        else:
            value = _BareValue(None if form.literal.value == "string" else schema, self._patterns.syntax, emit)
            yield from self._bare_text(form, key, value.add, depth, siblings)
            value.close(self._notation)
        closer = yield from self._cursor.take(SPACE + form.after if form.literal.after else "")
        if not closer or not _is_for(closer, key):
            raise Unreadable(f"the value of {key!r:.80} is not closed properly")

    def _is_quoted(self, form: _Form) -> Reading[bool]:
        """Models put quotes on a string in a Python call, even where their template leaves them out."""
        may_be = self._patterns.is_like_python and not form.literal.after
        return may_be and bool((yield from self._cursor.peek("[\"']")))

    def _nested(self, schema: ValueSchema, emit: Emit, depth: int) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise Unreadable(f"its values are nested more than {MAX_DEPTH} deep")
        item_key = self._patterns.syntax.item_key
        first = yield from self._cursor.peek(self._patterns.next_argument)
        if not first or first["key"] != item_key or item_key in schema.keys:
            yield from self.arguments(schema, emit, depth)
            return
        count = 0
        while opened := (yield from self._open(is_first=not count)):
            if opened[1] != item_key:
                raise Unreadable("a list has both items and keys")
            emit(", " if count else "[")
            yield from self._value(opened[0], item_key, schema.item(count), emit, depth, set())
            count += 1
        emit("]")

    def _bare_text(self, form: _Form, key: str, emit: Emit, depth: int, siblings: set[str]) -> Reading[None]:
        """Read up to the closer that ends this value."""
        cursor = self._cursor
        after_value = either(self._patterns.after_value, SPACE + self._patterns.any_after if depth else "")
        if not form.literal.after.strip():
            found = yield from cursor.until(f"(?P<end>{after_value})|{self._patterns.any_tag}", emit)
            if found and found["end"] is None:
                raise Unreadable(f"it is unclear where the value of {key!r:.80} ends")
            return
        nested = namesakes = 0
        stray = False
        opener = self._patterns.any_opener if form.opens_with_tag else form.opener
        marks = f"(?P<closer>{form.after})|(?P<opener>{opener})|(?P<namesake>{form.namesake})"
        while found := (yield from cursor.until(marks, emit)):
            cursor.at = found.end()
            if form.literal.before.strip() == f"<{KEY}>" and found["key"] not in (key, *siblings):
                pass  # Any tag has this form, so one that names no argument is text.
            elif found["opener"] and stray:
                break
            elif found["opener"]:
                nested += 1
            elif found["namesake"]:
                namesakes += 1
            elif nested:
                nested -= 1
            elif following := (yield from cursor.peek(after_value)):
                if not TAG.search(form.literal.after) and siblings and following["key"] not in (None, *siblings):
                    break  # As likely code within the string, such as print('a', end=''), as an unknown argument.
                cursor.at = found.start()
                return
            elif namesakes:
                namesakes -= 1
            elif (yield from self._is_damage(form, found)):
                break
            else:
                stray = True
            emit(found[0])
        raise Unreadable(f"it is unclear where the value of {key!r:.80} ends")

    def _is_damage(self, form: _Form, closer: Match) -> Reading[bool]:
        """Whether a closer that no argument follows is part of a broken call, and not a mention within the text."""
        if not TAG.search(form.literal.after):
            # A quote that was not closed would take the next argument's opening quote for text.
            recent = self._cursor.text[max(closer.start() - 200, 0) : closer.end()]
            return bool(first_match(self._patterns.any_later_value + r"\Z", recent))
        has_escape = form.literal.value == "text" and any(f.literal.value == "string" for f in self._patterns.forms)
        # Where one tag directly after a closer opens an argument, losing that tag leaves just such a text.
        if form.opener == NEVER or has_escape or self._patterns.syntax.entities or is_tag(form.literal.before):
            return True
        markup = re.escape(form.literal.before.lstrip()[0])
        return bool((yield from self._cursor.peek(rf"\n|{markup}|[^<>\s]{{0,40}}(?:[=\s][^<>\n]{{0,200}})?>")))


def _is_for(closer: Match, key: str) -> bool:
    return closer.groupdict().get("key") in (None, key)


class _BareValue:
    """Passes bare text on as a JSON string as soon as it is sure to be one. Any other value is typed at its end."""

    def __init__(self, schema: ValueSchema | None, syntax: KeyedArguments, emit: Emit) -> None:
        self._schema = schema or ValueSchema([], None)
        self._syntax = syntax
        self._emit = emit
        self._held: list[str] = []
        self._is_string = False

    def add(self, text: str) -> None:
        self._held.append(text)
        if not self._is_string and not self._syntax.entities and self._schema.is_string("".join(self._held[:5])):
            self._is_string = True
            self._emit('"')
        if self._is_string:
            string_pieces(self._emit)("".join(self._held))
            self._held.clear()

    def close(self, notation: Notation) -> None:
        if self._is_string:
            self._emit('"')
            return
        text = "".join(self._held)
        if self._syntax.entities:
            text = html.unescape(text)
        if self._syntax.item_key and not text and "string" not in self._schema.kinds:  # No items, or no members.
            text = "[]" if "array" in self._schema.kinds else "{}" if "object" in self._schema.kinds else ""
        self._emit(json.dumps(self._schema.typed(text, notation), ensure_ascii=False))
