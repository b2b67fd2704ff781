import asyncio
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import PIL.Image
import pytest
from prometheus_client.parser import text_string_to_metric_families

from agentrl import ChatFormat
from agentrl.testing import ScriptedEngine
from tests.chat.test_images import qwen_vl
from tests.server.clients import anthropic_messages
from tests.server.kit import HeldEngine, adding, ids, openai_client, serve, until

JSON = {"content-type": "application/json"}


async def test_a_web_page_cannot_drive_the_server():
    async with serve(adding()) as server:
        answers = [
            await server.http.post("/sessions", headers={"origin": "https://page.example"}),
            await server.http.post("/sessions", headers={"origin": "null"}),
            await server.http.options("/sessions", headers={"origin": "http://localhost:3000"}),
            await server.http.get("/metrics", headers={"host": "page.example:8000"}),
            await server.http.get("/metrics", headers={"sec-fetch-site": "same-site", "sec-fetch-dest": "image"}),
            await server.http.post("/sessions", content="{}", headers={"content-type": "text/plain"}),
        ]
        assert [answer.status_code for answer in answers] == [403, 403, 403, 403, 403, 415]
        assert not server.sessions.directory.open
        for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
            assert (await server.http.get("/health", headers={"host": host})).status_code == 200


@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}])
async def test_json_as_curl_and_urllib_send_it_is_taken(headers):
    async with serve(adding()) as server:
        post = partial(server.http.post, headers=headers)
        for body in ("", "{}"):
            await server.ask(session := (await post("/sessions", content=body)).json())
            assert (await post(f"/sessions/{session['id']}/finish", content='{"reward": 1.0}')).json()["reward"] == 1
        assert (await post("/sessions", content="group=a")).status_code == 400


async def test_a_key_guards_all_but_health():
    async with serve(adding(), api_key="none") as server:
        for headers in ({}, {"authorization": "Bearer wrong"}, {"x-api-key": "é".encode()}):
            assert (await server.http.post("/sessions", headers=headers)).status_code == 401
            assert (await server.http.get("/metrics", headers=headers)).status_code == 401
            assert (await server.http.get("/health", headers=headers)).status_code == 200
        assert (await server.http.post("/sessions", auth=("a browser", "none"))).status_code == 401
        session = await openai_client(server.url).post("/sessions", cast_to=object)
        assert (await server.ask(session)).status_code == 401
        assert await anthropic_messages(session["base_url"], False) == "9"


async def test_bodies_that_are_too_large_too_deep_or_not_json():
    async def chunks():
        for _ in range(20):
            yield b" " * 2**16

    def nested(depth):
        return '{"task": {"a": ' + "[" * (depth - 2) + "]" * (depth - 2) + "}}"

    async with serve(adding(), max_body_mb=1) as server:
        bodies = [b" " * 2**21, chunks(), nested(65), nested(10**5), '{"task": {"a": NaN}}', b"\xff", "{", nested(64)]
        answers = [await server.http.post("/sessions", content=body, headers=JSON) for body in bodies]
        assert [answer.status_code for answer in answers] == [413, 413, 400, 400, 400, 400, 400, 200]
        await server.finish(answers[-1].json())
        assert (await server.ask(messages=[0] * 200_001)).status_code == 413


async def test_full_sessions_and_a_full_queue_give_429_until_there_is_room():
    async with serve(engine := HeldEngine("Hi"), max_sessions=1, max_queue=2) as server:
        session = await server.create()
        asking = asyncio.create_task(server.ask(session, n=2))
        await until(lambda: engine.started)
        rollouts = await server.http.post("/rollouts", json={"tasks": [{"prompt": "?"}]})
        for answer in (await server.http.post("/sessions"), await server.ask(stream=True), rollouts):
            assert (answer.status_code, answer.headers["retry-after"]) == (429, "1")
        engine.go.set()
        await asking
        await server.finish(session, reward=1)
        assert (await server.ask(await server.create())).status_code == 200
        families = text_string_to_metric_families((await server.http.get("/metrics")).text)
    found = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert found["agentrl_errors_total", "429"] == 3 and found["agentrl_tokens_total", "sampled"] == 9
    assert found[("agentrl_open_sessions",)] == found["agentrl_sessions_total", "done"] == 1


@pytest.mark.parametrize("allowed", [None, "paths", "urls"])
async def test_no_path_is_read_and_no_url_fetched_unless_the_operator_allows_it(tmp_path, allowed):
    PIL.Image.new("RGB", (56, 56)).save(tmp_path / "a.png")
    fetched, chat = [], ChatFormat(qwen_vl("qwen3_vl"))

    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            fetched.append(self.path)

    files = HTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path))
    threading.Thread(target=files.serve_forever, args=[0.01], daemon=True).start()
    sources = {"paths": str(tmp_path / "a.png"), "urls": f"http://127.0.0.1:{files.server_port}/a.png"}
    limits = {f"allow_image_{allowed}": True} if allowed else {}
    async with serve(ScriptedEngine(lambda _: ids("Black.", chat)), chat=chat, **limits) as server:
        for kind, source in sources.items():
            messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": source}}]}]
            answers = [
                await server.ask(messages=messages),
                await server.http.post("/rollouts", json={"tasks": [{"messages": messages}]}),
                await server.http.post("/rollouts", json={"tasks": [{"prompt": messages}]}),
                await server.http.post(
                    f"/sessions/{(await server.create())['id']}/finish", json={"messages": messages}
                ),
            ]
            assert {answer.status_code for answer in answers} == {200 if kind == allowed else 400}
    files.shutdown()
    files.server_close()
    assert bool(fetched) == (allowed == "urls")
