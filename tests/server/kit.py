"""A real server on a free loopback port, around a scripted engine."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import anthropic
import httpx
import openai

from agentrl import AgentLoop, Session
from agentrl.engines.protocol import Generation, Token
from agentrl.rewards import Rewards, exact_match
from agentrl.rollouts.group import Job
from agentrl.rollouts.worker import AgentLoopWorker, Program
from agentrl.sampling import Sampling
from agentrl.server.dispatcher import Dispatcher
from agentrl.server.feed import SessionFeed
from agentrl.server.limits import Limits
from agentrl.server.listener import Listener
from agentrl.server.sessions import Sessions
from agentrl.server.standalone import run_standalone
from agentrl.settings import Settings
from agentrl.store import Episodes, LocalStore
from agentrl.testing import ScriptedEngine
from tests.chat.kit import chat_format

QUESTION = [{"role": "user", "content": "What is 2 + 3 + 4?"}]
PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
}
ADD = {"name": "add", "description": "Add two numbers.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": ADD}]
# Spelled as no client would spell the arguments again.
SCRIPT = [
    "<think>\nFirst two.\n</think>\n\nLet me add.\n"
    '<tool_call>\n{"name": "add", "arguments": {"b":3,  "a":2}}\n</tool_call>',
    '<think>\nThen é.\n</think>\n\n<tool_call>\n{"name":"add","arguments":{"a":5,"b":4}}\n</tool_call>',
    "<think>\nDone.\n</think>\n\n9",
]
BODIES = {
    "chat/completions": {"messages": QUESTION},
    "responses": {"input": QUESTION},
    "messages": {"messages": QUESTION, "max_tokens": 256},
}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def ids(text, chat=None):
    return (chat or chat_format("qwen3")).tokenizer.encode(text + "<|im_end|>", add_special_tokens=False)


def saying(*texts):
    return ScriptedEngine(map(ids, texts))


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def prompts(engine):
    return [chat_format("qwen3").tokenizer.decode(request.prompt) for request in engine.requests]


def events_of(answer):
    lines = answer.raise_for_status().text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def adding():
    """Plays SCRIPT, by the number of tool results in the prompt."""
    decode = chat_format("qwen3").tokenizer.decode
    return ScriptedEngine(lambda request: ids(SCRIPT[min(2, decode(request.prompt).count("<tool_response>"))]))


class HeldEngine:
    """Samples the first token of each text, and the rest once `go` is set."""

    def __init__(self, *texts):
        self.texts, self.go, self.started, self.cancelled, self.error = texts, asyncio.Event(), 0, 0, None

    async def generate(self, request, on_token=None):
        tokens = [Token(token, 0.0, 0) for token in ids(self.texts[self.started % len(self.texts)])]
        self.started += 1
        try:
            for at, token in enumerate(tokens):
                if at == len(tokens) - 2:
                    await self.go.wait()
                    if self.error:
                        raise self.error
                if on_token:
                    on_token(token)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return Generation(tokens=tokens, finish="stop")


class Training:
    """A feed, an engine that marks tokens with the step, and what the trainer's loop does with the feed."""

    def __init__(self, group_size=2, *, max_lag=0, groups_per_step=1, places=None, **limits):
        self.version, self.lags, self.step_sizes, self.groups_per_step = 0, {}, [], groups_per_step
        self.engine = self
        self.feed = SessionFeed(
            group_size, max_staleness=max_lag, version=lambda: self.version, limits=Limits(**limits)
        )
        self.feed.open((max_lag + 1) * groups_per_step if places is None else places)

    async def generate(self, request, on_token=None):
        return Generation(tokens=[Token(token, 0.0, self.version) for token in ids("a")], finish="stop")

    async def run(self, steps):
        for _ in range(steps):
            groups = await asyncio.wait_for(self.feed.take(self.groups_per_step), 30)
            self.step_sizes.append(len(groups))
            for group in groups:
                self.lags |= {key: self.version - summary["version"] for key, summary in group.episodes.items()}
            await asyncio.sleep(0.02)  # the update
            self.version += 1
            self.feed.open(self.groups_per_step)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@dataclass
class Served:
    url: str
    http: httpx.AsyncClient
    sessions: Sessions
    episodes: Episodes

    async def create(self, **body):
        return (await self.http.post("/sessions", json=body)).raise_for_status().json()

    async def finish(self, session, **body):
        return (await self.http.post(f"/sessions/{session['id']}/finish", json=body)).raise_for_status().json()

    async def ask(self, session=None, api="chat/completions", **fields):
        base_url = session["base_url"] if session else f"{self.url}/v1"
        return await self.http.post(f"{base_url}/{api}", json=BODIES[api] | fields)


def openai_client(base_url, **options):
    """Strict, so that every reply and event is validated against the client's own types."""
    options = {"api_key": "none", "max_retries": 0} | options
    return openai.AsyncOpenAI(base_url=base_url, _strict_response_validation=True, **options)


def anthropic_client(base_url, api_key="none"):
    return anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key, max_retries=0, _strict_response_validation=True)


@asynccontextmanager
async def serve(engine, *, chat=None, feed=None, api_key=None, folder=None, engines=None, max_tokens=4096, **limits):
    async with await LocalStore.open(folder) as store:
        programs = {"sums": Program(agent=AgentLoop(tools=[add]), rewards=Rewards.of(exact_match))}
        settings, episodes = Settings(max_tokens=max_tokens), Episodes(store)
        worker = AgentLoopWorker(partial(Session, engine, chat or chat_format("qwen3")), episodes, programs, settings)
        jobs = {"sums": Job(group="", task={}, source="sums", program="sums", size=2, sampling=Sampling())}
        listener, dispatcher = Listener.bind("127.0.0.1", 0), Dispatcher(model="scripted", limits=Limits(**limits))
        async with (
            run_standalone(
                listener, dispatcher, worker, jobs=jobs, feed=feed, api_key=api_key, engines=engines
            ) as sessions,
            httpx.AsyncClient(base_url=listener.url, timeout=60, trust_env=False, verify=False) as http,
        ):
            yield Served(listener.url, http, sessions, episodes)
