"""Describe a reply's format as the fields of a transformers response template, for a model that is exported."""

import re
from contextlib import suppress
from typing import Any

from agentrl.chat import trials
from agentrl.chat.atoms import SPACE, either, pattern_of
from agentrl.chat.habits import TEXT_CALLS
from agentrl.chat.normalise import arguments_of
from agentrl.chat.reply_format import ReplyFormat
from agentrl.chat.response_template import CALLS
from agentrl.chat.syntax import CallSyntax, KeyedArguments, ObjectArguments
from agentrl.chat.trials import TOOL_NAME, TOOLS
from agentrl.private_apis.transformers import ResponseParser

Field = dict[str, Any]

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_STRING = r'"(?:\\.|[^"\\])*+"'


def response_fields(replies: ReplyFormat) -> dict[str, Field]:
    """Calls are left out if transformers' parser cannot read back those that the template writes."""
    patterns = replies.text_parser.patterns
    fields = {
        "content": {},
        "markup": {"open_pattern": either(patterns.header, patterns.markup), "close_pattern": r"\G"},
    }
    if replies.text_parser.reasoning:
        fields["reasoning_content"] = {"open_pattern": patterns.thought_open, "close_pattern": patterns.thought_close}
    if known := replies.calls.response_template or replies.given:
        fields |= known.fields
    if syntax := replies.calls.syntax:
        head = replies.habits.head if replies.habits.opening and syntax != TEXT_CALLS else pattern_of(syntax.head)
        with_calls = fields | {CALLS: {"repeats": True} | _calls(syntax, head)}
        if _reads_back(with_calls, replies):
            return with_calls
    return fields


def _calls(syntax: CallSyntax, head: str) -> Field:
    """Each closing pattern first steps over whole values (`\\G ... \\K`), so that markup within one is only text."""
    opener = f"(?:{pattern_of(syntax.start)}{SPACE})?{head}{SPACE}"
    rest = either(pattern_of(syntax.end), pattern_of(syntax.between or ""))
    closer = f"{SPACE}{pattern_of(syntax.tail)}(?:{SPACE}{rest})?"
    arguments = syntax.arguments
    if isinstance(arguments, ObjectArguments):
        whole_object = rf'(?P<object>\{{(?:{_STRING}|[^{{}}"]|(?&object))*+\}})'
        return {
            "open_pattern": opener + pattern_of(arguments.before),
            "close_pattern": rf"\G(?:\s*{whole_object}|(?<=\}}))\K{SPACE}{pattern_of(arguments.after)}{closer}",
            "content": "json",
            "transform": _NAMED,
        }
    if quote := syntax.notation.quote:  # With the braces of its head and tail, it is JSON in other quotes.
        string = f"{re.escape(quote)}(?>.*?{re.escape(quote)})"
        return {
            "open_pattern": pattern_of(syntax.head.removesuffix("{")),
            "close_pattern": rf"\G(?:{string}|(?!{re.escape(quote)}).)*?\K{pattern_of(syntax.tail.removeprefix('}'))}",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [[quote, quote]]},
            "transform": _NAMED,
        }
    if syntax.start.endswith("[") and syntax.head.endswith("("):
        return {
            "open_pattern": rf"{pattern_of(syntax.start[:-1])}(?=\[[\w.-]+\()",
            "close_pattern": rf"""\G(?:{_STRING}|'(?:\\.|[^'\\])*+'|[^"'])*?(?<=\)\])\K{pattern_of(syntax.end[1:])}""",
            "content": "python-call-list",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
            "transform_each": True,
            "repeats": False,
        }
    argument = _argument(arguments)
    return {
        "open_pattern": opener.removesuffix(SPACE),
        "close_pattern": rf"\G(?>{SPACE}(?:{pattern_of(arguments.between)})?{SPACE}{argument})*+\K{closer}",
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": _NAMED,
    }


def _argument(arguments: KeyedArguments) -> str:
    """A pattern for one argument. transformers gives its text a type by the tool's schema."""
    patterns = []
    for form in sorted(arguments.forms, key=lambda form: -len(form.before)):
        newline = r"\n?" if form.before.endswith("\n") else ""
        if form.after.strip():
            patterns.append(f"{pattern_of(form.before)}{newline}(?P<value>.*?){newline}{pattern_of(form.after)}")
    return either(*patterns)


def _reads_back(fields: dict[str, Field], replies: ReplyFormat) -> bool:
    reply = trials.exchange(trials.ARGUMENT)[0]
    with suppress(ValueError, KeyError):  # Older versions lack some of the content parsers.
        parser = ResponseParser({"start_anchor": "unused", "fields": fields}, prefix="", tools=TOOLS)
        parser.feed(replies.written(reply))
        found = [call["function"] for call in parser.finalize()[0][CALLS]]
        return found == [{"name": TOOL_NAME, "arguments": arguments_of(call)} for call in reply["tool_calls"]]
    return False
