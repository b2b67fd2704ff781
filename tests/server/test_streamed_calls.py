"""Tool calls reach the client while they are sampled."""

import json

import pytest

from tests.server.kit import ADD, BODIES, QUESTION, TOOLS, HeldEngine, call_of, events_of, saying, serve

WITH_TOOLS = {
    "chat/completions": {"tools": TOOLS, "stream": True},
    "responses": {"tools": [{"type": "function", **ADD}], "stream": True},
    "messages": {"tools": [{"name": "add", "input_schema": ADD["parameters"]}], "stream": True},
}
BROKEN = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": oops}}\n</tool_call>'


def calls_in(events):
    """The text of each call's arguments so far, by its place in the stream."""
    calls = {}
    for event in events:
        pieces = []
        if event.get("type") == "response.function_call_arguments.delta":
            pieces = [(event["output_index"], event["delta"])]
        elif event.get("type") == "content_block_delta" and "partial_json" in event["delta"]:
            pieces = [(event["index"], event["delta"]["partial_json"])]
        elif event.get("choices"):
            pieces = [
                (c["index"], c["function"]["arguments"]) for c in event["choices"][0]["delta"].get("tool_calls", ())
            ]
        for place, piece in pieces:
            calls[place] = calls.get(place, "") + piece
    return list(calls.values())


@pytest.mark.parametrize("api", BODIES)
async def test_arguments_arrive_before_the_call_has_been_sampled(api):
    engine = HeldEngine("Two.\n" + call_of("add", a=1, b=2) + "\n" + call_of("add", a=345, b=678))
    events = []
    async with (
        serve(engine) as server,
        server.http.stream("POST", f"/v1/{api}", json=BODIES[api] | WITH_TOOLS[api]) as answer,
    ):
        async for line in answer.aiter_lines():
            if line.startswith("data: {"):
                events.append(json.loads(line[6:]))
            if "345" in "".join(calls_in(events)):
                engine.go.set()  # Until now, the engine has held back the end of the second call.
    assert [json.loads(text) for text in calls_in(events)] == [{"a": 1, "b": 2}, {"a": 345, "b": 678}]


@pytest.mark.parametrize("api", BODIES)
async def test_a_call_that_breaks_off_is_never_a_valid_call(api):
    async with serve(saying(BROKEN)) as server:
        answer = await server.ask(api=api, **WITH_TOOLS[api])
    events = events_of(answer)
    [begun] = calls_in(events)
    with pytest.raises(ValueError):
        json.loads(begun)
    done = [event["item"]["type"] for event in events if event.get("type") == "response.output_item.done"]
    assert "function_call" not in done
    assert '"stop_reason": "tool_use"' not in answer.text and '"finish_reason": "tool_calls"' not in answer.text


async def test_a_client_that_answers_a_broken_call_stays_in_its_segment():
    async with serve(saying(BROKEN, "Sorry.")) as server:
        session = await server.create()
        events = events_of(await server.ask(session, **WITH_TOOLS["chat/completions"]))
        deltas = [event["choices"][0]["delta"] for event in events]
        call = next(delta["tool_calls"][0] for delta in deltas if "tool_calls" in delta)
        call["function"]["arguments"] = calls_in(events)[0]
        reply = {"role": "assistant", "content": "".join(d.get("content", "") for d in deltas), "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "That is not JSON."}
        (await server.ask(session, messages=[*QUESTION, reply, result], tools=TOOLS)).raise_for_status()
        assert len((await server.finish(session))["segments"]) == 1
