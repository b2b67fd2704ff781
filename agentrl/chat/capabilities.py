"""Reshape plain messages into what one template can render."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from agentrl.chat.normalise import arguments_of, as_shown, joined
from agentrl.messages import INSTRUCTING_ROLES, Message, ToolSchema
from agentrl.sampling import derive_seed


@dataclass(kw_only=True)
class Capabilities:
    """What a template accepts, as found by trying it. The defaults leave a conversation as it is."""

    text_content: bool = True
    """Else content must be a list of parts."""
    system_role: bool = True
    developer_role: bool = True
    late_system: bool = True
    """Whether a system message may follow another message. Else those at the start are joined, and others demoted."""
    repeated_roles: bool = True
    needs_reasoning: bool = False
    """Whether every reply must have a field for its thought, if only an empty one."""
    needs_tools: bool = False
    """Whether it must be given a list of tools, if only an empty one."""
    calls: Literal["dict", "json", "text"] = "dict"
    """How the template takes a call's arguments. With `text` it knows no calls, and the built-in format is used."""
    lists_tools: bool = True
    any_call_id: bool = True
    """Else an id must be nine letters and digits."""
    named_ids: bool = False
    """Whether a call's id is all that shows its tool, so that it must be `functions.NAME:NUMBER`, as for Kimi K2."""
    parallel_calls: bool = True
    lone_results: bool = True
    """Whether a tool message may follow a reply that made no call."""
    result_images: bool = True

    def reshape(self, messages: list[Message], tools: list[ToolSchema]) -> list[Message]:
        """Plain messages that say the same, using only what the template accepts."""
        shaped = [message for head, results in _exchanges(messages) for message in self._exchange(head, results)]
        if not self.developer_role:
            shaped = [{**m, "role": "system"} if m["role"] == "developer" else m for m in shaped]
        if not self.late_system:
            shaped = _one_system_message(shaped)
        if tools and not self.lists_tools:
            listing = _text_listing(tools) if self.calls == "text" else _json_listing(tools)
            system = [shaped.pop(0)["content"], "\n"] if shaped[0]["role"] == "system" else []
            shaped.insert(0, {"role": "system", "content": joined(*system, listing)})
        result: list[Message] = []
        for message in shaped:
            demoted = bool(result) and result[-1]["role"] == "system" and not self.system_role
            repeated = bool(result) and result[-1]["role"] == message["role"] == "user" and not self.repeated_roles
            if repeated or (demoted and message["role"] in ("system", "user")):
                message = {**message, "content": joined(result.pop()["content"], "\n\n", message["content"])}
            result.append(message)
        return [{**m, "role": "user"} if m["role"] == "system" and not self.system_role else m for m in result]

    def template_input(self, message: Message) -> Message:
        """A reshaped message, with the keys and types that the template reads."""
        message = dict(message)
        content = message["content"]
        if isinstance(content, list):
            message["content"] = [part if "text" in part else {"type": "image"} for part in content]
        elif not self.text_content:
            message["content"] = [{"type": "text", "text": content}]
        if self.needs_reasoning and message["role"] == "assistant":
            message.setdefault("reasoning_content", "")
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning"] = message["reasoning_content"]
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if "tool_call_id" in message:
            message["tool_call_id"] = self._call_id(message["tool_call_id"])
        return message

    def _exchange(self, head: Message, results: list[Message]) -> list[Message]:
        calls = head.get("tool_calls", [])
        order = {call["id"]: position for position, call in enumerate(calls)}
        results = sorted(results, key=lambda result: order.get(result.get("tool_call_id"), len(order)))
        if self.named_ids and calls:
            ids = {call["id"]: _named_id(call, position) for position, call in enumerate(calls)}
            calls = [{**call, "id": ids[call["id"]]} for call in calls]
            head = {**head, "tool_calls": calls}
            results = [
                {**r, "tool_call_id": ids[r["tool_call_id"]]} if r.get("tool_call_id") in ids else r for r in results
            ]
        if self.calls == "text" or not (calls or self.lone_results):
            if calls:
                lines = [f"CALL {call['function']['name']} {_json(arguments_of(call))}" for call in calls]
                content = joined(head["content"], "\n" if head["content"] else "", "\n".join(lines))
                head = {key: value for key, value in head.items() if key != "tool_calls"} | {"content": content}
            pieces = [piece for result in results for piece in ("\n", "RESULT ", result["content"])]
            return [head, {"role": "user", "content": joined(*pieces[1:])}] if results else [head]
        shown: list[Message] = []
        if not self.result_images and any(map(_has_image, results)):
            shown = [{"role": "user", "content": joined(*(r["content"] for r in results if _has_image(r)))}]
            results = [{**r, "content": "See the next message."} if _has_image(r) else r for r in results]
        if self.parallel_calls or len(calls) < 2 or len(results) < len(calls):
            return [head, *results, *shown]
        heads = [head, *[{"role": "assistant", "content": ""}] * (len(calls) - 1)]
        pairs = [[{**h, "tool_calls": [call]}, r] for h, call, r in zip(heads, calls, results, strict=False)]
        return [*(message for pair in pairs for message in pair), *results[len(calls) :], *shown]

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = arguments_of(call)
        if self.calls == "json":
            arguments = _json(arguments)
        elif not isinstance(arguments, dict):
            arguments = {"arguments": arguments}  # Templates iterate over the keys.
        return {**call, "id": self._call_id(call["id"]), "function": {**call["function"], "arguments": arguments}}

    def _call_id(self, call_id: str) -> str:
        return call_id if self.any_call_id or re.fullmatch("[A-Za-z0-9]{9}", call_id) else short_id(call_id)


def short_id(*parts: object) -> str:
    """A call id in the one form that every template accepts."""
    return f"c{derive_seed(*parts) % 16**8:08x}"


def _named_id(call: dict[str, Any], position: int) -> str:
    stem = f"functions.{call['function']['name']}:"
    return call["id"] if call["id"].startswith(stem) else f"{stem}{position}"


def _one_system_message(messages: list[Message]) -> list[Message]:
    """Join the instructions at the start. Later ones become user turns, so that what came before stays as it was."""
    shaped: list[Message] = []
    for message in messages:
        if message["role"] not in INSTRUCTING_ROLES or not shaped:
            shaped.append(message)
        elif shaped[-1]["role"] in INSTRUCTING_ROLES:
            shaped[-1] = {**shaped[-1], "content": joined(shaped[-1]["content"], "\n\n", message["content"])}
        else:
            shaped.append({**message, "role": "user"})
    return shaped


def _exchanges(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the tool messages that follow it."""
    exchanges: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and exchanges:
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges


def _has_image(message: Message) -> bool:
    return isinstance(message["content"], list)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json_listing(tools: list[ToolSchema]) -> str:
    return "\n".join(["Tools:", *(_json(tool["function"]) for tool in as_shown(tools))])


def _text_listing(tools: list[ToolSchema]) -> str:
    """Each tool as the line that calls it. Small models copy what they see, and every token here costs time."""
    lines = ["To use a tool, write its CALL line."]
    for tool in tools:
        function = tool["function"]
        parameters = function.get("parameters") or {}
        required = parameters.get("required") or ()
        properties = parameters.get("properties") or {}
        fields = [_text_parameter(name, schema, name in required) for name, schema in properties.items()]
        if function.get("description"):
            lines.append(str(function["description"]))
        lines.append(f"CALL {function['name']} {{{', '.join(fields)}}}")
        if "$defs" in parameters:
            lines.append(f"$defs: {_json(parameters['$defs'])}")
    return "\n".join(lines)


def _text_parameter(name: str, schema: Any, is_required: bool) -> str:
    """Such as `"unit": string (optional; The unit.)`."""
    rest = {key: value for key, value in schema.items() if key != "title"} if isinstance(schema, dict) else {}
    kind = rest.pop("type") if isinstance(rest.get("type"), str) else "value"
    notes = [] if is_required else ["optional"]
    if "description" in rest:
        notes.append(str(rest.pop("description")))
    if rest:
        notes.append(_json(rest))
    return f"{_json(name)}: {kind}" + (f" ({'; '.join(notes)})" if notes else "")
