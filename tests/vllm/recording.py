"""Replies of a real vLLM, and a server that plays them back. To refresh them: python -m tests.vllm.recording"""

import asyncio
import json
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import pytest

from agentrl.engines.vllm import probes
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.engines.vllm.server import VllmServer
from agentrl.engines.vllm.token_api import GENERATE, request_body
from agentrl.models.checkpoint import write_checkpoint
from tests.engines.contract import request, save_model, variant
from tests.vllm.kit import launch

FILE = Path(__file__).with_name("recorded.json")
ASKED = request([5, 9, 4], tokens=8, temperature=0.7)
"""The one reply that was recorded."""
INCIDENTAL = {"request_id", "created", "permission", "id", "root", "model", "usage", "metrics"}
"""What differs from one recording to the next."""


async def record(client, model, folder):
    """On a server that is untouched. Returns each exchange by its name."""
    write_checkpoint(folder, iter(variant(0).named_parameters()))
    invalid = request_body(ASKED, model, model.name)
    invalid["sampling_params"]["top_p"] = 7
    asked = {
        "/v1/models": None,
        "/weight_info": None,
        "/get_world_size": None,
        "/detokenize": {"model": model.name, "tokens": model.spelling[0]},
        **{f"probe {t}": probes.probe_body(model, model.name, t) for t in (1.0, 2.0)},
        "reply": request_body(ASKED, model, model.name),
        "refusal": invalid,
        "/pause?mode=keep": {},
        "/update_weight_version": {"new_version": "default"},
        "/collective_rpc": {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}},
        "/reset_prefix_cache?reset_running_requests=true": {},
        "/reset_encoder_cache": {},
        "/resume": {},
        "/sleep?level=1": {},
        "/wake_up": {},
    }
    exchanges = {}
    transport = httpx.AsyncHTTPTransport(uds=client.socket)
    async with httpx.AsyncClient(base_url=client.url, transport=transport, timeout=120) as http:
        for name, body in asked.items():
            method, path = "GET" if body is None else "POST", name if name.startswith("/") else GENERATE
            reply = await http.request(method, path, json=body, headers={"Authorization": f"Bearer {client.key}"})
            text = reply.text.replace(model.name, "contract")
            events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
            exchanges[name] = {"status": reply.status_code, "reply": events or (json.loads(text) if text else None)}
            if path == GENERATE:
                exchanges[name]["asked"] = body | {"model": "contract"}
    return exchanges


def load():
    return json.loads(FILE.read_text())


def assert_same(found, expected):
    def leaves(value, path=""):
        if not isinstance(value, dict | list):
            return {path: value}
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items if key not in INCIDENTAL for k, v in leaves(item, f"{path}/{key}").items()}

    def joined(exchanges):
        """A server that runs ahead of its reader puts several tokens in one event."""
        choices = [event["choices"][0] for event in exchanges["reply"]["reply"]]
        tokens = [entry for choice in choices for entry in choice["logprobs"]["content"]]
        return exchanges | {"reply": [choices[-1] | {"logprobs": tokens, "token_ids": None}]}

    assert leaves(joined(found)) == pytest.approx(leaves(joined(expected)), abs=1e-3)


def as_one(events):
    choices = [event["choices"][0] for event in events]
    ids = [each for choice in choices for each in choice["token_ids"]]
    entries = [each for choice in choices for each in choice["logprobs"]["content"]]
    return events[0] | {"choices": [choices[-1] | {"token_ids": ids, "logprobs": {"content": entries}}]}


@dataclass
class Playback:
    """Answers each route as recorded. The reply goes on from wherever the prompt has got to."""

    exchanges: dict = field(default_factory=load)
    url: str = ""
    label: str = "default"
    calls: list = field(default_factory=list)
    """The path and body of each request."""
    faults: dict = field(default_factory=lambda: defaultdict(deque))
    """What to do instead, once each, by the exchange's name: a status; "hang"; or a number of events, and then
    "hang", "drop" or an event."""
    down: bool = False
    open_replies: int = 0
    pause: float = 0
    """Seconds between two events."""
    metrics: Callable[[], str] = lambda: "vllm:generation_tokens_total 7.0"

    @classmethod
    @asynccontextmanager
    async def start(cls):
        playback = cls()
        async with await asyncio.start_server(playback._serve, "127.0.0.1", 0) as server:
            playback.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            yield playback

    def bodies(self, name):
        return [body for called, body in self.calls if called == name]

    async def _serve(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split()
            length = int(head[head.index("content-length:") + 1]) if "content-length:" in head else 0
            body, name = json.loads(await reader.readexactly(length) or "null"), head[1]
            if name == GENERATE:
                name = "reply" if body["stream"] else f"probe {body['sampling_params']['temperature']}"
            if not self.down:
                self.calls.append((name, body))
                await self._answer(name, body, reader, writer)
        writer.close()

    async def _answer(self, name, body, reader, writer):
        exchange = self.exchanges.get(name, {"status": 404, "reply": {"detail": "Not Found"}})
        fault = self.faults[name].popleft() if self.faults[name] else None
        if fault == "hang":
            return await reader.read()
        if name == "/metrics":
            return writer.write(f"HTTP/1.1 200 \r\n\r\n{self.metrics()}".encode())
        if isinstance(fault, int):
            exchange = self.exchanges["refusal"] | {"status": fault}
        elif name == "/update_weight_version":
            self.label = body["new_version"]

        def send(prefix, value, suffix=""):
            writer.write((prefix + json.dumps(value).replace('"default"', json.dumps(self.label)) + suffix).encode())

        if name != "reply" or isinstance(fault, int):
            return send(f"HTTP/1.1 {exchange['status']} \r\ncontent-type: application/json\r\n\r\n", exchange["reply"])
        count, then = fault or (None, None)
        writer.write(b"HTTP/1.1 200 \r\ncontent-type: text/event-stream\r\n\r\n")
        events = exchange["reply"][len(body["token_ids"]) - len(ASKED.prompt) :][:count]
        interval = body["sampling_params"].get("stream_interval", 1)
        for first in range(0, len(events), interval):
            send("data: ", as_one(events[first : first + interval]), "\n\n")
            await asyncio.sleep(self.pause)
        if then == "hang":
            self.open_replies += 1
            await reader.read()
            self.open_replies -= 1
        elif isinstance(then, dict):
            send("data: ", then, "\n\n")


async def main():
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as weights:
        model = ModelFacts.load(save_model(Path(folder, "contract")))
        async with VllmServer.start(launch(model.name)) as server:
            exchanges = await record(server.address, model, Path(weights))
    assert len(exchanges["reply"]["reply"]) == ASKED.sampling.max_new_tokens, "playing back needs an event per token"
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in exchanges.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    asyncio.run(main())
