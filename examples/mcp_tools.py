"""Train on the tools of an MCP server: agentrl train examples/mcp_tools.py --out runs/mcp

The server here is this same file, run as a script. Give MCPServer the command or URL of your own instead.
"""

import sys

from agentrl import AgentLoop, Recipe
from agentrl.rewards import exact_match
from agentrl.tools import MCPServer

STOCK = {f"P{number}": number * 37 % 101 for number in range(100)}


def stock(part: str) -> int:
    """Count the units of a part in the warehouse."""
    return STOCK[part]


# This server keeps no state, so episodes can share one process. By default each gets its own.
warehouse = MCPServer([sys.executable, __file__], shared=True)

recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=AgentLoop(tools=[warehouse], max_turns=3, system="Answer with only a number."),
    reward=exact_match,
    tasks=[{"prompt": f"How many units of {part} are left?", "answer": str(count)} for part, count in STOCK.items()],
)

if __name__ == "__main__":
    from mcp.server import mcpserver

    server = mcpserver.MCPServer("warehouse", log_level="WARNING")
    server.add_tool(stock)
    server.run()
