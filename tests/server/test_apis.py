"""The options and errors of the three APIs."""

import base64
import io
import json

import anthropic
import openai
import PIL.Image
import pytest

from agentrl import ChatFormat
from agentrl.errors import EngineError
from agentrl.server import memory
from agentrl.testing import ScriptedEngine
from tests.chat.kit import chat_format
from tests.chat.test_images import qwen_vl
from tests.server.kit import (
    ADD,
    BODIES,
    QUESTION,
    TOOLS,
    HeldEngine,
    adding,
    anthropic_client,
    ids,
    openai_client,
    saying,
    serve,
)

ANTHROPIC_TOOLS = [{"name": "add", "input_schema": ADD["parameters"]}]
FLAT_TOOLS = [{"type": "function", **ADD}]


async def test_sampling_options_reach_the_engine_and_usage_counts_its_tokens():
    async with serve(engine := saying(*["Hello"] * 4)) as server, openai_client(f"{server.url}/v1") as client:
        options = {"model": "any", "messages": QUESTION, "temperature": 0.5, "top_p": 0.9, "max_completion_tokens": 3}
        cut, _, _ = [await client.chat.completions.create(**options, seed=seed) for seed in (1, 1, 2)]
        response = await client.responses.create(model="any", input="Hi", max_output_tokens=2)
        assert [model.id async for model in client.models.list()] == ["scripted"]
        async with anthropic_client(server.url) as other:
            assert [model.id async for model in other.models.list()] == ["scripted"]
    first, same, other, _ = (request.sampling for request in engine.requests)
    assert (first.temperature, first.top_p, first.max_new_tokens) == (0.5, 0.9, 3)
    assert first.seed == same.seed != other.seed
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("Hel", "length")
    assert (cut.usage.prompt_tokens, cut.usage.completion_tokens) == (len(engine.requests[0].prompt), 3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


async def test_stop_strings_and_reasoning_in_each_shape():
    async with serve(saying(*["<think>\nHmm.\n</think>\n\nOne. Two."] * 3)) as server:
        async with openai_client(f"{server.url}/v1") as client:
            completion = await client.chat.completions.create(model="any", messages=QUESTION, stop=" Tw")
            response = await client.responses.create(model="any", input="Hi")
        async with anthropic_client(server.url) as client:
            reply = await client.messages.create(model="any", messages=QUESTION, max_tokens=99, stop_sequences=[" Tw"])
    message = completion.choices[0].message
    assert (message.reasoning_content, message.content, completion.choices[0].finish_reason) == ("Hmm.", "One.", "stop")
    assert (response.output[0].content[0].text, response.output_text) == ("Hmm.", "One. Two.")
    assert (reply.content[0].thinking, reply.content[1].text) == ("Hmm.", "One.")
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", " Tw")


@pytest.mark.parametrize("used", [None, 1])
async def test_of_n_choices_all_are_stored_and_the_one_that_was_used_is_the_answer(used):
    async with serve(saying("a", "b", "c")) as server:
        session = await server.create()
        async with openai_client(session["base_url"]) as client:
            options = {"n": 3, "stream_options": {"include_usage": True}}
            async with client.chat.completions.stream(model="any", messages=QUESTION, **options) as events:
                completion = await events.get_final_completion()
        texts = [choice.message.content for choice in completion.choices]
        final = {"messages": [*QUESTION, {"role": "assistant", "content": texts[used]}]} if used else {}
        row = await server.finish(session, reward=1, **final)
    assert sorted(texts) == ["a", "b", "c"] and completion.usage.completion_tokens == 6
    assert sorted(segment["ids"][-2:] for segment in row["segments"]) == sorted(map(ids, texts))
    assert row["messages"][-1]["content"] == texts[used or 0]


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat/completions", {"tools": TOOLS, "tool_choice": "required"}),
        ("chat/completions", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "add"}}}),
        ("responses", {"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "add"}}),
        ("messages", {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "any"}}),
        ("messages", {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "tool", "name": "add"}}),
    ],
)
async def test_tool_choice_holds_the_model_to_a_call(api, fields):
    def call_only_if_forced(request):
        refusal = ids("I would rather not.")
        is_forced = request.grammar and not request.grammar.matcher().advance(refusal[0])
        call = ids('<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>')
        return call if is_forced else refusal

    async with serve(ScriptedEngine(call_only_if_forced)) as server:
        answer = await server.ask(api=api, **fields)
    marks = {"chat/completions": '"tool_calls"', "responses": '"function_call"', "messages": '"tool_use"'}
    assert marks[api] in answer.text


@pytest.mark.parametrize(
    ("api", "fields", "named"),
    [
        ("chat/completions", {"frequency_penalty": 0.5}, "frequency_penalty"),
        ("chat/completions", {"logit_bias": {"5": 10}}, "logit_bias"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "response_format"),
        ("chat/completions", {"chat_template_kwargs": {"tone": "dry"}}, "tone"),
        ("chat/completions", {"min_p": 0.1}, "min_p"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice"),
        ("chat/completions", {"temperature": -1}, "temperature"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        ("responses", {"background": True}, "background"),
        ("responses", {"conversation": "conv_1"}, "conversation"),
        ("responses", {"tools": [{"type": "local_shell"}]}, "local_shell"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ("responses", {"previous_response_id": "resp_0"}, "resp_0"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("messages", {"container": "container_1"}, "container"),
        ("messages", {"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]}, "prefilled"),
    ],
)
async def test_what_is_not_supported_is_refused_by_name_in_the_apis_shape(api, fields, named):
    async with serve(engine := adding()) as server:
        answer = await server.ask(api=api, stream=True, **fields)
    body = answer.json()
    assert (answer.status_code, body["error"]["type"], engine.requests) == (400, "invalid_request_error", [])
    assert named in body["error"]["message"]
    assert set(body) == ({"type", "error"} if api == "messages" else {"error"})


async def test_neutral_values_and_hints_are_accepted():
    neutral = {"frequency_penalty": 0.0, "response_format": {"type": "text"}, "user": "u", "audio": None}
    async with serve(adding()) as server:
        assert (await server.ask(**neutral)).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [100, 10**6])
async def test_a_prompt_that_does_not_fit_gets_the_context_length_error(stream, length):
    request = {"model": "any", "messages": [{"role": "user", "content": "x" * length}], "stream": stream}
    async with serve(adding(), max_tokens=64) as server:
        with pytest.raises(openai.BadRequestError) as caught:
            await openai_client(f"{server.url}/v1").chat.completions.create(**request)
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await anthropic_client(server.url).messages.create(max_tokens=5, **request)
    assert caught.value.code == "context_length_exceeded"
    assert ("characters" in caught.value.message) == (length > 100)  # the long one was never tokenized


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("api", BODIES)
async def test_text_is_streamed_while_the_engine_is_still_sampling(api, fails):
    engine = HeldEngine("Hello!")
    engine.error = EngineError("the logits are on fire") if fails else None
    async with serve(engine) as server:
        body = BODIES[api] | {"stream": True}
        async with server.http.stream("POST", f"/v1/{api}", json=body) as answer:
            lines = answer.aiter_lines()
            while '"o"' not in await anext(lines):
                pass
            engine.go.set()
            rest = "".join([line async for line in lines])
    assert ("on fire" in rest, '"!"' in rest) == (fails, not fails)


async def test_previous_response_id_stays_in_its_session_and_leaves_instructions_behind(monkeypatch):
    monkeypatch.setattr(memory, "REMEMBERED_BYTES", 4500)
    async with serve(engine := adding()) as server:
        mine, other = await server.create(), await server.create()
        first = (await server.ask(mine, "responses", instructions="Be terse.")).json()["id"]
        unstored = (await server.ask(mine, "responses", store=False)).json()["id"]

        async def status(session, name):
            return (await server.ask(session, "responses", previous_response_id=name, input="More")).status_code

        assert [await status(other, first), await status(None, first), await status(mine, unstored)] == [400] * 3
        assert await status(mine, first) == 200
        prompt = chat_format("qwen3").tokenizer.decode(engine.requests[-1].prompt)
        assert "2 + 3" in prompt and "More" in prompt and "terse" not in prompt
        assert [await status(mine, first), await status(mine, first)] == [200, 400]


async def test_an_image_gives_the_same_tokens_through_each_api():
    buffer, chat = io.BytesIO(), ChatFormat(qwen_vl("qwen3_vl"))
    PIL.Image.new("RGB", (112, 56), "red").save(buffer, "PNG")
    data = base64.b64encode(buffer.getvalue()).decode()
    parts = {
        "chat/completions": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        "responses": {"type": "input_image", "image_url": f"data:image/png;base64,{data}", "detail": "high"},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    }
    engine = ScriptedEngine([ids("Red.", chat)] * 3)
    async with serve(engine, chat=chat) as server:
        for api, part in parts.items():
            history = {"input" if api == "responses" else "messages": [{"role": "user", "content": [part]}]}
            assert "Red." in (await server.ask(api=api, **history)).text
        damaged = json.loads(json.dumps(history).replace(data, "AAAA"))
        assert (await server.ask(api="messages", **damaged)).status_code == 400
    assert len({(tuple(request.prompt), request.images[0].image.digest) for request in engine.requests}) == 1
