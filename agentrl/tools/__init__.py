"""Tools that a model can call: typed functions, MCP servers and sandboxed Python."""

from agentrl.tools.context import ToolContext
from agentrl.tools.definition import Tool, ToolError, ToolSource, tool
from agentrl.tools.toolbox import Toolbox

__all__ = ["Tool", "ToolContext", "ToolError", "ToolSource", "Toolbox", "tool"]
