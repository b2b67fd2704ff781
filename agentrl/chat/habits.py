"""What models write that their templates never show, so that no trial can find it. A family needs no entry here."""

from dataclasses import dataclass

from agentrl.chat.atoms import NAME_PATTERN
from agentrl.chat.syntax import NAME, CallSyntax


@dataclass(frozen=True, kw_only=True)
class Habits:
    """Patterns that are read beside, or in place of, what the template writes."""

    thought_open: str = ""
    markup: str = ""
    """Belongs to no part of the message."""
    opening: str = ""
    """Commits a reply to a call."""
    before_head: str = ""
    head: str = ""
    """In place of the template's."""


NAME_KEYS = ("name", "tool_name")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
"""In a call that is one JSON object. Models mix up the usual keys, so each of them is read."""

_CONTENT_TYPE = r" ?(?:<\|constrain\|>)? ?\w{0,40}<\|message\|>"
_RECIPIENT = rf" ?to=functions\.{NAME_PATTERN}"
_CHANNEL = r"<\|channel\|>\w{1,40}"

TEXT_CALLS = CallSyntax(head=f"CALL {NAME} ", between="\n", after_text="\n")
"""The built-in format, for templates that show no calls."""
TEXT_HABITS = Habits(opening=r"(?<![^\n]) ?CALL [\w.:-]|\bCALL [\w.:-]{1,128} {0,9}\{", head=rf" ?CALL {NAME_PATTERN}")

# Each is keyed by markup that only a template of that kind writes.
_HABITS = {
    "<|channel|>analysis": Habits(
        thought_open=r"<\|channel\|>(?:analysis|commentary)<\|message\|>",
        markup=rf"<\|channel\|>final{_CONTENT_TYPE}|<\|end\|>",
        opening=rf"{_CHANNEL} to=|to=[\w.:-]{{1,138}}<\|channel\|>",
        head=rf"(?:{_RECIPIENT}{_CHANNEL}|{_CHANNEL}{_RECIPIENT}){_CONTENT_TYPE}",
    ),
    "to=self<|message|>": Habits(markup=r"(?:to=(?:user|commentary))?<\|message\|>|<\|eom\|>"),
    "<|channel>thought": Habits(markup=r"<\|turn>model\n"),
    "<|header_start|>": Habits(markup=r"<\|python_(?:start|end)\|>", before_head=r"(?:<\|python_start\|>)?"),
    "<|start_header_id|>": Habits(before_head=r"(?:<\|python_tag\|>)?"),
    "'<answer>'": Habits(markup="</?answer>"),
    "助手\uff1a": Habits(markup="<answer>(?:\\s{0,9}助手\uff1a)?|</answer>"),
    "[ARGS]": Habits(head=rf"\[TOOL_CALLS\]{NAME_PATTERN}(?:\[CALL_ID\](?P<id>\w{{1,64}})?)?\[ARGS\]"),
}

HIDDEN_THOUGHTS = [
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("◁think▷", "◁/think▷"),
]
"""Besides tags named `think`, the marks around thoughts that some templates mention and never show."""


def habits_of(source: str) -> Habits:
    return next((habits for markup, habits in _HABITS.items() if markup in source), Habits())
