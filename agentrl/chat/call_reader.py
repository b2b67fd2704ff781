"""Read the calls in a reply. One that is broken, cut or unclear is reported, and stays in the content as text."""

import json
from dataclasses import replace
from typing import Any

from agentrl.chat.atoms import SPACE, TAG, either, pattern_of
from agentrl.chat.call_patterns import CallPatterns, Envelope
from agentrl.chat.cursor import Cursor, Match, Reading, Unreadable, ignore
from agentrl.chat.keyed_arguments import KeyedReader
from agentrl.chat.literals import LiteralReader, literal_value
from agentrl.chat.reply import OpenCall, ReplyBuilder
from agentrl.chat.syntax import ObjectArguments
from agentrl.chat.value_schema import ValueSchema
from agentrl.messages import ToolSchema

_MORE_JSON = rf'{SPACE}(?:[}}\]:]|,{SPACE}")|"'
_MORE_TEXT = r" {0,200}+[^\s<\[]"


def parameters_of(name: str, tools: list[ToolSchema]) -> ValueSchema:
    root = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    return ValueSchema([root], root)


class CallReader:
    def __init__(self, patterns: CallPatterns, cursor: Cursor, reply: ReplyBuilder, tools: list[ToolSchema]) -> None:
        self._patterns = patterns
        self._cursor = cursor
        self._reply = reply
        self._tools = tools
        # A strict tool's call has to be valid, and its grammar cannot limit an exponent.
        is_strict = any(tool["function"].get("strict") for tool in tools)
        self._notation = replace(patterns.syntax.notation, saturates=is_strict)
        self._literals = LiteralReader(cursor, self._notation)

    def read(self) -> Reading[None]:
        """Read one run of calls. The cursor is at its opening."""
        start = self._cursor.at
        call = OpenCall(self._reply)
        try:
            head: Match | None = yield from self._cursor.expect(self._patterns.first, "it names no tool")
            while head:
                yield from self._call(head, call)
                call.confirm()
                start = self._cursor.at
                call = OpenCall(self._reply)
                head = yield from self._cursor.take(self._patterns.next)
            yield from self._cursor.take(self._patterns.end)
        except Unreadable as problem:
            call.drop()
            yield from self._skip_broken(start)
            self._reply.broken_call(self._cursor.text[start : self._cursor.at], problem)

    def _call(self, head: Match, call: OpenCall) -> Reading[None]:
        patterns = self._patterns
        self._identify(head, call)
        if head.groupdict().get("whole"):
            call.write("{}")
            return
        if patterns.envelope:
            yield from self._envelope(patterns.envelope, call)
        elif patterns.keyed:
            self._announce(call)
            reader = KeyedReader(self._cursor, patterns.keyed, self._notation)
            yield from reader.arguments(parameters_of(call.name, self._tools), call.write)
        else:
            self._announce(call)
            yield from self._object(call)
        if patterns.tail:
            comma = ",?" if patterns.keyed and patterns.keyed.between.startswith(",") else ""
            tail = yield from self._cursor.expect(SPACE + comma + SPACE + patterns.tail, "it is not closed properly")
            self._identify(tail, call)
        if not patterns.has_closing_tag:
            yield from self._check_end(call)
        if not call.name:
            raise Unreadable("it names no tool")

    def _check_end(self, call: OpenCall) -> Reading[None]:
        """Without a closing tag, only what follows a call shows that it is whole."""
        cursor = self._cursor
        patterns = self._patterns
        if not (yield from cursor.peek(patterns.after_call)):
            raise Unreadable("it is not closed properly")
        if patterns.end:
            return
        could_go_on = not call.pieces[0].startswith("{") or (patterns.keyed and not patterns.tail)
        if could_go_on and (yield from cursor.peek(patterns.next)):
            return
        if (yield from cursor.peek(_MORE_TEXT if could_go_on else _MORE_JSON)):
            raise Unreadable("it goes on after its arguments")
        if could_go_on:
            yield from cursor.to_end()
            if cursor.was_cut:
                raise Unreadable("it is cut off")

    def _identify(self, found: Match, call: OpenCall) -> None:
        """Take the name and id from a call's head or tail."""
        holes = found.capturesdict()
        for name in holes.get("name", ()):
            _set_name(call, name)
        if holes.get("id"):
            call.written_id = holes["id"][-1]
        elif self._patterns.syntax.named_ids and holes.get("index"):
            call.written_id = found.string[found.start("name") - len("functions.") : found.end("index")]

    def _announce(self, call: OpenCall) -> None:
        """Announce a call before its arguments, unless its name or the model's id for it is still to come."""
        envelope = self._patterns.envelope
        awaits_id = self._patterns.has_late_id or (envelope and envelope.id_keys and not call.written_id)
        if call.name and not awaits_id:
            call.announce()

    def _object(self, call: OpenCall) -> Reading[None]:
        syntax = self._patterns.syntax
        may_be_string = isinstance(syntax.arguments, ObjectArguments) and syntax.arguments.as_string
        if may_be_string and (yield from self._cursor.peek(SPACE + '"')):
            call.write(json.dumps(literal_value((yield from self._literals.whole_value())), ensure_ascii=False))
        else:
            yield from self._literals.value(call.write)

    def _envelope(self, envelope: Envelope, call: OpenCall) -> Reading[None]:
        def member(key: str, is_inner: bool = False) -> Reading[None]:
            if key in envelope.argument_keys and not call.pieces:
                self._announce(call)
                yield from self._object(call)
            elif key in envelope.other_keys and not is_inner and (yield from self._literals.take(r"\{")):
                yield from self._literals.members(lambda inner: member(inner, is_inner=True))
            elif key in envelope.name_keys:
                _set_name(call, (yield from self._literals.whole_value()))
            elif key in envelope.other_keys - envelope.argument_keys:
                value = yield from self._literals.whole_value()
                call.written_id = value if key in envelope.id_keys else call.written_id
            else:
                raise Unreadable(f"it has {key!r:.80} beside its name and arguments")

        yield from self._literals.members(member)
        if not call.pieces:
            call.write("{}")

    def _skip_broken(self, start: int) -> Reading[None]:
        """Move to the end of a broken call, or to the next call. Calls within its values are only text."""
        cursor = self._cursor
        patterns = self._patterns
        if cursor.at == start and not (
            yield from cursor.take(either(patterns.opening_at_start, patterns.inner_opener))
        ):
            cursor.at += 1
        closer = pattern_of("".join(TAG.findall(patterns.syntax.tail or patterns.syntax.end)[-1:]))
        value = patterns.keyed.any_before if patterns.keyed and closer else ""
        marks = f"(?P<closer>{either(closer)})|(?P<value>{either(value)})|{patterns.opening}"
        found = yield from cursor.until(marks, ignore)
        if found and found["value"]:
            found = yield from cursor.until(f"(?P<closer>{closer})", ignore)
        if found and found["closer"]:
            cursor.at = found.end()
            yield from cursor.take(patterns.end)


def _set_name(call: OpenCall, name: Any) -> None:
    if not isinstance(name, str) or not name:
        raise Unreadable("it names no tool")
    if call.name not in ("", name):
        raise Unreadable("it names two tools")
    call.name = name
