"""Read a reply's content, reasoning and calls with transformers' response parser.

That parser gives up on the whole reply at the first bad call, and accepts one that was never closed. So it is asked
only to split the reply, and each call is then read alone.
"""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from agentrl.chat.capabilities import short_id
from agentrl.chat.formats import Fields
from agentrl.chat.normalise import REASONING_KEYS, plain_message
from agentrl.messages import Message, ToolSchema
from agentrl.private_apis.transformers import ResponseParser, load_response_template, process_field

CALLS = "tool_calls"
_JSON_WORDS = {"true": True, "false": False, "null": None}


@dataclass(kw_only=True)
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """Each has `name` and `arguments` (JSON text), and `id` where the model wrote one."""
    malformed: list[str] = field(default_factory=list)

    def message(self, id_seed: object) -> Message:
        """The reply as a plain message. A call keeps an id that the model wrote, since its result must quote that."""
        calls: dict[str, dict[str, Any]] = {}
        for call in self.calls:
            call_id = call["id"]
            if not (isinstance(call_id, str) and re.fullmatch(r"[\w:.-]{1,64}", call_id)) or call_id in calls:
                call_id = short_id(id_seed, len(calls))
            calls[call_id] = {"id": call_id, "function": call}
        reply = {"content": self.content, "reasoning_content": self.reasoning, "tool_calls": list(calls.values())}
        return plain_message({"role": "assistant", **reply})


class ReplyParser:
    def __init__(self, fields: Fields, *, strip: bool = True) -> None:
        self.fields = fields if "content" in fields else {"content": {}} | fields
        self.strip = strip
        self._is_python = self.fields.get(CALLS, {}).get("content") == "python-call-list"
        whole = self.fields | ({CALLS: self.fields[CALLS] | {"content": "text"}} if self._is_python else {})
        self._compiled = _load(whole).fields
        self._splitter = _load({name: _as_text(compiled) for name, compiled in self._compiled.items()})
        self.reasoning = next((self._compiled[key] for key in REASONING_KEYS if key in self._compiled), None)

    def opened_by(self, prompt: str) -> str:
        """The end of `prompt` where that opens a part of the reply, as `<think>` does. Parse it with the reply."""
        end = prompt[-200:]
        openers = (f.open_re for name, f in self._compiled.items() if f.open_re and name != CALLS)
        found = (match for opener in openers for match in opener.finditer(end))
        return next((end[match.start() :] for match in found if not end[match.end() :].strip()), "")

    def splitter(self) -> Any:
        """transformers' streaming parser, with every field read as text."""
        return ResponseParser(self._splitter, prefix="")

    def parse(self, text: str, tools: list[ToolSchema], stop_token: str = "") -> Parsed:
        """A call that cannot be read is described in `malformed`, and stays in the content as the model wrote it."""
        parsed = Parsed()
        splitter = self.splitter()
        cursor = 0
        for event in splitter.feed(text) + splitter.finalize()[1]:
            if event["type"] != "region_close":
                continue
            opener, body = event["value"].get("opener", ""), event["value"]["body"]
            start = text.find(opener + body, cursor)
            cursor = start + len(opener + body)
            if event["field"] == "content":
                parsed.content += body
            elif event["field"] in REASONING_KEYS:
                parsed.reasoning += body
            elif event["field"] == CALLS:
                self._read_call(text + stop_token, start, len(text), tools, parsed)
        parsed.reasoning = parsed.reasoning.strip()
        parsed.content = parsed.content.strip() if self.strip else parsed.content
        return parsed

    def _read_call(self, text: str, start: int, end: int, tools: list[ToolSchema], parsed: Parsed) -> None:
        spec = self._compiled[CALLS]
        opener = spec.open_re.match(text, start)
        closer = spec.close_re and (spec.close_re.search(text, opener.end(), end) or spec.close_re.search(text, start))
        body = text[opener.end() : closer.start() if closer else end]
        try:
            if spec.close_re and not closer:
                raise ValueError("it is not closed properly")
            captures = opener.groupdict() | (closer.groupdict() if closer else {})
            value = _python_calls(body) if self._is_python else process_field(body, spec, captures)
            untyped = spec.content in ("xml-inline", "kv-lines") and not spec.content_args.get("value_parser")
            parsed.calls += [_checked(call, tools if untyped else []) for call in _flattened(value)]
        except (ValueError, KeyError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            written = text[start : min(closer.end(), end) if closer else end]
            parsed.malformed.append(
                f"cannot read the tool call {written.strip():.200}: {error.__cause__ or error!s:.200}"
            )
            parsed.content += written


def _load(fields: Fields) -> Any:
    return load_response_template({"start_anchor": "unused, as the prompt is never passed", "fields": fields})


def _as_text(compiled: Any) -> dict[str, Any]:
    spec: dict[str, Any] = {"content_args": {"strip": False}, "transform": {"body": "{content}"}}
    if compiled.open_re:
        spec["open_pattern"] = f"(?P<opener>{compiled.open_re.pattern})"
        spec["transform"]["opener"] = "{opener}"
    return spec | ({"close_pattern": compiled.close_re.pattern} if compiled.close_re else {})


def _flattened(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list) and value:
        for item in value:
            yield from _flattened(item)
    elif not isinstance(value, dict):
        raise ValueError("it must be an object with a name and arguments")
    elif isinstance(value.get("function"), dict | list):
        yield from _flattened(value["function"])
    else:
        yield value


def _checked(call: dict[str, Any], tools: list[ToolSchema]) -> dict[str, Any]:
    """`tools` gives types to arguments that were all written as bare text."""
    name = call.get("name", call.get("tool_name"))
    if not isinstance(name, str) or not name:
        raise ValueError("it names no tool")
    arguments: Any = next((call[key] for key in ("arguments", "parameters", "args", "input") if key in call), {})
    if function := next((tool["function"] for tool in tools if tool["function"]["name"] == name), None):
        schemas = (function.get("parameters") or {}).get("properties") or {}
        arguments = {key: _typed(text, schemas.get(key)) for key, text in arguments.items()}
    return {"id": call.get("id"), "name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}


def _types(schema: Any) -> list[str]:
    if not isinstance(schema, dict):
        return []
    own = schema.get("type", [])
    choices = [*schema.get("anyOf", []), *schema.get("oneOf", [])]
    return ([own] if isinstance(own, str) else list(own)) + [kind for choice in choices for kind in _types(choice)]


def _typed(text: str, schema: Any) -> Any:
    types = _types(schema)
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    for read in (json.loads, ast.literal_eval):  # Templates write True as well as true.
        try:
            return read(text.strip())
        except (ValueError, SyntaxError):
            continue
    return text


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _python_calls(text: str) -> list[dict[str, Any]]:
    """`[f(a=1), g()]`, or one call on each line. Nothing is evaluated. transformers 5.17 has no such parser."""
    calls = []
    for statement in ast.parse(text.strip()).body:
        value = statement.value if isinstance(statement, ast.Expr) else statement
        for node in value.elts if isinstance(value, ast.List) else [value]:
            stem = ""
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):  # A name with hyphens.
                stem = ast.unparse(node.left).replace(" ", "") + "-"
                node = node.right
            if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
                raise ValueError("it must be a call with keyword arguments only")
            arguments = {keyword.arg: ast.literal_eval(_JsonWords().visit(keyword.value)) for keyword in node.keywords}
            calls.append({"name": stem + ast.unparse(node.func), "arguments": arguments})
    return calls
