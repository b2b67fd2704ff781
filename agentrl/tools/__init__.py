"""Tools that a model can call: typed functions, MCP servers and sandboxed Python."""

from agentrl.tools.context import ToolContext
from agentrl.tools.definition import Tool, ToolError, ToolSource, tool
from agentrl.tools.mcp import MCPServer
from agentrl.tools.sandbox import PythonSandbox
from agentrl.tools.toolbox import Toolbox

__all__ = ["MCPServer", "PythonSandbox", "Tool", "ToolContext", "ToolError", "ToolSource", "Toolbox", "tool"]
