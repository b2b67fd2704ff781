"""Small conversations to try a template with. Their words occur in no template, so they can be found again."""

import json
from typing import Any

from agentrl.messages import Message, ToolSchema

QUESTION = "Zq7question"
ANSWER = "Zq7answer"
REASONING = "Zq7thought"
ARGUMENT = "Zq7value"
RESULT = "Zq7result"
AWKWARD = "Zq7 \"a\" 'b' \\ <c> &\nd"
"""A string that shows whether, and how, a template escapes."""
TOOL_NAME = "zq7tool"
TOOLS: list[ToolSchema] = [
    {
        "type": "function",
        "function": {
            "name": TOOL_NAME,
            "description": "Try the template.",
            "parameters": {
                "type": "object",
                "properties": {
                    "count": {"type": "integer", "description": "A number."},
                    "text": {"type": "string", "description": "A word."},
                },
                "required": ["text"],
            },
        },
    }
]


def user(text: str = QUESTION) -> Message:
    return {"role": "user", "content": text}


def answer(*, reasoning: bool = False) -> Message:
    return {"role": "assistant", "content": ANSWER} | ({"reasoning_content": REASONING} if reasoning else {})


def call(arguments: dict[str, Any], name: str = TOOL_NAME, call_id: str = "call00000") -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def exchange(*texts: str, reasoning: bool = False, id_prefix: str = "call0000") -> list[Message]:
    """A reply with one call for each text, and the results."""
    calls = [call({"count": 3, "text": text}, call_id=f"{id_prefix}{i}") for i, text in enumerate(texts)]
    results = [{"role": "tool", "content": RESULT, "tool_call_id": c["id"], "name": TOOL_NAME} for c in calls]
    return [{**answer(reasoning=reasoning), "content": "", "tool_calls": calls}, *results]
