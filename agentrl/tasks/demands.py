"""What a row may ask of its episode besides the prompt: tools, and variables for the chat template."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentrl.errors import TaskError
from agentrl.messages import Task
from agentrl.tasks.frameworks import NEMO_GYM, named_tools
from agentrl.tasks.values import cell, unpacked

TEMPLATE_KWARGS = "chat_template_kwargs"
DEMANDING_COLUMNS = (TEMPLATE_KWARGS, "tools", NEMO_GYM)


def template_kwargs_of(row: Task) -> dict[str, Any]:
    given = unpacked(cell(row, TEMPLATE_KWARGS), TEMPLATE_KWARGS) or {}
    if not isinstance(given, dict):
        raise TaskError(f"`{TEMPLATE_KWARGS}` must be a dict, not {given!r:.60}")
    return given


@dataclass(frozen=True, kw_only=True)
class Offer:
    """What a recipe gives every episode. Called with a task, it raises TaskError if the task asks for another thing."""

    template_kwargs: Mapping[str, Any]
    tools: frozenset[str] | None
    """None where an env or the user's own agent decides, which can read the row."""

    def __call__(self, task: Task) -> None:
        asked = template_kwargs_of(task)
        if any(self.template_kwargs.get(name) != value for name, value in asked.items()):
            raise TaskError(
                f"its `{TEMPLATE_KWARGS}` are {asked}, but all episodes use the recipe's template_kwargs, "
                f"{dict(self.template_kwargs)}. Make them agree, or remove the column"
            )
        if self.tools is not None and (names := _tool_names(task)) and names != self.tools:
            raise TaskError(
                f"its `tools` are {sorted(names)}, but the agent's are {sorted(self.tools)}. Give AgentLoop those "
                "tools, make them from the column with its task_tools, or remove the column"
            )


def _tool_names(task: Task) -> set[str]:
    """Empty if the column holds something other than function schemas."""
    tools = named_tools(task)
    with contextlib.suppress(TaskError):
        tools = unpacked(tools, "tools")
    schemas = [tool for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else []
    functions = [schema.get("function", schema) for schema in schemas]
    return {str(each.get("name") or each.get("type")) for each in functions if isinstance(each, dict)}
