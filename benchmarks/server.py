"""Many sessions at once on a scripted engine: is any lost or mixed, and what does a call cost the server?

The CPU figure is all of the server's process: HTTP, the dialect, the Session, the tokenizer and the script.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import resource
import tempfile
import time
from functools import partial
from itertools import compress

import psutil
from transformers import AutoTokenizer

from agentrl.rollouts.session import Session
from agentrl.store import read_episodes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
LOOKUP = {"name": "lookup", "description": "Look up one record.", "parameters": PARAMETERS}
FILLER = "The record lists a name, a team, a room on the third floor and a telephone extension. " * 2


def reply_to(key):
    return f'CALL lookup {{"key": "{key}"}}<|im_end|>'


def serve(folder, pipe):
    from agentrl import ChatFormat
    from agentrl.rollouts.worker import AgentLoopWorker
    from agentrl.server.dispatcher import Dispatcher
    from agentrl.server.limits import Limits
    from agentrl.server.listener import Listener
    from agentrl.server.standalone import run_standalone
    from agentrl.settings import Settings
    from agentrl.store import Episodes, LocalStore
    from agentrl.testing import ScriptedEngine

    chat = ChatFormat(AutoTokenizer.from_pretrained(MODEL))

    def script(request):
        """Quotes the key at the end of its prompt, so a reply that reaches the wrong session shows."""
        engine.requests.clear()
        return chat.tokenizer.encode(reply_to(re.findall(r"#(\S+?)#", chat.codec.decode(request.prompt[-24:]))[-1]))

    async def main():
        async with await LocalStore.open(folder) as store:
            worker = AgentLoopWorker(partial(Session, engine, chat), Episodes(store), {}, Settings(max_tokens=8192))
            listener = Listener.bind("127.0.0.1", 0)
            async with run_standalone(listener, Dispatcher(model=MODEL, limits=Limits()), worker, jobs={}):
                pipe.send(int(listener.url.rpartition(":")[2]))
                await asyncio.to_thread(pipe.recv)

    engine = ScriptedEngine(script)
    asyncio.run(main())


class Client:
    """One session on a connection of its own. It speaks bare HTTP, so that the clients leave the CPU to the server."""

    def __init__(self, name, api, stream, functions=(LOOKUP,)):
        self.name, self.api, self.stream, self.functions, self.keys = name, api, stream, functions, []
        self.history = [{"role": "user", "content": f"Follow the records, from {self.next_key()}"}]

    def next_key(self):
        self.keys.append(f"{self.name}-{len(self.keys)}")
        return f"#{self.keys[-1]}#"

    async def open(self, port):
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
        self.id = json.loads(await self.post("/sessions", {"task": {"name": self.name}}))["id"]

    async def post(self, path, body):
        data = json.dumps(body).encode()
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        )
        self.writer.write(f"{head}\r\n\r\n".encode() + data)
        head = await self.reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        length = re.search(rb"content-length: (\d+)", head)
        return await (self.reader.readexactly(int(length[1])) if length else self.reader.readuntil(b"\r\n0\r\n\r\n"))

    async def turn(self):
        key = self.keys[-1]
        answer = await self.exchange("lookup", {"key": key}, FILLER + self.next_key())
        assert key.encode() in answer, "a reply reached the wrong session"

    async def exchange(self, tool, arguments, result):
        """Ask the model, and add to the history the call that it is known to make, with this result."""
        functions = self.functions
        body = {
            "chat/completions": {"messages": self.history, "tools": [{"function": each} for each in functions]},
            "responses": {"input": self.history, "tools": [{"type": "function", **each} for each in functions]},
            "messages": {
                "messages": self.history,
                "max_tokens": 10**5,
                "tools": [
                    {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
                    for each in functions
                ],
            },
        }[self.api]
        answer = await self.post(f"/sessions/{self.id}/v1/{self.api}", body | {"stream": self.stream})
        call, function = f"call{len(self.history)}", {"name": tool, "arguments": json.dumps(arguments)}
        self.history += {
            "chat/completions": [
                {"role": "assistant", "tool_calls": [{"id": call, "type": "function", "function": function}]},
                {"role": "tool", "tool_call_id": call, "content": result},
            ],
            "responses": [
                {"type": "function_call", "call_id": call, **function},
                {"type": "function_call_output", "call_id": call, "output": result},
            ],
            "messages": [
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": call, "name": tool, "input": arguments}],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": result}]},
            ],
        }[self.api]
        return answer

    async def finish(self):
        await self.post(f"/sessions/{self.id}/finish", {"reward": 1})
        self.writer.close()


async def run(port, server, clients, turns, measured):
    """All sessions are open, and call, together. Returns the server's CPU per call, in ms, over the last turns."""
    await asyncio.gather(*(client.open(port) for client in clients))
    for turn in range(turns):
        if turn == turns - measured:
            before = sum(server.cpu_times()[:2])
        await asyncio.gather(*(client.turn() for client in clients))
    spent = sum(server.cpu_times()[:2]) - before
    await asyncio.gather(*(client.finish() for client in clients))
    return 1000 * spent / (measured * len(clients))


def verify(folder, clients):
    tokenizer, stored = AutoTokenizer.from_pretrained(MODEL), {each.key: each for each in read_episodes(folder)}
    lost = mixed = 0
    for client in clients:
        if not (episode := stored.get(client.id)):
            lost += 1
            continue
        sampled = [tokenizer.decode(list(compress(s.ids, s.mask))) for s in episode.trajectory.segments]
        mixed += sampled != ["".join(map(reply_to, client.keys[:-1]))] or episode.task != {"name": client.name}
    return lost, mixed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1000, help="of 3 turns each")
    parser.add_argument("--long-sessions", type=int, default=10, help="of 52 turns each; the last 5 are measured")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    everyone, (ours, theirs) = [], multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("spawn").Process(target=serve, args=(folder, theirs), daemon=True)
        process.start()
        theirs.close()
        port, server = ours.recv(), psutil.Process(process.pid)

        def measure(api, stream, count, turns, measured):
            everyone.extend(Client(f"s{len(everyone)}", api, stream) for _ in range(count))
            return asyncio.run(run(port, server, everyone[-count:], turns, measured))

        measure("chat/completions", False, 4, 2, 1)  # the template is probed on first use
        print(f"{'API':<18}{'stream':<8}{'ms at turns 1-3':>16}{'ms at turn 50':>15}{'seconds':>9}")
        for api in ("chat/completions", "responses", "messages"):
            for stream in (False, True):
                start = time.perf_counter()
                short = measure(api, stream, options.sessions, 3, 3)
                long = measure(api, stream, options.long_sessions, 52, 5)
                print(f"{api:<18}{stream!s:<8}{short:>16.2f}{long:>15.2f}{time.perf_counter() - start:>9.1f}")
        ours.send("stop")
        process.join()
        lost, mixed = verify(folder, everyone)
    print(f"{len(everyone)} sessions, {options.sessions} at once: {lost} lost, {mixed} mixed")
    raise SystemExit(bool(lost or mixed))


if __name__ == "__main__":
    main()
