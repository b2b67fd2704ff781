"""How models write reasoning and tool calls, as fields of transformers' response templates.

A format is chosen by what a chat template writes, never by a model's name. A closing pattern first steps over whole
strings or arguments (`\\G ... \\K`), so that a closing tag inside one does not end the call.
"""

import re
from typing import Any

Fields = dict[str, dict[str, Any]]

_NAME = r"(?P<name>[\w.:-]+)"
_STRING = r'"(?:\\.|[^"\\])*+"'
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# JSON has no C outside its strings, so an object that is never closed is given up at the next CALL.
_OBJECT_OR_LINE = rf'\G(?:(?<=\}})|\s*(\{{(?:{_STRING}|[^{{}}"C]|(?1))*+\}})|[^\n]*)\K'


def _outside_strings(closer: str, string: str = _STRING, other: str = '[^"]') -> str:
    return rf"\G(?:{string}|{other})*?\K(?:{closer})"


def markup(pattern: str, name: str = "markup") -> Fields:
    """Text that belongs to no part of the message."""
    return {name: {"open_pattern": pattern, "close_pattern": r"\G"}}


def _calls(opener: str, closer: str, content: str = "json", **content_args: Any) -> Fields:
    transform = _NAMED if "?P<name>" in opener else {"type": "function", "function": "{content}"}
    field = {"open_pattern": opener, "close_pattern": closer, "content": content, "content_args": content_args}
    return {"tool_calls": field | {"repeats": True, "transform": transform}}


def _tagged(opener: str, argument: str, closer: str) -> Fields:
    unnamed = re.sub(r"\?P<\w+>", "?:", argument)
    return _calls(opener, rf"\G(?>\s*{unnamed})*+\s*\K{closer}", "xml-inline", tag_pattern=argument)


def _pythonic(opener: str, closer: str) -> Fields:
    string = rf"{_STRING}|'(?:\\.|[^'\\])*+'"
    return _calls(opener, _outside_strings(closer, string, "[^\"']"), "python-call-list")


def json_between(opener: str, closer: str) -> Fields:
    """An object with a name and arguments, or a list of them, between two literals. No closer means the end."""
    return _calls(re.escape(opener), _outside_strings(re.escape(closer) or rf"(?={re.escape(opener)})|\Z"))


def reasoning_between(opener: str, closer: str) -> Fields:
    return {"reasoning_content": {"open": opener, "close": closer}}


def _deepseek(tag: str) -> str:
    return "<\uff5c" + tag.replace(" ", "\u2581") + "\uff5c>"


_DSML = "\uff5cDSML\uff5c ?"
_SEPARATOR = _deepseek("tool sep")
_HEADER = r"(?:<\|start\|>assistant)?"
_RECIPIENT = rf" ?to=functions\.{_NAME}"

TEXT_CALLS = _calls(rf"(?<![^\n]) ?CALL {_NAME} *|\bCALL {_NAME} *(?=\{{)", _OBJECT_OR_LINE)

CALL_FORMATS: dict[str, Fields] = {
    "Hermes JSON": json_between("<tool_call>", "</tool_call>"),
    "Qwen3-Coder XML": _tagged(
        rf"<tool_call>(?:\s{{,8}}<function={_NAME}>)?",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>|\Z))",
        r"</function>\s*</tool_call>",
    ),
    "GLM": _tagged(
        rf"<tool_call>\s{{,8}}{_NAME}?",
        r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>|\Z))",
        "</tool_call>",
    ),
    "Llama 3 JSON": _calls(
        rf'\A\s{{,8}}(?:<\|python_tag\|>)?(?=\{{\s*(?:"type":\s*"function",\s*)?"name":\s*{_STRING},\s*"parameters")',
        r"\Z",
    ),
    "bare JSON": _calls(rf'\A\s{{,8}}(?=\[?\s*\{{\s*"name":\s*{_STRING},\s*"arguments")', r"\Z"),
    "Mistral": _calls(
        rf"\[TOOL_CALLS\](?:{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\])?", _outside_strings(r"(?=\[TOOL_CALLS\])|\Z")
    ),
    "Mistral JSON list": json_between("[TOOL_CALLS]", ""),
    "DeepSeek V3": _calls(
        rf"{_deepseek('tool call begin')}(?:function{_SEPARATOR}{_NAME}\s*```json|{_NAME}{_SEPARATOR})",
        _outside_strings(rf"(?:```\s*)?{_deepseek('tool call end')}"),
    )
    | markup(_deepseek("tool calls (?:begin|end)")),
    "DeepSeek DSML": _tagged(
        rf'<{_DSML}invoke name="{_NAME}">',
        rf'<{_DSML}parameter name="(?P<key>[^"]*)"[^>]*>(?P<value>.*?)</{_DSML}parameter>',
        rf"</{_DSML}invoke>",
    )
    | markup(rf"</?{_DSML}\w*calls>"),
    "Gemma": _calls(
        rf"<\|tool_call>(?:call:{_NAME})?",
        _outside_strings(r"<tool_call\|>", r'<\|"\|>(?>.*?<\|"\|>)', r'(?!<\|"\|>).'),
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    ),
    "Harmony": _calls(
        rf"{_HEADER}(?:{_RECIPIENT}<\|channel\|>\w+|<\|channel\|>\w+{_RECIPIENT})"
        r" ?(?:<\|constrain\|>)?\w*<\|message\|>",
        _outside_strings(r"<\|call\|>|\Z"),
    ),
    "pythonic list": _pythonic(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>"),
    "pythonic lines": _pythonic("<function_calls>", "</function_calls>"),
    "bare pythonic list": _pythonic(r"\A\s{,8}(?:<\|python_start\|>)?(?=\[[\w.-]+\()", r"<\|python_end\|>|\Z"),
    "function XML": _tagged(
        rf'<function name="{_NAME}">',
        r'<param name="(?P<key>[^"]*)">(?:<!\[CDATA\[(?P<value>.*?)\]\]>|(?P<value>.*?))</param>',
        "</function>",
    ),
    "invoke XML": _tagged(
        rf'<(?:\w+:)?invoke name="{_NAME}">',
        r'<(?:\w+:)?parameter name="(?P<key>[^"]*)">(?P<value>.*?)</(?:\w+:)?parameter>',
        r"</(?:\w+:)?invoke>",
    )
    | markup(r"</?(?:\w+:)?(?:function_calls|tool_call)>"),
    "typed-message JSON": _calls(
        r"(?:\A|<\|message_model\|>)[\w.:-]*<\|content_invoke_tool_json\|>", _outside_strings(r"<\|end_message\|>")
    ),
}

# Each is keyed by markup that only a template of that kind writes.
REPLY_FORMATS: dict[str, Fields] = {
    "<|channel|>analysis": {
        "reasoning_content": {
            "open_pattern": rf"{_HEADER}<\|channel\|>(?:analysis|commentary)<\|message\|>",
            "close": "<|end|>",
        },
        **markup(rf"{_HEADER}<\|channel\|>final<\|message\|>|<\|end\|>", "header"),
    },
    " to=self<|message|>": {
        "reasoning_content": {"open_pattern": rf"{_HEADER} ?to=self<\|message\|>", "close": "<|eom|>"},
        **markup(rf"{_HEADER}(?: ?to=(?!self<)[\w.:-]+)?<\|message\|>|<\|eom\|>", "header"),
    },
    "<|content_thinking|>": {
        "reasoning_content": {
            "open_pattern": r"(?:<\|message_model\|>)?<\|content_thinking\|>",
            "close": "<|end_message|>",
        },
        **markup(r"(?:<\|message_model\|>)?<\|content_text\|>|<\|end_message\|>", "header"),
    },
    "<|channel>thought": reasoning_between("<|channel>thought", "<channel|>") | markup(r"<\|turn>model\n", "header"),
    "[THINK]": reasoning_between("[THINK]", "[/THINK]"),
    "think>": reasoning_between("<think>", "</think>"),
    "<|END_RESPONSE|>": reasoning_between("<|START_THINKING|>", "<|END_THINKING|>")
    | markup(r"<\|(?:START|END)_RESPONSE\|>", "header"),
}
