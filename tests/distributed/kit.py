"""What the actors of these tests run. It imports little, so that their processes start quickly."""

import asyncio
import os
import signal
from pathlib import Path

from agentrl.engines.protocol import EngineUnavailable, Generation, Token
from agentrl.errors import EngineError


class Journal:
    """Lines that any process may add, and that outlast it."""

    def __init__(self, path):
        self.path = Path(path)

    def add(self, *words):
        with self.path.open("a") as file:
            file.write(" ".join(map(str, words)) + "\n")

    def read(self, kind):
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [words[1:] for words in map(str.split, lines) if words[0] == kind]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


class CountingEngine:
    """Each token is the one before it plus one, and its logprob is minus the sum of the weights."""

    PAUSES, FAILS, DOWN = 1000, 2000, 3000
    """Prompts. The first never gets past 7 tokens, of which a client is sent 6."""

    def __init__(self, journal):
        self.journal, self.version, self.total = journal, 0, 0.0

    @classmethod
    async def load(cls, journal):
        journal.add("engine", os.getpid())
        return cls(journal)

    async def update_weights(self, weights, version):
        self.version, self.total = version, sum(tensor.float().sum().item() for tensor in weights.values())

    async def generate(self, request, on_token):
        first, last, tokens = request.prompt[0], request.prompt[-1], []
        self.journal.add("asked", request.sampling.max_new_tokens, len(request.prompt), os.getpid())
        if first == self.FAILS:
            raise EngineError("the logits are on fire")
        if first == self.DOWN:
            raise EngineUnavailable("the server is down")
        try:
            for number in range(1, request.sampling.max_new_tokens + 1):
                if first == self.PAUSES and number == 8:
                    await asyncio.Event().wait()
                tokens.append(Token(last + number, -self.total, self.version))
                on_token(tokens[-1])
        except asyncio.CancelledError:
            self.journal.add("cancelled")
            raise
        return Generation(tokens=tokens, finish="length")


async def agent(session, task):
    """Two turns. Between them, it may kill its process, or, as the third to begin, wait for `go`."""
    journal, messages = Journal(task["journal"]), [{"role": "user", "content": "Count."}]
    number = len(journal.read("began"))
    journal.add("began", os.getpid())
    messages += [await session.chat(messages), {"role": "user", "content": "Go on."}]
    if task["then"] == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if task["then"] == "waits" and number == 2:
        try:
            await until(lambda: journal.read("go"))
        except asyncio.CancelledError:
            await asyncio.sleep(0.2)  # as closing an env would
            journal.add("closed")
            raise
    await session.chat(messages)
    return float(number)
