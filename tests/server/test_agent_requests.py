"""Requests as agents really send them. Claude Code's are written from published captures of its traffic."""

import json
import random
import time

import openai
import pytest

from agentrl import ChatFormat
from agentrl.server.toolset import TextArgumentStream
from agentrl.testing import ScriptedEngine
from tests.chat.kit import chat_format
from tests.server.kit import (
    ADD,
    BODIES,
    QUESTION,
    TOOLS,
    Training,
    adding,
    anthropic_client,
    call_of,
    events_of,
    ids,
    openai_client,
    prompts,
    saying,
    serve,
)

ANSWER = {"type": "object", "properties": {"total": {"type": "integer"}}, "required": ["total"]}
EDIT = {
    "name": "Edit",
    "description": "Edit a file.",
    "input_schema": {"type": "object", "properties": {"path": {"type": "string"}, "all": {"default": False}}},
}
CLAUDE_TOOLS = [EDIT, {"name": "add", "input_schema": ADD["parameters"], "defer_loading": True}]
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
MATH = {"type": "namespace", "name": "math", "description": "Sums.", "tools": [{"type": "function", **ADD}]}
CODEX = {
    "model": "gpt-5-codex",
    "stream": True,
    "store": False,
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low", "summary": "auto", "context": "all_turns"},
    "text": {"verbosity": "low"},
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "client_metadata": {"turn_id": "1"},
}


def typed(api, schema):
    named = {"name": "answer", "strict": True, "schema": schema}
    return {
        "chat/completions": {"response_format": {"type": "json_schema", "json_schema": named}},
        "responses": {"text": {"format": {"type": "json_schema", **named}}},
        "messages": {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    }[api]


def strict(api, schema):
    function = {"name": "add", "strict": True, "parameters": schema}
    return {
        "chat/completions": {"tools": [{"type": "function", "function": function}]},
        "responses": {"tools": [{"type": "function", **function}]},
        "messages": {"tools": [{"name": "add", "strict": True, "input_schema": schema}]},
    }[api]


async def test_ten_turns_of_claude_code_are_one_segment(caplog):
    """Its billing line changes on each request, its tools come in any order, and it fills in a call's defaults."""
    messages = list(QUESTION)
    async with serve(engine := saying(*[call_of("Edit", path=str(n)) for n in range(10)]), max_tokens=9000) as server:
        session = await server.create()
        async with anthropic_client(session["base_url"]) as client:
            for turn in range(10):
                header = f"x-anthropic-billing-header: cc_version=2.1.{turn}; cc_entrypoint=cli; cch={turn:05x};"
                request = {
                    "model": "claude",
                    "messages": messages,
                    "system": [
                        {"type": "text", "text": header},
                        {"type": "text", "text": "Be a coder.", "cache_control": {"type": "ephemeral"}},
                    ],
                    "tools": [*CLAUDE_TOOLS[:: (-1) ** turn], {"type": "web_search_20250305", "name": "web_search"}],
                    "thinking": {"type": "enabled", "budget_tokens": 31999, "display": "omitted"},
                    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
                    "output_config": {"effort": "high"},
                }
                counted = await client.beta.messages.count_tokens(**request)
                async with client.beta.messages.stream(
                    max_tokens=32000, metadata={"user_id": "u"}, **request
                ) as events:
                    reply = await events.get_final_message()
                assert turn or counted.input_tokens == reply.usage.input_tokens
                [use] = reply.content
                echo = {"type": "tool_use", "id": use.id, "name": use.name, "input": {"all": False} | use.input}
                result = {"type": "tool_result", "tool_use_id": use.id, "content": [], "is_error": True}
                messages += [{"role": "assistant", "content": [echo]}, {"role": "user", "content": [result]}]
        row = await server.finish(session, reward=1)
    assert len(row["segments"]) == 1 and len(engine.requests) == 10
    assert "Be a coder." in prompts(engine)[-1] and "billing" not in prompts(engine)[-1]
    assert caplog.text.count("context_management") == caplog.text.count("web_search") == 1


@pytest.mark.parametrize(
    "system",
    ["x-anthropic-billing-header: cch=1a;\nBe brief.", "X-Anthropic-Billing-Header: a=1; cch=1a; Be brief."],
)
async def test_the_billing_line_is_dropped_from_a_system_prompt_that_a_proxy_has_joined(system):
    async with serve(engine := saying("a")) as server:
        await server.ask(messages=[{"role": "system", "content": system}, {"role": "user", "content": system}])
    assert f"system\nBe brief.<|im_end|>\n<|im_start|>user\n{system}" in prompts(engine)[0]


async def test_what_a_client_really_changes_reaches_the_model_and_a_restless_prompt_is_reported(caplog):
    messages = list(QUESTION)
    async with serve(engine := saying(*[call_of("add", a=1, b=1)] * 6)) as server:
        session = await server.create()
        for turn in range(6):
            system = {"role": "system", "content": f"Play well.\nMoves left: {9 - turn}"}
            reply = (await server.ask(session, messages=[system, *messages], tools=TOOLS)).json()["choices"][0][
                "message"
            ]
            reply["tool_calls"][0]["function"]["arguments"] = '{"a": 1, "b": 77}'
            messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "78"}]
    assert "Moves left: 4" in prompts(engine)[-1] and prompts(engine)[-1].count("77") == 5
    assert caplog.text.count("changes on every turn") == 1 and "'Moves left: 6'" in caplog.text


@pytest.mark.parametrize("in_input", [False, True])
async def test_codex_calls_custom_and_namespaced_tools_in_one_segment(in_input, caplog):
    text = '*** Begin\n"é" \\ \U0001f600'
    replies = [call_of("patch", input=text), call_of("patch", wrong=1), call_of("math__add", a=2, b=3), "5"]
    tools = [PATCH, MATH, {"type": "web_search", "external_web_access": False}]
    history = [{"type": "additional_tools", "role": "developer", "tools": tools}] * in_input + QUESTION
    calls = []
    async with serve(engine := saying(*replies)) as server:
        session = await server.create()
        for _ in replies:
            answer = await server.ask(session, "responses", **CODEX, input=history, tools=None if in_input else tools)
            [item] = [event["item"] for event in events_of(answer) if event["type"] == "response.output_item.done"]
            pieces = [event["delta"] for event in events_of(answer) if "delta" in event]
            calls.append((item["type"], item.get("namespace"), item.get("name"), "".join(pieces)))
            history += [item, {"type": item["type"] + "_output", "call_id": item.get("call_id"), "output": "ok"}]
        row = await server.finish(session, reward=1)
    assert calls == [
        ("custom_tool_call", None, "patch", text),
        ("custom_tool_call", None, "patch", '{"wrong": 1}'),
        ("function_call", "math", "add", '{"a": 2, "b": 3}'),
        ("message", None, None, "5"),
    ]
    assert len(row["segments"]) == 1 and not engine.requests[0].sampling.parallel_tool_calls
    assert all(part in prompts(engine)[0] for part in ("start: /.+/", "math__add", "Sums."))
    assert "web_search" not in prompts(engine)[0] and caplog.text.count("web_search") == 1


async def test_a_message_between_codexs_agents_is_a_user_turn():
    parts = [
        {"type": "input_text", "text": "Sender: /root\n"},
        {"type": "encrypted_content", "encrypted_content": "Add."},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/child", "content": parts}
    async with serve(engine := saying("a")) as server:
        (await server.ask(api="responses", input=[item])).raise_for_status()
    assert "user\nSender: /root\nAdd.<|im_end|>" in prompts(engine)[0]


async def test_a_websocket_gets_the_status_on_which_codex_falls_back_and_fills_no_log(caplog):
    async with serve(saying()) as server:
        url = (await server.create())["base_url"] + "/responses"
        answer = await server.http.get(url, headers={"connection": "Upgrade", "upgrade": "websocket"})
    assert (answer.status_code, caplog.text) == (426, "")


async def test_a_custom_tool_in_chat_completions():
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    async with serve(saying(call_of("patch", input="a\nb"), "Done.")) as server:
        session = await server.create()
        async with openai_client(session["base_url"]) as client:
            reply = (
                (await client.chat.completions.create(model="any", messages=QUESTION, tools=tools)).choices[0].message
            )
            result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "ok"}
            await client.chat.completions.create(model="any", messages=[*QUESTION, reply, result], tools=tools)
        assert len((await server.finish(session))["segments"]) == 1
    assert reply.tool_calls[0].custom.input == "a\nb"


def test_a_custom_tools_text_is_read_from_any_pieces():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices('a"\\\nué\U0001f600 }', k=rng.randrange(12)))
        arguments = json.dumps({"input": text, "more": "x"}, ensure_ascii=rng.random() < 0.5)
        cuts = sorted(rng.choices(range(len(arguments)), k=20))
        stream = TextArgumentStream()
        assert "".join(stream.feed(arguments[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == text


async def test_items_are_named_by_reference_and_declared_tools_carry_over():
    async with serve(
        engine := saying("<think>\nHm.\n</think>\n\n" + call_of("math__add", a=1, b=1), "2", "2")
    ) as server:
        session = await server.create()
        history = [{"type": "additional_tools", "tools": [MATH]}, *QUESTION]
        first = (await server.ask(session, "responses", input=history)).json()
        result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "2"}
        references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
        await server.ask(session, "responses", input=[*history, *references, result])
        await server.ask(session, "responses", input=[result], previous_response_id=first["id"])
    assert prompts(engine)[1] == prompts(engine)[2] and "Hm." in prompts(engine)[1]


async def test_allowed_tools_hide_the_others_and_clashing_names_are_refused():
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    async with serve(engine := saying("a")) as server, openai_client(f"{server.url}/v1") as client:
        await client.responses.create(model="any", input="Hi", tools=[PATCH, MATH], tool_choice=allowed)
        with pytest.raises(openai.BadRequestError, match="math__add"):
            await client.responses.create(model="any", input="Hi", tools=[MATH, PATCH | {"name": "math__add"}])
    assert "patch" in prompts(engine)[0] and "math__add" not in prompts(engine)[0]


@pytest.mark.parametrize(
    ("api", "fields", "thinks"),
    [
        ("responses", {"reasoning": {"effort": "none"}, "text": {"verbosity": "low"}}, False),  # a plain SDK Agent
        ("responses", {"reasoning": {"effort": "high"}}, True),
        ("responses", {"reasoning": {"summary": "auto"}}, None),
        ("chat/completions", {"reasoning_effort": "minimal"}, False),
        ("chat/completions", {"reasoning_effort": "medium", "verbosity": "low"}, True),
        ("chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}, False),
        ("messages", {"thinking": {"type": "disabled"}}, False),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ("messages", {"thinking": {"type": "adaptive", "display": "summarized"}}, None),
    ],
)
async def test_a_request_turns_thinking_on_or_off(api, fields, thinks):
    for recipe_thinks in (False, True):
        chat = THINKING[recipe_thinks]
        async with serve(engine := saying("a"), chat=chat) as server:
            (await server.ask(api=api, **fields)).raise_for_status()
        assert ("</think>" not in prompts(engine)[0]) == (recipe_thinks if thinks is None else thinks)


THINKING = {
    on: ChatFormat(chat_format("qwen3").tokenizer, template_kwargs={"enable_thinking": on}) for on in (False, True)
}


async def test_a_model_that_cannot_think_is_served_and_that_is_said_once(caplog):
    chat = chat_format("qwen2_5")
    async with serve(ScriptedEngine([ids("a", chat)] * 3), chat=chat) as server:
        for effort in ("none", "high", "high"):
            (await server.ask(reasoning_effort=effort)).raise_for_status()
    assert caplog.text.count("turns thinking") == caplog.text.count("turns thinking on") == 1


async def test_typed_output_and_one_call_at_a_time_reach_the_engine():
    one_call = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}, "tools": [EDIT]}
    async with serve(engine := saying(*['{"total": 9}'] * 6)) as server:
        for api in BODIES:
            assert "total" in (await server.ask(api=api, **typed(api, ANSWER))).raise_for_status().text
        await server.ask(response_format={"type": "json_object"})
        await server.ask(api="responses", text={"format": {"type": "json_object"}})
        await server.ask(api="messages", **one_call)
    asked = [(request.sampling.json_schema, request.sampling.parallel_tool_calls) for request in engine.requests]
    assert asked == [(ANSWER, True)] * 3 + [({"type": "object"}, True)] * 2 + [(None, False)]


BAD_SCHEMAS = {
    "nowhere": {"type": "object", "properties": {"x": {"$ref": "#/$defs/nowhere"}}},
    "strange": {"type": "object", "properties": {"x": {"type": "strange"}}},
    "(unclosed": {"type": "object", "properties": {"x": {"type": "string", "pattern": "(unclosed"}}},
    "limit": {"type": "object", "properties": {f"field{n}": {"type": "string"} for n in range(5000)}},
}


@pytest.mark.parametrize("form", [typed, strict])
@pytest.mark.parametrize("api", BODIES)
async def test_a_bad_schema_gets_a_quick_400_even_while_its_session_would_have_to_wait(api, form):
    async with serve(engine := adding(), feed=Training(places=0).feed, max_tokens=10**6) as server:
        session = await server.create(group="g")
        for named, schema in BAD_SCHEMAS.items():
            start = time.process_time()
            answer = await server.ask(session, api, stream=True, **form(api, schema))
            assert answer.status_code == 400 and time.process_time() - start < 3
            assert named in answer.json()["error"]["message"]
    assert not engine.requests


async def test_openais_count_of_input_tokens_is_the_prompts_length():
    request = {"model": "any", "input": "Hi", "tools": [MATH], "reasoning": {"effort": "none"}}
    async with serve(engine := saying("a")) as server, openai_client(f"{server.url}/v1") as client:
        counted = await client.responses.input_tokens.count(**request)
        assert not engine.requests
        assert (await client.responses.create(**request)).usage.input_tokens == counted.input_tokens


async def test_arguments_that_are_no_object_can_be_sent_back_through_messages():
    script = saying('<tool_call>\n{"name": "add", "arguments": "2+3"}\n</tool_call>', "Sorry.")
    tools = [{"name": "add", "input_schema": {"type": "object"}}]
    async with serve(script) as server:
        session = await server.create()
        [use] = (await server.ask(session, "messages", tools=tools)).json()["content"]
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": "Give an object."}
        later = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        (await server.ask(session, "messages", tools=tools, messages=QUESTION + later)).raise_for_status()
        assert len((await server.finish(session))["segments"]) == 1
