"""Read replies by a transformers response template, which a user gives for a format that cannot be discovered."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from agentrl.chat.atoms import either
from agentrl.chat.call_reader import parameters_of
from agentrl.chat.cursor import Cursor, Reading, Unreadable
from agentrl.chat.habits import ARGUMENT_KEYS, NAME_KEYS
from agentrl.chat.normalise import REASONING_KEYS
from agentrl.chat.parsing import CallFormat, ReplyPatterns
from agentrl.chat.reply import OpenCall, ReplyBuilder
from agentrl.errors import ConfigError
from agentrl.messages import ToolSchema
from agentrl.private_apis.transformers import load_response_template, process_field

CALLS = "tool_calls"


class ResponseTemplate:
    def __init__(self, response_format: Any) -> None:
        try:
            self.fields = response_format["fields"]
            self._compiled = load_response_template({"start_anchor": "unused", "fields": self.fields}).fields
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ConfigError(f"response_format is not a response template with `fields`: {error}") from error

    def apply_to(self, patterns: ReplyPatterns) -> ReplyPatterns:
        """The discovered markup, with this template's thought in place of its own, and other fields left out."""
        for name, field in self._compiled.items():
            opener, closer = (anchor.pattern if anchor else "" for anchor in (field.open_re, field.close_re))
            if name in REASONING_KEYS:
                patterns = replace(patterns, thought_open=either(opener), thought_close=either(closer))
            elif name == "content":
                patterns = replace(patterns, markup=either(patterns.markup, opener, closer))
            elif name != CALLS and opener:
                patterns = replace(patterns, markup=either(patterns.markup, f"(?:{opener}).*?(?:{closer or '$'})"))
        return patterns

    def call_format(self) -> CallFormat | None:
        field = self._compiled.get(CALLS)
        if not field or not field.open_re:
            return None
        opening = either(field.open_re.pattern)
        return CallFormat(opening=opening, opening_at_start=opening, reader=partial(_TemplateCallReader, field))


class _TemplateCallReader:
    """transformers' own parser gives up on a reply at its first bad call, and accepts one that was never closed."""

    def __init__(self, field: Any, cursor: Cursor, reply: ReplyBuilder, tools: list[ToolSchema]) -> None:
        self._field = field
        self._cursor = cursor
        self._reply = reply
        self._tools = tools

    def read(self) -> Reading[None]:
        cursor = self._cursor
        field = self._field
        yield from cursor.to_end()
        opener = field.open_re.match(cursor.text, cursor.at)
        closer = field.close_re and field.close_re.search(cursor.text, opener.end())
        cursor.at = max(closer.end(), cursor.at + 1) if closer else len(cursor.text)
        try:
            if field.close_re and not closer:
                raise Unreadable("it is not closed properly")
            body = cursor.text[opener.end() : closer.start() if closer else None]
            captures = opener.groupdict() | (closer.groupdict() if closer else {})
            calls = [self._call(each) for each in _flattened(process_field(body, field, captures))]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            self._reply.broken_call(cursor.text[opener.start() : cursor.at], error.__cause__ or error)
            return
        for call in calls:
            call.confirm()

    def _call(self, fields: dict[str, Any]) -> OpenCall:
        name = _first_of(fields, NAME_KEYS, None)
        if not isinstance(name, str) or not name:
            raise Unreadable("it names no tool")
        call = OpenCall(self._reply)
        call.name = name
        call.written_id = fields.get("id")
        arguments: Any = _first_of(fields, ARGUMENT_KEYS, {})
        if self._field.content in ("xml-inline", "kv-lines") and not self._field.content_args.get("value_parser"):
            schema = parameters_of(call.name, self._tools)
            arguments = {key: schema.member(key).typed(v) if isinstance(v, str) else v for key, v in arguments.items()}
        call.write(json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        return call


def _first_of(fields: dict[str, Any], keys: tuple[str, ...], default: Any) -> Any:
    return next((fields[key] for key in keys if key in fields), default)


def _flattened(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list) and value:
        for item in value:
            yield from _flattened(item)
    elif not isinstance(value, dict):
        raise Unreadable("it must be an object with a name and arguments")
    elif isinstance(value.get("function"), dict | list):
        yield from _flattened(value["function"])
    else:
        yield value
