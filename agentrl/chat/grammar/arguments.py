"""The grammar of a call's arguments, in formats that write them one by one."""

import html
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

from agentrl.chat.atoms import TAG, pattern_of
from agentrl.chat.cursor import first_match
from agentrl.chat.grammar.lark import ANY_TEXT, Lark, quoted, regex, without
from agentrl.chat.grammar.schemas import Schema, json_rule
from agentrl.chat.syntax import KEY, ArgumentForm, KeyedArguments, Notation
from agentrl.chat.value_schema import kind_of, referred_to
from agentrl.sampling import SchemaError

MAX_CHOICES = 2000
"""Of one argument: the values of its enums, and the branches of its unions."""
MAX_STEPS = 32
"""Through references and unions, from an argument to its type."""
MAX_VISITS = 20_000
"""To the parts of one tool's schema. References can make a short schema branch without end."""

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_NOTES = ("title", "description", "default", "examples", "deprecated", "$comment", "$defs", "definitions")
_WHOLE_OBJECT_RULES = ("anyOf", "oneOf", "allOf", "enum", "const", "minProperties", "maxProperties")
_ANY_KEY = r"/[A-Za-z_]/ /[A-Za-z0-9_.-]/{0,63}"
_PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")
_APOSTROPHE = quoted("'")
_UNESCAPED = r"/[^'\\\x00-\x1f]/"
_ESCAPE = r"""/\\[\\'"nrt]/"""

_LEAP_DAY = r"(\d\d(0[48]|[2468][048]|[13579][26])|2000)-02-29"
_DATE = (
    rf"([1-9]\d{{3}}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|{_LEAP_DAY})"
)
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_CLOCK})"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,40}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = rf"{_HEX}{{1,4}}"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(\d+W|\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D|(\d+D)?T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL}){{1,4}}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,4}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-z][a-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})+",
}
"""llguidance knows these only between JSON's quotes."""


@dataclass(frozen=True)
class KeyedRules:
    lark: Lark
    syntax: KeyedArguments
    notation: Notation
    root: Schema
    """The tool's parameters."""
    _visits: Iterator[int] = field(default_factory=count)

    def arguments(self) -> str:
        """The declared arguments in their order. If none are declared, any that the schema lets through."""
        schema = self._followed(self.root)
        if unsupported := [keyword for keyword in _WHOLE_OBJECT_RULES if keyword in schema]:
            raise SchemaError(f"#: this model writes arguments one by one, so {unsupported[0]} cannot apply to all")
        others = schema.get("additionalProperties", True)
        required = schema.get("required", [])
        properties = schema.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        if not properties and others is not False and not schema.keys() & {"properties", "patternProperties"}:
            return self.any_arguments(others)

        between = self.lark.literal(self.syntax.between)
        # From the last argument back: what may follow if none has been written yet, and if one has.
        as_first = '"\\n"?'  # Some templates leave an empty line where there is no argument.
        as_later = ""
        for key, part in reversed(properties.items()):
            is_optional = key not in required
            if not self._can_write(key) and not is_optional:
                raise SchemaError(f"#/properties/{key:.100}: this model's format cannot spell that name")
            if part is not False and self._can_write(key):
                one = self._argument(key, part, f"#/properties/{key}")
                as_first = self.lark.rule(f"{one} {as_later}", *([as_first] if is_optional else []))
                as_later = self.lark.rule(f"{between} {one} {as_later}", *([as_later] if is_optional else []))
        return as_first

    def any_arguments(self, schema: Any = True) -> str:
        """Arguments in any order, each of which fits `schema`. They have a declared name, or any plain one."""
        keys: list[str | None] = [key for key in self.root.get("properties") or () if self._can_write(key)]
        if not any(KEY in form.after for form in self.syntax.forms):  # No grammar can repeat an unknown name.
            keys = [None, *(key for key in keys if key and not _PLAIN_KEY.fullmatch(key))]
        if not keys:
            return ""
        one = self.lark.rule(*(self._argument(key, schema, "#/additionalProperties") for key in keys))
        return self.lark.rule("", f"{one} ({self.lark.literal(self.syntax.between)} {one})*")

    def _can_write(self, key: str) -> bool:
        """Whether an argument of this name would be read back."""
        before = self.syntax.forms[0].before
        found = first_match(pattern_of(before), before.replace(KEY, key))
        return found is not None and found["key"] == key

    def _argument(self, key: str | None, schema: Any, path: str) -> str:
        """One argument. Without a `key`, it may have any plain name."""
        choices = list(islice(self._choices(schema, path, MAX_STEPS), MAX_CHOICES + 1))
        if not 0 < len(choices) <= MAX_CHOICES:
            raise SchemaError(f"{path}: an argument needs between 1 and {MAX_CHOICES:,} choices")
        values: dict[ArgumentForm, list[str]] = {}
        for kind, choice in choices:
            form = self._form(kind)
            named = replace(form, after=form.after.replace(KEY, key or ""))
            if spellings := self._values(named, kind, choice):
                values.setdefault(form, []).extend(spellings)
        if not values:
            raise SchemaError(f"{path}: this model writes strings bare, so they cannot hold its own tags")
        name = _ANY_KEY if key is None else self.lark.word(key)
        return self.lark.rule(
            *(f"{self.lark.filled(form.before, KEY, name)} {self.lark.rule(*each)}" for form, each in values.items())
        )

    def _form(self, kind: str) -> ArgumentForm:
        kinds = {"integer", "number"} if kind in ("integer", "number") else {kind}
        written = [form for form in self.syntax.forms if form.types]
        return next((form for form in written if kinds & set(form.types)), written[0])

    def _followed(self, schema: Any) -> Schema:
        """The schema with what it refers to merged in."""
        schema = schema if isinstance(schema, dict) else {}
        for _ in range(MAX_STEPS):
            if len(schema.get("allOf", ())) == 1:
                keyword, inner = "allOf", schema["allOf"][0]
            else:
                keyword, inner = "$ref", referred_to(schema.get("$ref"), self.root)
            if not isinstance(inner, dict):
                break
            schema = _merged(schema, keyword, inner)
        return schema

    def _choices(self, schema: Any, path: str, steps: int) -> Iterator[tuple[str, Schema]]:
        """Each JSON type that a value may have, with the schema for it. An enum gives a choice for each value."""
        schema = self._followed(schema)
        if next(self._visits) > MAX_VISITS:
            raise SchemaError(f"{path}: its unions and references branch more than {MAX_VISITS:,} times")
        if not steps or "$ref" in schema:
            raise SchemaError(f"{path}: its references do not lead to a type")
        if keyword := next((keyword for keyword in ("anyOf", "oneOf") if keyword in schema), None):
            for branch in schema[keyword]:
                if branch is not False:
                    yield from self._choices(_merged(schema, keyword, self._followed(branch)), path, steps - 1)
            return
        declared = schema.get("type", _ALL_TYPES)
        kinds = [declared] if isinstance(declared, str) else declared
        if "allOf" in schema and "string" in kinds:  # JSON's grammar can combine them, and that of bare text cannot.
            by_part = [[kind for kind, _ in self._choices(part, path, steps - 1)] for part in schema["allOf"]]
            kinds = min(by_part, key=lambda each: ("string" in each, len(set(each))), default=kinds)
            if "string" in kinds:
                raise SchemaError(f"{path}: this model writes strings bare, so allOf cannot combine their rules")
        if "enum" not in schema and "const" not in schema:
            yield from ((kind, schema | {"type": kind}) for kind in dict.fromkeys(kinds))
            return
        for value in [schema["const"]] if "const" in schema else schema["enum"]:
            kind = kind_of(value)
            if kind in kinds or (kind == "integer" and "number" in kinds):
                yield kind, {"const": value}

    def _values(self, form: ArgumentForm, kind: str, schema: Schema) -> list[str]:
        """The ways to write a value of one type, each with the markup that closes it."""
        after = self.lark.literal(form.after)
        if kind == "string" and form.value != "literal":
            return self._bare_strings("", form.after, schema, self._tags(form))
        if kind == "string" and (quote := self.notation.quote):
            return self._bare_strings(quote, quote + form.after, schema, [quote])
        if kind not in ("boolean", "null"):
            spelled = [self.lark.rule(json_rule(schema, self.root))]
            if kind == "string" and self.notation.python:
                spelled.append(self.lark.terminal(_single_quoted(schema)))
            return [f"{each} {after}" for each in spelled]
        values = [schema["const"]] if "const" in schema else _WORDS[kind]
        spellings = (json.dumps, repr) if self.notation.python or form.value == "text" else (json.dumps,)
        return [f"{self.lark.word(spell(value))} {after}" for value in values for spell in spellings]

    def _tags(self, form: ArgumentForm) -> list[str]:
        """What would end a bare string, or seem to begin another argument."""
        opener = form.before.partition(KEY)[0].strip()
        return [form.after.strip() or form.after, self.lark.first_tag(form.after).strip(), opener]

    def _bare_strings(self, before: str, after: str, schema: Schema, tags: list[str]) -> list[str]:
        """The one way to write a string that has no escapes. There is none for a constant that holds one of `tags`."""
        plain, rest = self.lark.split_plain(after)
        if "const" in schema:
            constant = html.escape(schema["const"]) if self.syntax.entities else schema["const"]
            if any(tag in constant for tag in tags if TAG.search(tag)):
                return []
            text = quoted(constant)
        else:
            terminal = _string_terminal(schema)
            has_rules = terminal != ANY_TEXT  # They would apply to an entity's spelling, not to its meaning.
            text = without([*tags, "&"] if self.syntax.entities and has_rules else tags, terminal)
        string = self.lark.terminal(f"{text} {quoted(plain)}")
        return [f"{self.lark.literal(before)} {string} {self.lark.literal(rest)}"]


def _merged(outer: Schema, keyword: str, inner: Schema) -> Schema:
    """A schema with the part that its `keyword` leads to in that keyword's place."""
    rest = {key: value for key, value in outer.items() if key != keyword and key not in _NOTES}
    if any(key in inner and inner[key] != value for key, value in rest.items()):
        return {"allOf": [rest, inner]} | {key: each[key] for each in (inner, rest) for key in each if key == "type"}
    return inner | rest


def _string_terminal(schema: Schema) -> str:
    rules = []
    if "minLength" in schema or "maxLength" in schema:
        rules.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/")
    if "format" in schema:
        rules.append(regex(_FORMATS[schema["format"]]))
    if "pattern" in schema:
        rules.append(_holding(schema["pattern"]))
    return f"({' & '.join(rules)})" if rules else ANY_TEXT


def _single_quoted(schema: Schema) -> str:
    """A string as Python writes it. One that has rules gets no escapes, since the rules would apply to those."""
    if "const" in schema:
        return quoted(repr(schema["const"]))
    terminal = _string_terminal(schema)
    body = f"({_UNESCAPED} | {_ESCAPE})*" if terminal == ANY_TEXT else f"({terminal} & {_UNESCAPED}*)"
    return f"{_APOSTROPHE} {body} {_APOSTROPHE}"


def _holding(pattern: str) -> str:
    """A schema's pattern may match anywhere in the text, unless it is anchored."""
    has_end = bool(re.search(r"(?<!\\)(\\\\)*\$\Z", pattern))
    core = (pattern[:-1] if has_end else pattern).removeprefix("^").replace("$|^", "|")
    before = "" if pattern.startswith("^") else ANY_TEXT
    after = "" if has_end else ANY_TEXT
    return f"({before} {regex(f'(?:{core})')} {after})"
