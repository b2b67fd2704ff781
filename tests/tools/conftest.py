import json
from collections import Counter

import pytest

from agentrl.tools import Toolbox, ToolContext


class Episode:
    """Calls tools as a model would, and gives back what it would read."""

    def __init__(self, tools, **context):
        self.context, self.counters = ToolContext(**context), Counter()
        self.toolbox = Toolbox(tools, self.context, self.counters)

    async def send(self, *calls):
        """Each call is a name and the arguments as text."""
        requests = [{"id": str(at), "function": {"name": c[0], "arguments": c[1]}} for at, c in enumerate(calls)]
        replies = await self.toolbox.answer(requests)
        assert [reply["tool_call_id"] for reply in replies] == [request["id"] for request in requests]
        return [reply["content"] for reply in replies]

    async def call(self, name, /, **arguments):
        return (await self.send((name, json.dumps(arguments))))[0]


@pytest.fixture
async def episode():
    started = []

    def start(*tools, **context):
        started.append(Episode(tools, **context))
        return started[-1]

    yield start
    for each in started:
        await each.context.aclose()
