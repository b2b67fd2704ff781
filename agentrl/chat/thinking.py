"""Find the variable by which a template switches thinking on and off."""

from dataclasses import replace
from typing import Any

from agentrl.chat import trials
from agentrl.chat.template import Template

_SWITCHES: list[tuple[str, Any, Any]] = [
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_mode", "enabled", "disabled"),
    ("reasoning_effort", "high", "no_think"),
    ("reasoning_effort", "high", "none"),
    ("thinking_budget", -1, 0),
]
"""Each variable, with its values for on and for off."""


def thinking_switch(template: Template) -> dict[bool, dict[str, Any]]:
    """The variables to add for thinking and for not thinking. Each is empty where the template already does that."""
    source = "".join(template.sources.values())

    def prompt(variables: dict[str, Any]) -> str:
        return replace(template, kwargs=template.kwargs | variables).attempt([trials.user()], [])

    for name, on, off in _SWITCHES:
        # A template that does not know a word may print it all the same.
        if name in source and (not isinstance(off, str) or f"'{off}'" in source or f'"{off}"' in source):
            prompts = {True: prompt({name: on}), False: prompt({name: off})}
            if all(prompts.values()) and prompts[True] != prompts[False]:
                is_on = prompt({}) != prompts[False]
                return {True: {} if is_on else {name: on}, False: {name: off} if is_on else {}}
    return {}
