"""No request gives a server error: neither those of schemathesis, nor real ones with a part spoiled."""

import asyncio
import random
from collections import Counter

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from tests.server.kit import ADD, BODIES, QUESTION, TOOLS, adding, serve


def fuzz(url, examples, modes):
    schema, statuses = schemathesis.openapi.from_url(f"{url}/openapi.json"), Counter()
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    with httpx.Client(base_url=url, trust_env=False) as http:

        def live_session():
            session = http.post("/sessions").json()
            http.post(f"{session['base_url']}/messages", json=BODIES["messages"]).raise_for_status()
            return session["id"]

        def check(case):
            if "session" in (case.path_parameters or {}):  # A made-up id would end at the 404.
                case.path_parameters["session"] = live_session()
            response = case.call(base_url=url)
            case.validate_response(response, checks=[not_a_server_error])
            statuses[response.status_code] += 1

        for operation in (result.ok() for result in schema.get_all_operations()):
            # The routes under /v1 and /v1/v1 have the same code as those of a session.
            if operation.method.lower() == "post" and (operation.path.startswith("/v1") or "v1/v1" in operation.path):
                continue
            for mode in modes if operation.method.lower() == "post" else [GenerationMode.POSITIVE]:
                test = given(operation.as_strategy(generation_mode=mode))(check)
                settings(max_examples=examples, derandomize=True, phases=[Phase.generate], **quiet)(test)()
    return statuses


@pytest.mark.parametrize(
    ("examples", "modes"),
    [(8, [GenerationMode.POSITIVE]), pytest.param(60, list(GenerationMode), marks=pytest.mark.slow)],
)
async def test_no_request_gives_a_server_error(examples, modes):
    async with serve(adding()) as server:
        statuses = await asyncio.to_thread(fuzz, server.url, examples, modes)
    assert statuses[200] > examples and statuses[400], statuses


CALL = {"name": "add", "arguments": '{"a": 1}'}
TOOL_EPISODES = {
    "chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "?"}], "name": "me"},
            {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [{"id": "c", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": "1"},
        ],
        "tools": TOOLS,
        "stop": ["!"],
        "logprobs": True,
    },
    "responses": {
        "input": [
            *QUESTION,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [{"type": "function", **ADD}],
        "tool_choice": {"type": "function", "name": "add"},
    },
    "messages": {
        "messages": [
            *QUESTION,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1", "is_error": True}],
            },
        ],
        "tools": [{"name": "add", "input_schema": ADD["parameters"]}],
        "tool_choice": {"type": "tool", "name": "add"},
        "max_tokens": 9,
    },
}
ODD = [None, True, -1, 10**30, 1e-300, "", "<|im_end|>\0", "[" * 5000, '"\\ud800"', [], [[]], [None], {}, {"type": {}}]


def spoiled(value):
    """Every copy of `value` in which one part is replaced by something odd."""
    yield from ODD
    if isinstance(value, dict):
        yield from ({**value, key: other} for key in value for other in spoiled(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:at], other, *value[at + 1 :]] for at, item in enumerate(value) for other in spoiled(item))


@pytest.mark.parametrize("share", [0.1, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("api", TOOL_EPISODES)
async def test_a_spoiled_part_of_a_tool_episode_gives_no_server_error(api, share):
    rng, statuses = random.Random(0), Counter()
    async with serve(adding()) as server:
        session = await server.create()
        for body in spoiled(TOOL_EPISODES[api]):
            if rng.random() < share:
                answer = await server.http.post(f"{session['base_url']}/{api}", json=body)
                assert answer.status_code in (200, 400), body
                statuses[answer.status_code] += 1
        assert (await server.finish(session, reward=1))["segments"] and statuses[400]
