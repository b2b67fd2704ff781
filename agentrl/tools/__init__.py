"""Tools that a model can call: typed functions, MCP servers, sandboxed Python and a shell."""

from agentrl.tools.context import ToolContext
from agentrl.tools.definition import Tool, ToolError, ToolSource, tool
from agentrl.tools.mcp import MCPServer
from agentrl.tools.sandbox import PythonSandbox
from agentrl.tools.toolbox import Toolbox
from agentrl.tools.workspace import Workspace
from agentrl.tools.workspace_handle import CommandResult, OpenWorkspace

__all__ = [
    "CommandResult",
    "MCPServer",
    "OpenWorkspace",
    "PythonSandbox",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolSource",
    "Toolbox",
    "Workspace",
    "tool",
]
