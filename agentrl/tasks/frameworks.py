"""The row layouts of other frameworks: NeMo Gym, Alpaca, ShareGPT, SkyRL and slime."""

from typing import Any

from agentrl.errors import TaskError
from agentrl.messages import ANSWER_COLUMNS, Message, Task
from agentrl.tasks.values import cell, columns_named, unpacked

NEMO_GYM = "responses_create_params"
SHAREGPT = ("conversations", "conversation")
ALPACA = "instruction"

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}


def nemo_gym(request: Any) -> list[Message]:
    """The messages of a request to OpenAI's Responses API."""
    request = unpacked(request, NEMO_GYM)
    items = request.get("input") if isinstance(request, dict) else None
    if not items or not isinstance(items, str | list):
        raise TaskError(f"`{NEMO_GYM}` needs an `input`: text, or a list of messages")
    messages = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    for item in _dicts([{"role": "user", "content": items}] if isinstance(items, str) else items, NEMO_GYM):
        kind = item.get("type") or "message"
        if kind == "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append(_call(item, item.get("call_id")))
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        else:
            raise TaskError(f"`{NEMO_GYM}` has an input item of the type {kind!r}, which cannot be shown to a model")
    return messages


def alpaca(row: Task) -> tuple[Any, Any]:
    """The prompt, after any earlier exchanges in `history`, and the reply."""
    prompt = cell(row, ALPACA)
    reply = cell(row, "output", "response")
    if (context := cell(row, "input", "context")) is not None:
        prompt = f"{prompt}\n\n{context}"
    history = unpacked(cell(row, "history"), "history")
    if not history:
        return prompt, reply
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise TaskError(f"`history` must be a list of [instruction, reply] pairs, not {history!r:.60}")
    messages = []
    for asked, answered in history:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return [*messages, {"role": "user", "content": prompt}], reply


def sharegpt(entries: Any, *, split_reply: bool) -> tuple[list[Message], Any]:
    """The messages. With `split_reply`, a closing reply is taken off them and returned as text."""
    messages: list[Message] = []
    for number, entry in enumerate(_dicts(unpacked(entries, SHAREGPT[0]), SHAREGPT[0])):
        role = entry.get("from")
        content = entry.get("value")
        if role is None:  # OpenAI's form, under ShareGPT's name
            messages.append(entry)
        elif role == "function_call":
            given = unpacked(content, role)
            functions = _dicts(given if isinstance(given, list) else [given], role)
            calls = [_call(function, f"call{number:03}{at:02}") for at, function in enumerate(functions)]
            messages.append({"role": "assistant", "tool_calls": calls, "weight": entry.get("weight")})
        else:
            role = _SHAREGPT_ROLES.get(str(role), role)
            messages.append({"role": role, "content": content, "weight": entry.get("weight")})
    if split_reply and messages and messages[-1].get("role") == "assistant":
        return messages[:-1], messages[-1].get("content")
    return messages, None


def add_reference(task: Task, reply: Any) -> None:
    """Copy another framework's reference answer to where the built-in rewards look for one."""
    if spec := cell(task, "reward_spec"):  # SkyRL's has the form of verl's
        task.setdefault("reward_model", spec)
    if columns_named(tuple(task), ANSWER_COLUMNS):
        return
    reference = cell(task, "expected_answer") if reply is None else reply
    if reference is None and cell(task, "completion") is None:  # beside a completion, a label judges that
        reference = cell(task, "label")
    if reference is not None:
        task["answer"] = reference


def named_tools(row: Task) -> Any:
    """The tools that a row says the model has, as it gives them, or None."""
    request = unpacked(cell(row, NEMO_GYM), NEMO_GYM)
    return request.get("tools") if isinstance(request, dict) else cell(row, "tools")


def _dicts(items: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise TaskError(f"`{name}` must hold a list of objects, not {items!r:.60}")
    return items


def _call(function: dict[str, Any], call_id: str | None) -> dict[str, Any]:
    named = {"name": function.get("name"), "arguments": function.get("arguments") or "{}"}
    return {"id": call_id, "type": "function", "function": named}
