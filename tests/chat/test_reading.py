"""Replies that are easy to misread: types, unclosed and nested markup, thoughts, and calls as they stream."""

import json

import pytest

from agentrl.chat import plain_messages
from agentrl.chat.parsing import ReplyReader
from agentrl.sampling import Sampling
from tests.chat.kit import WEATHER, assert_exact, called, chat_format, hermes, prompt, scripted, user
from tests.chat.test_parsing import END, reply_to, written

DSML = "\uff5cDSML\uff5c "


def xml(body):
    return f"<tool_call>\n<function=weather>\n{body}\n</function>\n</tool_call>"


def city(text):
    return f"<parameter=city>\n{text}\n</parameter>"


def taking(schema):
    definitions = {
        "Year": {"enum": ["2024", "2025"]},
        "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "integer"}]},
    }
    parameters = {"type": "object", "properties": {"city": schema}, "$defs": definitions}
    return [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]


STRING, STRINGS = {"type": "string"}, {"type": "array", "items": {"type": "string"}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Year"}, "2024", "2024"),
        ({"allOf": [{"$ref": "#/$defs/Year"}]}, "2026", "2026"),
        ({"$ref": "#/$defs/Loop"}, "7", 7),
        ({"enum": [1, "2"]}, "1", 1),
        ({"enum": [1, "2"]}, "2", "2"),
        ({"anyOf": [STRING, STRINGS]}, '["a", "b"]', ["a", "b"]),
        ({"anyOf": [STRING, STRINGS]}, "['a']", ["a"]),
        ({"anyOf": [STRING, STRINGS]}, "[1]", "[1]"),
        ({"anyOf": [STRING, STRINGS]}, "[draft] notes", "[draft] notes"),
        ({"type": ["string", "number"]}, "1e3", "1e3"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        (STRING, "  null\n", "  null\n"),
        ({}, "1,000", "1,000"),
        ({}, "007", "007"),
        ({"description": "Anything."}, "2024", "2024"),
        ({"type": "integer"}, "1,000", "1,000"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"anyOf": [{"const": "auto"}, {"type": "number"}]}, "1.50", 1.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': None}", {"a": None}),
    ],
)
async def test_bare_text_is_typed_by_the_schema_or_stays_text(schema, text, value):
    reply = await reply_to("qwen3_coder", xml(city(text)) + END, taking(schema))
    assert json.dumps(called(reply.message)) == json.dumps([("weather", {"city": value})])


@pytest.mark.parametrize(
    ("mark", "schema", "value"),
    [(' string="true"', {"type": "integer"}, "7"), (' string="false"', STRING, 7), ("", STRING, "7")],
)
async def test_a_formats_own_mark_of_a_type_comes_before_the_schema(mark, schema, value):
    argument = f'<{DSML}parameter name="city"{mark}>7</{DSML}parameter>'
    text = f'</think><{DSML}calls><{DSML}invoke name="weather">{argument}</{DSML}invoke></{DSML}calls></s>'
    assert called((await reply_to("deepseekv4_1_flash", text, taking(schema))).message) == [
        ("weather", {"city": value})
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", xml("<parameter=city>x<parameter=days>3</parameter>")),
        ("qwen3_coder", xml(city("x") + "\n3\n</parameter>")),
        ("qwen3_coder", xml(city("x") + "\n" + city("y"))),
        ("qwen3_coder", xml(city("x")).removeprefix("<tool_call>\n")),
        ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nWrite " + xml(city("x")) + " and"),
        ("qwen3_coder", "<tool_call>\n<function weather>\n" + city("Write " + xml(city("x"))) + "\n</function>"),
        (
            "glm4moe",
            "<tool_call>weather<arg_key>city</arg_key><arg_value>x<arg_key>a</arg_key><arg_value>y</arg_value></tool_call>",
        ),
        ("qwen2_5", '<tool_call>{"name": "weather", "argumnts": {"city": "x"}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "weather", "arguments": {"city": "x", "city": "y"}}</tool_call>'),
        ("lfm2_2_5", "<|tool_call_start|>[weather(city='print('a', end='')')]<|tool_call_end|>"),
        ("smollm2", "CALL weather 12 + 3"),
    ],
    ids=range(11),
)
async def test_what_is_unclear_is_malformed(name, text):
    reply = await reply_to(name, text + "</s>")
    assert reply.message == {"role": "assistant", "content": text}
    assert reply.malformed


@pytest.mark.parametrize(
    "text",
    [
        "Write " + xml(city("x")) + " there.",
        "<job>\n  <parameter>a</parameter>\n  <parameter id='b'>\n</parameter>\n</job>",
    ],
)
async def test_markup_that_is_balanced_within_a_value_is_text(text):
    reply = await reply_to("qwen3_coder", xml(city(text)) + END)
    assert (called(reply.message), reply.message["content"]) == ([("weather", {"city": text})], "")


async def test_a_string_with_a_newline_or_a_quote_that_the_template_does_not_escape():
    arguments = {"city": "it's\nC:\\new", "days": 2}
    assert called((await reply_to("lfm2_2_5", written("lfm2_2_5", arguments))).message) == [("weather", arguments)]


async def test_a_call_in_a_thought_counts_only_if_the_model_stops_without_closing_the_thought():
    thought = "Let me look.\n" + xml(city("Rome"))
    message = (await reply_to("qwen3_5_think", thought + END)).message
    assert (message["reasoning_content"], called(message)) == ("Let me look.", [("weather", {"city": "Rome"})])

    message = (await reply_to("qwen3_5_think", thought + " No.</think>Sun." + END)).message
    assert message == {"role": "assistant", "content": "Sun.", "reasoning_content": thought + " No."}

    length = len(chat_format("qwen3_5_think").tokenizer.encode(thought))
    reply = await reply_to("qwen3_5_think", thought + " No." + END, sampling=Sampling(max_new_tokens=length))
    assert reply.message == {"role": "assistant", "content": "", "reasoning_content": thought}


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content"),
    [
        ("qwen3_5_think", "ok</think>Open with <think>. The total is 7.", "ok", "Open with <think>. The total is 7."),
        ("qwen3", "<think>ok</think><think> opens, </think> closes.", "ok", "<think> opens, </think> closes."),
        ("qwen3", "Open with <think>. Done.", None, "Open with <think>. Done."),
        ("gptoss", "<|channel|>final <|constrain|>json<|message|>{}", None, "{}"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final <|constrain|>JSON<|message|>{}",
            "Hm",
            "{}",
        ),
    ],
)
@pytest.mark.parametrize("tools", [[], [WEATHER]], ids=["without tools", "with tools"])
async def test_a_thought_begins_only_where_a_part_does(name, text, reasoning, content, tools):
    message = (await reply_to(name, text + "</s>", tools)).message
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gemma4", "lfm2_v2", "gptoss", "smollm2"])
async def test_a_call_streams_while_it_is_sampled(name):
    arguments = {"city": "Rome, " * 20 + "Italy", "days": 3}
    session, events = scripted(name, written(name, arguments), sampling=Sampling(max_new_tokens=999)), []
    generate, sampled = session.engine.generate, []

    async def counted(request, on_token):
        return await generate(request, lambda token: (sampled.append(token), on_token(token)))

    session.engine.generate = counted
    reply = await session.complete([user("Hi")], [WEATHER], on_call=lambda event: events.append((len(sampled), event)))
    (final,) = reply.message["tool_calls"]
    assert {(event.index, event.id, event.name) for _, event in events} == {(0, final["id"], "weather")}
    assert "".join(event.arguments for _, event in events) == final["function"]["arguments"] == json.dumps(arguments)
    assert [event.state for _, event in events] == ["open"] * (len(events) - 1) + ["done"]
    assert "Rome, Rome" in "".join(event.arguments for at, event in events if at < len(sampled) - 80)


async def test_a_call_that_breaks_while_it_streams_is_dropped():
    events, broken = [], hermes(city="A").removesuffix("</tool_call>")
    reply = await reply_to("qwen2_5", broken + hermes(city="B") + END, on_call=events.append)
    assert [(event.index, event.state) for event in events if event.state != "open"] == [(0, "dropped"), (1, "done")]
    assert "".join(event.arguments for event in events if event.index == 0) == '{"city": "A"'
    assert [each["id"] for each in reply.message["tool_calls"]] == [events[-1].id] != [events[0].id]


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\n", "</parameter> x"),
        ("qwen2_5", '<tool_call>{"name": "weather", "arguments": {"city": "', "a\\n"),
        ("qwen3", "<think>", "<tool_call> "),
        ("qwen2_5", "<tool_call>", " "),
    ],
)
async def test_a_stream_does_not_read_its_text_again_and_again(name, start, repeated, monkeypatch):
    feed, unread = ReplyReader.feed, []

    def watched(reader, text):
        feed(reader, text)
        unread.append(len(reader._cursor.text) - reader._cursor.at)

    chat_format(name).check([WEATHER])
    monkeypatch.setattr(ReplyReader, "feed", watched)
    await reply_to(name, start + repeated * 600 + END, on_call=[].append)
    assert max(unread[:-1]) < 500


@pytest.mark.parametrize(("name", "default"), [("qwen3", True), ("qwen3_5_nothink", False), ("deepseekv3_v5", False)])
async def test_a_request_switches_thinking(name, default):
    chat = chat_format(name)
    assert chat.with_thinking(default) is chat.with_thinking(None) is chat
    assert chat.can_think and chat.can_stop_thinking
    session = scripted(name, "<think>" * default + "Hm</think>Yes</s>", "No</s>")
    first = (await session.complete([user("Hi")], thinking=True)).message
    second = (await session.complete([user("Hi"), first, user("And?")], thinking=False)).message
    assert (first["reasoning_content"], first["content"], second["content"]) == ("Hm", "Yes", "No")
    assert prompt(session).rstrip().endswith("</think>")
    assert_exact(session)


def test_a_template_without_a_switch_says_so():
    always, never = chat_format("deepseek_r1_distill"), chat_format("qwen2_5")
    assert always.with_thinking(False) is always and not always.can_stop_thinking
    assert never.with_thinking(True) is never and not never.can_think


@pytest.mark.parametrize("name", ["qwen3_5_think", "mistral_nemo", "gptoss", "gemma3", "deepseekv3_v5"])
def test_instructions_are_shown_wherever_they_come(name):
    first, second, late = (
        {"role": role, "content": f"Rule {n}"} for n, role in enumerate(("system", "developer", "system"))
    )
    messages = plain_messages(
        [first, second, user("Hi"), {"role": "assistant", "content": "Hello"}, late, user("And?")]
    )
    text = chat_format(name).codec.decode(chat_format(name).encode(messages, []).ids)
    assert text.index("Rule 0") < text.index("Rule 1") and text.index("Hello") < text.index("Rule 2")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_6", "gptoss", "gemma4", "lfm2_v2", "mistral_nemo", "smollm2"])
def test_transformers_reads_the_exported_description(name):
    chat, arguments = chat_format(name), {"city": 'a "}" b', "days": 2}
    schema = {"start_anchor": "unused", "fields": chat.response_fields()}
    message = chat.tokenizer.parse_response(written(name, arguments), schema, prefix="", tools=[WEATHER])
    assert [each["function"] for each in message["tool_calls"]] == [{"name": "weather", "arguments": arguments}]
